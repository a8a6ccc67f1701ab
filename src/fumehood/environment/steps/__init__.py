"""Set-up steps and their cache. `api.setup` runs them.

kinds      a step as data
cache      the record of each result, and `prune`
trees      a project's folder or a stack of layers, to copy from
selection  which of its files a step's `patterns` name
copying    the layer that holds those, with `archives` unpacked
roots      the layer that a command leaves
"""

SHELL = ("/bin/sh", "-c")
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
