"""The upstream side of each protocol."""
