"""The parser process, in which git's files are parsed and git is run, so that the supervisor does neither.

calls    the requests, each with the type of its answer
client   the owner's end: starts a process, reads its confinement back, and checks its answers
server   the fork server, and the life of one process
confine  Landlock and seccomp; there are no namespaces, so it is the same at every level of isolation
"""
