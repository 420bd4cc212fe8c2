"""Expands `~` in a path that the user gives, in a flag, a variable or an argument."""

import glob
import os

# The files that mark a checkpoint, a folder of checkpoints, and a daemon's records.
_SAVED_STATE = ("index.json", "*/index.json", "jobs.sqlite")


class PathError(ValueError):
    """A path whose `~` has no one meaning. Callers raise it again as their own kind of error."""


def expand_home(path: str) -> str:
    """Returns the path with a leading `~` or `~user` replaced by that home folder."""
    if not path.startswith("~"):
        return path
    expanded = os.path.expanduser(path)
    if expanded == path:
        _check_is_local_name(path)
    else:
        _check_hides_no_state(path, expanded)
    return expanded


def _check_is_local_name(path: str) -> None:
    """With no such user, a shell takes the word for a plain name. So do we, if that name exists."""
    name = path.partition("/")[0]
    if not os.path.lexists(name):
        raise PathError(
            f"{path} starts with {name}, which is no user's home folder on this machine. Write "
            f"the path in full, or ./{path} for one of that name in the current folder."
        )


def _check_hides_no_state(path: str, expanded: str) -> None:
    """Earlier releases saved under a folder named `~`, and a job must not start over beside it."""
    has_state = any(glob.glob(pattern, root_dir=path) for pattern in _SAVED_STATE)
    if has_state and os.path.realpath(path) != os.path.realpath(expanded):
        raise PathError(
            f"{path} means {expanded}, but an earlier release has saved to "
            f"{os.path.abspath(path)}. Move that to {expanded}, or write ./{path} to go on using "
            "it."
        )
