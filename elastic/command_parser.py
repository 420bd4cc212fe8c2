"""The argument parser of all three commands, which adds `--version`, and `~` in paths."""

import argparse
from typing import Any, NoReturn

from elastic import versions
from elastic.paths import PathError, expand_home

# An argument with one of these placeholders in the help is a path.
PATH_PLACEHOLDERS = frozenset(
    {"FILE", "DIR", "PATH", "STEP|PATH", "SRC", "DST", "A", "B", "EVENTS"}
)


class CommandParser(argparse.ArgumentParser):
    """Expands `~` in every path, which a shell does not do after `=` or in a quoted variable."""

    def add_version_flag(self) -> None:
        """Adds `--version`, which prints the versions and exits."""
        self.add_argument(
            "--version",
            action=_PrintVersions,
            nargs=0,
            default=argparse.SUPPRESS,
            help="show the versions of Elastic, Python and the frameworks",
        )

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # The parser of a subcommand is of this class too, and argparse calls it here.
        flags, unknown = super().parse_known_args(args, namespace)
        for action in self._actions:
            if action.metavar in PATH_PLACEHOLDERS:
                self._expand_paths(flags, action)
        return flags, unknown

    def _expand_paths(self, flags: argparse.Namespace, action: argparse.Action) -> None:
        value = getattr(flags, action.dest)
        try:
            if isinstance(value, list):
                setattr(flags, action.dest, [expand_home(path) for path in value])
            elif value is not None:
                setattr(flags, action.dest, expand_home(value))
        except PathError as error:
            name = action.option_strings[-1] if action.option_strings else action.metavar
            self.error(f"{name} {str(error).removesuffix('.')}")


class _PrintVersions(argparse.Action):
    """Prints the versions. Unlike argparse's action, it finds them late and keeps their lines."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        print(versions.version_text())
        parser.exit()
