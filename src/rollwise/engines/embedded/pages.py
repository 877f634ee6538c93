"""The size of a page of the KV cache, and the page and the state slot that idle rows use."""

PAGE = 64  # tokens
SCRATCH_PAGE = 0  # idle rows write here; it is never handed out
SCRATCH_STATE = 0  # the same among the state slots


def pages_for(tokens: int) -> int:
    """Return the number of pages that hold this many tokens."""
    return -(-tokens // PAGE)
