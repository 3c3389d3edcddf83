"""What the commands' options have in common."""

import argparse
import math
from fnmatch import fnmatch


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a count of at least 1")
    return int(text)


def matching(names: list[str], patterns: list[str]) -> list[str]:
    """The names that match a pattern. A pattern that matches nothing is a typo, and an error."""
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in names):
            raise ValueError(f"nothing matches {pattern!r}; the names are: {', '.join(names) or 'none'}")
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
