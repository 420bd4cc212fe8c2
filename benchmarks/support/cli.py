"""What the benchmarks' command lines share."""

import argparse
import os
import secrets

from elastic.net.security import TOKEN_VARIABLE


def parser(description: str | None) -> argparse.ArgumentParser:
    """Makes a parser whose help shows each default, and gives the run a token."""
    # Or the first launcher would make one in the user's home.
    os.environ.setdefault(TOKEN_VARIABLE, secrets.token_hex(32))
    formatter = argparse.ArgumentDefaultsHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter)


def positive(text: str) -> int:
    """Parses a whole number of at least 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
