"""The supervisor's side of a gateway: it starts the broker, gives it orders, and answers its few requests."""
