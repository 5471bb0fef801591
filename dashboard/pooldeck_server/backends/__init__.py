"""The server's side of each kind of pool."""
