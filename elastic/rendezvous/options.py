"""Reads the flags for TLS, the token and etcd, which the launcher and the daemon share."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from elastic.net.address import host_and_port, split_host_and_port
from elastic.net.default_token import choose_security
from elastic.net.security import (
    ETCD_PASSWORD_VARIABLE,
    INSECURE_VARIABLE,
    TOKEN_VARIABLE,
    Security,
    SettingsError,
    Tls,
    read_secret,
)
from elastic.options import Option

DEFAULT_PORT = 2379
DEFAULT_PREFIX = "/elastic"


@dataclass(frozen=True)
class EtcdSettings:
    """How to reach an etcd cluster."""

    endpoints: tuple[tuple[str, int], ...]
    prefix: str = DEFAULT_PREFIX
    tls: Tls | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return "etcd " + ",".join(host_and_port(*endpoint) for endpoint in self.endpoints)


# fmt: off
SECURITY_OPTIONS = (
    Option("--token-file", "FILE", "the shared token",
           default_help=f"${TOKEN_VARIABLE}, or else ~/.config/elastic/token"),
    Option("--insecure", "", "with no token given, use none: anyone can see, join and stop jobs",
           variable=INSECURE_VARIABLE),
    Option("--tls-ca", "FILE", "use TLS, and trust the certificates that this authority signs"),
    Option("--tls-cert", "FILE", "our own certificate, to serve with and for mutual TLS"),
    Option("--tls-key", "FILE", "the key of --tls-cert"),
    Option("--tls-mutual", "", "when serving, demand a certificate that --tls-ca has signed"),
    Option("--tls-server-name", "NAME", "the name to expect in the coordinator's certificate"),
)
ETCD_OPTIONS = (
    Option("--etcd-prefix", "KEY", "where our keys go", default=DEFAULT_PREFIX),
    Option("--etcd-user", "NAME", "log in to etcd as this user"),
    Option("--etcd-password-file", "FILE", "the user's password",
           default_help=f"${ETCD_PASSWORD_VARIABLE}"),
    Option("--etcd-ca", "FILE", "use TLS to etcd, and trust this authority"),
    Option("--etcd-cert", "FILE", "our client certificate for etcd"),
    Option("--etcd-key", "FILE", "the key of --etcd-cert"),
)
# fmt: on


def read_security(flags: argparse.Namespace, environ: Mapping[str, str]) -> Security:
    """Reads the token and the TLS settings, or raises a `SettingsError`."""
    # An unset shell variable must not turn protection off.
    for option in SECURITY_OPTIONS:
        if getattr(flags, option.name) == "":
            raise SettingsError(f"{option.flag} is empty. Give it a value, or leave it out.")
    tls = _read_tls(
        "--tls",
        ca=flags.tls_ca,
        cert=flags.tls_cert,
        key=flags.tls_key,
        mutual=flags.tls_mutual,
        server_name=flags.tls_server_name,
    )
    if flags.tls_mutual and not (tls and tls.ca and tls.cert):
        raise SettingsError("--tls-mutual needs --tls-ca, --tls-cert and --tls-key.")
    return choose_security(environ, token_file=flags.token_file, tls=tls, insecure=flags.insecure)


def read_etcd(
    flag: str, text: str, flags: argparse.Namespace, environ: Mapping[str, str]
) -> EtcdSettings:
    """Reads how to reach etcd, or raises a `SettingsError`.

    `text` is the value of `flag`: endpoints, with or without the scheme that etcd's tools print.
    """
    urls = [url.strip().rstrip("/") for url in text.split(",")]
    tls = _read_tls("--etcd", ca=flags.etcd_ca, cert=flags.etcd_cert, key=flags.etcd_key)
    if tls is None and any(url.startswith("https://") for url in urls):
        tls = Tls()
    if tls and any("://" in url and not url.startswith("https://") for url in urls):
        raise SettingsError(f"{flag} has an http:// endpoint beside TLS. Use https:// for all.")
    user, password = _read_etcd_login(flags, environ)
    addresses = ",".join(url.removeprefix("https://").removeprefix("http://") for url in urls)
    return EtcdSettings(
        endpoints=read_addresses(flag, addresses, DEFAULT_PORT),
        prefix=(flags.etcd_prefix or DEFAULT_PREFIX).rstrip("/"),
        tls=tls,
        user=user,
        password=password,
    )


def _read_etcd_login(
    flags: argparse.Namespace, environ: Mapping[str, str]
) -> tuple[str | None, str | None]:
    """Returns the user and the password, or neither."""
    from_variable = environ.get(ETCD_PASSWORD_VARIABLE)
    password = read_secret(flags.etcd_password_file, from_variable, ETCD_PASSWORD_VARIABLE)
    user = flags.etcd_user
    if not user:
        if flags.etcd_password_file:
            raise SettingsError("--etcd-password-file needs --etcd-user.")
        return None, None
    if ":" in user:
        raise SettingsError(
            "--etcd-user takes only the name, since a command line is visible to all. "
            f"Put the password in --etcd-password-file or {ETCD_PASSWORD_VARIABLE}."
        )
    if password is None:
        raise SettingsError(f"--etcd-user needs --etcd-password-file or {ETCD_PASSWORD_VARIABLE}.")
    return user, password


def read_addresses(flag: str, text: str, default_port: int) -> tuple[tuple[str, int], ...]:
    """Parses a list of `HOST[:PORT]`, and drops those that repeat."""
    if "@" in text:
        raise SettingsError(f"{flag} cannot hold a user or a password. See --help for their flags.")
    try:
        items = [item for item in text.split(",") if item.strip()] or [""]
        return tuple(dict.fromkeys(split_host_and_port(item, default_port) for item in items))
    except ValueError as error:
        raise SettingsError(f"{flag} {text!r} is not an address: {error}.") from None


def _read_tls(
    prefix: str,
    *,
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
    tls = Tls(ca=ca, cert=cert, key=key, mutual=mutual, server_name=server_name or None)
    # Raises if a file cannot be used.
    tls.server_context()
    return tls
