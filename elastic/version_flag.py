"""`--version`, for the parser of each command."""

import argparse
from typing import NoReturn

from elastic import versions


class _PrintVersions(argparse.Action):
    """Unlike argparse's own, it looks for them only when asked, and keeps them on their lines."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        print(versions.version_text())
        parser.exit()


def add_version_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--version",
        action=_PrintVersions,
        nargs=0,
        default=argparse.SUPPRESS,
        help="show the versions of Elastic, Python and the frameworks",
    )
