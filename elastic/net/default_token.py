"""Finds the user's own token, and makes it on first use.

It is kept in the home's configuration folder, which a cluster's nodes usually share. Where that
cannot keep a secret, a folder in the temporary directory does, for this machine only. Failing that
too, it lives as long as the process.
"""

import contextlib
import errno
import logging
import os
import secrets
import shlex
import stat
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from elastic.concurrency.backoff import Backoff
from elastic.net.security import (
    INSECURE_VARIABLE,
    TOKEN_VARIABLE,
    Security,
    SettingsError,
    Tls,
    read_secret,
)
from elastic.options import OptionError, boolean

_log = logging.getLogger(__name__)

_TOKEN_BYTES = 32
_OTHERS_ACCESS = stat.S_IRWXG | stat.S_IRWXO
# NFS remembers for up to a minute that a name was absent, though another node has made it since.
_VISIBILITY_TIMEOUT = 65.0


def choose_security(
    environ: Mapping[str, str],
    *,
    token_file: str | None = None,
    tls: Tls | None = None,
    insecure: bool = False,
) -> Security:
    """Takes the token that is given, or else the user's own. Raises `SettingsError`."""
    token = read_secret(token_file, environ.get(TOKEN_VARIABLE), TOKEN_VARIABLE)
    try:
        is_set_insecure = boolean(INSECURE_VARIABLE, environ.get(INSECURE_VARIABLE) or "0")
    except OptionError as error:
        raise SettingsError(str(error)) from None
    if token is not None or insecure or is_set_insecure:
        return Security(token, tls)
    return _default_security(tls)


def _default_security(tls: Tls | None) -> Security:
    for find_folder in (_config_folder, _temporary_folder):
        try:
            path = find_folder() / "token"
            token = _read_or_make(path)
        except OSError as error:
            _log.debug("cannot keep a token there: %s", error)
        else:
            return Security(token, tls, is_default_token=True, token_path=str(path))
    return Security(secrets.token_hex(_TOKEN_BYTES), tls, is_default_token=True)


def _config_folder() -> Path:
    config = os.path.expanduser(os.environ.get("XDG_CONFIG_HOME", ""))
    if os.path.isabs(config):
        return Path(config, "elastic")
    # As the XDG specification says, a relative path counts as none.
    home = os.path.expanduser("~")
    if not (os.path.isabs(home) and os.path.isdir(home)):
        raise FileNotFoundError(errno.ENOENT, "there is no home folder", home)
    # As under `sudo -E`, where a folder of root's would shut out the home's owner.
    if os.geteuid() == 0:
        _check_is_ours(os.stat(home), Path(home))
    return Path(home, ".config", "elastic")


def _temporary_folder() -> Path:
    return Path(tempfile.gettempdir(), f"elastic-token-{os.geteuid()}")


def _read_or_make(path: Path) -> str:
    deadline = time.monotonic() + _VISIBILITY_TIMEOUT
    backoff = Backoff(first=0.01, longest=1.0, growth=2)
    while True:
        if not os.path.lexists(path):
            with contextlib.suppress(FileExistsError):
                _make(path)
        try:
            return _read(path)
        except FileNotFoundError:
            # A link that leads nowhere will not change.
            if path.is_symlink() or time.monotonic() > deadline:
                raise
        backoff.sleep()


def _make(path: Path) -> None:
    """Writes a new token. Raises `FileExistsError` if another process was first."""
    if any(folder.is_symlink() and not folder.exists() for folder in path.parents):
        raise FileNotFoundError(errno.ENOENT, "a link on its way leads nowhere", str(path))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _check_is_ours(path.parent.lstat(), path.parent)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".token-") as draft:
        # Some file systems have no modes, or no owners.
        status = os.fstat(draft.fileno())
        _check_is_ours(status, path)
        if status.st_mode & _OTHERS_ACCESS:
            raise PermissionError(errno.EPERM, "others could read it", str(path))
        draft.write(secrets.token_hex(_TOKEN_BYTES) + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        # Atomic, on NFS too: one process wins, and nobody sees the file half written.
        os.link(draft.name, path)


def _read(path: Path) -> str:
    # Whoever owns the file or its folder has chosen the token.
    _check_is_ours(path.parent.lstat(), path.parent)
    status = path.stat()
    _check_is_ours(status, path)
    is_folder_open = path.resolve().parent.stat().st_mode & _OTHERS_ACCESS
    if status.st_mode & _OTHERS_ACCESS and is_folder_open:
        quoted = shlex.quote(str(path))
        raise SettingsError(
            f"other users can read or change your token, {path}. To have a new one made, run: "
            f"rm {quoted}. To keep it: chmod 600 {quoted}"
        )
    token = read_secret(str(path), None, "")
    assert token is not None
    return token


def _check_is_ours(status: os.stat_result, path: Path) -> None:
    if status.st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "it is another user's", str(path))
