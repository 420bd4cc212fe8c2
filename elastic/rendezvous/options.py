"""The flags for TLS, the token and etcd, which `elastic-run` and `elastic-rendezvous` share."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from elastic.net.address import host_and_port, split_host_and_port
from elastic.net.security import (
    ETCD_PASSWORD_VARIABLE,
    TOKEN_VARIABLE,
    Security,
    SettingsError,
    Tls,
    read_secret,
)

# MERGED
# How to reach an etcd cluster.


DEFAULT_PORT = 2379
DEFAULT_PREFIX = "/elastic"


@dataclass(frozen=True)
class EtcdSettings:
    endpoints: tuple[tuple[str, int], ...]
    prefix: str = DEFAULT_PREFIX
    tls: Tls | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return "etcd " + ",".join(host_and_port(*endpoint) for endpoint in self.endpoints)


# (flag, placeholder, help). No placeholder makes a switch.
SECURITY_FLAGS = [
    ("--token-file", "FILE", f"the shared token (default: ${TOKEN_VARIABLE})"),
    ("--tls-ca", "FILE", "use TLS, and trust the certificates that this authority signs"),
    ("--tls-cert", "FILE", "our own certificate, to serve with and for mutual TLS"),
    ("--tls-key", "FILE", "its key"),
    ("--tls-mutual", "", "when serving, demand a certificate that --tls-ca has signed"),
    ("--tls-server-name", "NAME", "the name to expect in the coordinator's certificate"),
]
ETCD_FLAGS = [
    ("--etcd-prefix", "KEY", f"where our keys go (default {DEFAULT_PREFIX})"),
    ("--etcd-user", "NAME", "log in to etcd as this user"),
    ("--etcd-password-file", "FILE", f"the user's password (default: ${ETCD_PASSWORD_VARIABLE})"),
    ("--etcd-ca", "FILE", "use TLS to etcd, and trust this authority"),
    ("--etcd-cert", "FILE", "our client certificate for etcd"),
    ("--etcd-key", "FILE", "its key"),
]


def read_security(flags: argparse.Namespace, environ: Mapping[str, str]) -> Security:
    # An unset shell variable must not turn protection off.
    for flag, _, _ in SECURITY_FLAGS:
        if getattr(flags, flag[2:].replace("-", "_")) == "":
            raise SettingsError(f"{flag} is empty. Give it a value, or leave it out.")
    token = read_secret(flags.token_file, environ.get(TOKEN_VARIABLE), TOKEN_VARIABLE)
    tls = _read_tls(
        "--tls",
        flags.tls_ca,
        flags.tls_cert,
        flags.tls_key,
        flags.tls_mutual,
        flags.tls_server_name,
    )
    if flags.tls_mutual and not (tls and tls.ca and tls.cert):
        raise SettingsError("--tls-mutual needs --tls-ca, --tls-cert and --tls-key.")
    return Security(token, tls)


def read_etcd(
    flag: str, text: str, flags: argparse.Namespace, environ: Mapping[str, str]
) -> EtcdSettings:
    """`text` is a list of endpoints, with or without the scheme that etcd's own tools print."""
    urls = [url.strip().rstrip("/") for url in text.split(",")]
    secure = {url.startswith("https://") for url in urls if "://" in url}
    tls = _read_tls("--etcd", flags.etcd_ca, flags.etcd_cert, flags.etcd_key)
    if len(secure | ({True} if tls else set())) > 1:
        raise SettingsError(f"{flag} has an http:// endpoint beside TLS. Use https:// for all.")
    bare = ",".join(url.removeprefix("https://").removeprefix("http://") for url in urls)
    variable = environ.get(ETCD_PASSWORD_VARIABLE)
    password = read_secret(flags.etcd_password_file, variable, ETCD_PASSWORD_VARIABLE)
    user = flags.etcd_user or None
    if user and ":" in user:
        raise SettingsError(
            "--etcd-user takes only the name, since a command line is visible to all. "
            f"Put the password in --etcd-password-file or {ETCD_PASSWORD_VARIABLE}."
        )
    if user and password is None:
        raise SettingsError(f"--etcd-user needs --etcd-password-file or {ETCD_PASSWORD_VARIABLE}.")
    if flags.etcd_password_file and not user:
        raise SettingsError("--etcd-password-file needs --etcd-user.")
    return EtcdSettings(
        read_addresses(flag, bare, DEFAULT_PORT),
        (flags.etcd_prefix or DEFAULT_PREFIX).rstrip("/"),
        tls or (Tls() if True in secure else None),
        user,
        password if user else None,
    )


def read_addresses(flag: str, text: str, default_port: int) -> tuple[tuple[str, int], ...]:
    if "@" in text:
        raise SettingsError(f"{flag} cannot hold a user or a password. See --help for their flags.")
    try:
        items = [item for item in text.split(",") if item.strip()] or [""]
        return tuple(dict.fromkeys(split_host_and_port(item, default_port) for item in items))
    except ValueError as error:
        raise SettingsError(f"{flag} {text!r} is not an address: {error}.") from None


def _read_tls(
    prefix: str,
    ca: str | None,
    cert: str | None,
    key: str | None,
    mutual: bool = False,
    server_name: str | None = None,
) -> Tls | None:
    if not (ca or cert or key or server_name):
        return None
    if bool(cert) != bool(key):
        raise SettingsError(f"{prefix}-cert and {prefix}-key go together. Give both.")
    ca, cert, key = (os.path.abspath(path) if path else None for path in (ca, cert, key))
    tls = Tls(ca, cert, key, mutual, server_name or None)
    tls.server_context()
    return tls
