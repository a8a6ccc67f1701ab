"""Builds a root from an image, a Dockerfile and `setup`, one cached step at a time.

builder      finds each step's result in the cache, or has it made
finding      the same for `explain`, which makes nothing
dockerfiles  the steps of a Dockerfile
commands     the steps of `setup`, with `inputs`
project      the project's files, less what no layer may hold
confinement  the policy of a step's sandbox, and what of it the cache depends on
running      runs a command, and shows how it goes
outputs      what `setup` wrote in the workspace's folder
copies       tells earlier copies of that from the user's own files
"""
