"""What a terminal shows of a line. Searches, listings and the diagnosis must agree on it."""

import re

# Colours and cursor moves (CSI), titles and links (OSC), and the two-character escapes. The
# repeats are possessive, so that no line takes more than linear time.
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b]*+(?:\x07|\x1b\\)|[ -/]*+[0-~])")


def without_escapes(text: str) -> str:
    return _ESCAPES.sub("", text) if "\x1b" in text else text


def last_frame(text: str) -> str:
    """Keep what follows the last carriage return, skipping frames that only clear the line."""
    frames = reversed(text.split("\r"))
    return next((frame for frame in frames if without_escapes(frame).strip()), "")
