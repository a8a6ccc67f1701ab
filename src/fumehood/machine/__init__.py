"""What this machine can enforce, and by which mechanism. Both the caller and the supervisor ask."""
