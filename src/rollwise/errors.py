class RollwiseError(Exception):
    """A failure that the user can act on. The command line prints it without a traceback."""
