class PooldeckError(Exception):
    """A failure whose message, one line with the next step, is all that the user needs."""
