"""PostgreSQL: its wire protocol, and what a statement would do."""
