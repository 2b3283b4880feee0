"""Reading users' text, and showing it safely."""

import math
import unicodedata
from pathlib import Path

# Each of the 8-bit code pages keeps ASCII as it is. A multi-byte one could swallow a separator after a letter.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "mac_roman"]


def read_text(path: Path) -> str:
    from charset_normalizer import from_bytes

    return str(from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf).best())


def printable(text: object) -> str:
    """Escape control characters, which a terminal would obey and XML forbids."""
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in str(text))
