"""Private copies of the files that the host runs, and the review of a run's changes to them."""
