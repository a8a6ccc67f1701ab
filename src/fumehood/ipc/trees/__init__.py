"""A tree of files as a stream of entries. The caller and a sandbox's file worker run this same code.

A sandbox need not hold Python's library, so the modules import only what init has loaded already. That
rules out tarfile, which also has no way to say that a file could not be read.
"""
