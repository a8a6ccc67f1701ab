"""Reads a Dockerfile into set-up steps. Nothing here does I/O: the file is a workload's to write."""
