"""Keeps the masks in place while the host goes on working."""
