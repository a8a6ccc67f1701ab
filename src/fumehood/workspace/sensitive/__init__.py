"""Which of a project's files hold credentials, and which the host runs."""
