"""The child processes: their pool, the fork server, and the protocol between them."""
