"""One module for each runtime that the probe can drive."""
