"""The caller's side of the file workers: requests, copies to and from the host, and tar archives."""
