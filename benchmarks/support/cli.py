"""What the benchmarks' command lines share."""

import argparse


def parser(description: str | None) -> argparse.ArgumentParser:
    """Makes a parser whose help shows each default."""
    formatter = argparse.ArgumentDefaultsHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter)


def positive(text: str) -> int:
    """Parses a whole number of at least 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
