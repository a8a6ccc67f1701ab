"""Explains a command's failure by what the sandbox withheld from it: a path, a program or a variable.

This runs in the caller, after a failure or a sign of a different result. The evidence is the command's
arguments and output, which the workload chooses. So hints are warnings, for the user alone: they reach no
log, status file or model.
"""
