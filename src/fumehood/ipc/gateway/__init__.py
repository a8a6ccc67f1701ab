"""What passes between the supervisor, a broker and a front."""
