"""Making text from users and models safe to show."""

import os
import re

# Control characters can move the cursor or retitle the window; the others reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECRET_NAME = re.compile("(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_SHORTEST_SECRET = 8


def printable(text: str) -> str:
    """Also hides the environment's keys, which a reward's or a server's error may quote."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and _SECRET_NAME.search(name):
            text = text.replace(value, f"<{name}>")
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def excerpt(text: str, width: int) -> str:
    """One printable line of at most `width` characters, shortened in the middle."""
    line = printable(" ".join(text.split()))
    head = (width - 3) // 2
    return line if len(line) <= width else f"{line[:head]}...{line[head + 3 - width :]}"
