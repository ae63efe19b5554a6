"""What a flag's text means."""

import argparse
import re

from .choices import NO_WINDOW


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def token_count(text: str) -> int:
    """ "128k" is 131,072, as in models' names."""
    found = re.fullmatch(r"(\d{1,9})([km]?)", text.replace(",", "").replace("_", "").strip().lower())
    if found is None or not 0 < (count := int(found[1]) * 1024 ** " km".index(found[2] or " ")) < NO_WINDOW:
        raise argparse.ArgumentTypeError(f"expected a number of tokens such as 8000 or 128k, below 512m, got {text!r}")
    return count
