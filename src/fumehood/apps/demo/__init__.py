"""`fumehood demo`: one misled agent, run with the credentials in hand and then behind the gateway."""
