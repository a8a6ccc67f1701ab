"""The fork server and the init of each sandbox. Standard library only."""
