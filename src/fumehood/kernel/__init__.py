"""One thin module for each Linux facility. Standard library only, and cheap to import."""
