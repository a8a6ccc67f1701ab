"""AWS behind the gateway: stand-in keys inside, and each allowed request signed anew with the real ones."""
