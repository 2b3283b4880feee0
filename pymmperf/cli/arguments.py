"""Types of command-line arguments that several commands share."""

import argparse
import re
from collections.abc import Callable

MAX_RANKS = 16_384


def integer(minimum: int, maximum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\d{1,20}", text.strip()) or not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(f"expected a whole number from {minimum} to {maximum}, got {text!r}")
        return int(text)

    return parse
