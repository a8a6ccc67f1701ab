"""The parts of the relay between the command line's own streams and a command's."""
