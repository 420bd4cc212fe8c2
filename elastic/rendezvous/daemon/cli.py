"""`elastic-rendezvous`. Imports are late, so that `--help` and a typo are answered at once."""

import argparse
import math
import os
import re
import signal
import sys
from pathlib import Path
from typing import NoReturn

from elastic.command_parser import CommandParser
from elastic.formatting import printable
from elastic.net.address import DEFAULT_PORT, DaemonEndpoint, is_loopback
from elastic.net.security import TOKEN_VARIABLE, Security, SettingsError
from elastic.paths import PathError, expand_home
from elastic.rendezvous import options
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol.messages import Size

DEFAULT_HTTP_PORT = 29480
REFUSED = 1
BAD_USAGE = 2
UNREACHABLE = 3
_EXIT_CODES = "exit codes: 0 done, 1 refused, 2 bad usage, 3 no coordinator answered"


class _Parser(CommandParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}. See {self.prog} --help.")


def main() -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        flags = _build_parser().parse_args()
        _check_flags(flags)
        if flags.command == "report":
            return _report(flags)
        security = options.read_security(flags, os.environ)
        etcd = options.read_etcd("--etcd", flags.etcd, flags, os.environ) if flags.etcd else None
        return (_serve if flags.command == "serve" else _operate)(flags, security, etcd)
    except SettingsError as error:
        return _fail(error, BAD_USAGE)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0


def _check_flags(flags: argparse.Namespace) -> None:
    for name, value in vars(flags).items():
        flag = name.upper() if name in ("job", "node", "size") else f"--{name.replace('_', '-')}"
        # Most likely a shell variable that is not set. The default could be another coordinator.
        if value == "":
            raise SettingsError(f"{flag} is empty. Give it a value.")
        if flag.startswith("--etcd-") and value is not None and flags.etcd is None:
            raise SettingsError(f"{flag} has no effect without --etcd. Add that.")


def _as_sent(name: str) -> str:
    """A name that is not UTF-8, as its launcher has sent it."""
    return name.encode(errors="backslashreplace").decode()


def _fail(message: object, code: int) -> int:
    print(f"elastic-rendezvous: {printable(str(message))}", file=sys.stderr)
    return code


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="elastic-rendezvous",
        description="Coordinate many jobs, and see and steer any job.",
        epilog=_EXIT_CODES,
    )
    parser.add_version_flag()
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name != "serve":
            sub.add_argument(
                "job",
                nargs="?" if name == "status" else None,
                type=_as_sent,
                metavar="JOB",
                help="its name in the status, which is its --rdzv-id",
            )
            sub.add_argument(
                "--endpoint",
                metavar="HOST:PORT,...",
                help="the daemon or an embedded coordinator (default: those on this machine)",
            )
        use = "keep the records in this etcd, as one of several replicas"
        sub.add_argument(
            "--etcd",
            metavar="HOST:PORT,...",
            help=use if name == "serve" else "find the jobs in this etcd",
        )
        for title, rows in [("security", options.SECURITY_OPTIONS), ("etcd", options.ETCD_OPTIONS)]:
            group = sub.add_argument_group(title)
            for option in rows:
                option.add_to(group)
        return sub

    add = command("serve", "run the daemon").add_argument
    add(
        "--listen",
        metavar="[HOST:]PORT",
        default=str(DEFAULT_PORT),
        help=f"for launchers and operators (default 127.0.0.1:{DEFAULT_PORT})",
    )
    add("--http", metavar="[HOST:]PORT", help="serve the status page and /metrics here")
    add("--data-dir", metavar="DIR", help="for records (default ~/.local/state/elastic-rendezvous)")
    add(
        "--keep-finished",
        metavar="SECONDS",
        type=float,
        default=86400,
        help="how long to list a job that has ended (default a day)",
    )
    add("--insecure", action="store_true", help="listen beyond loopback with no token")
    add = command("status", "show the jobs, or one job in full").add_argument
    add("--json", action="store_true", help="for programs")
    add = command("drain", "have a node stop its workers and leave").add_argument
    add("node", metavar="NODE", help="its name in the status, or an address for all nodes there")
    add = command("resize", "change a job's --nnodes").add_argument
    add("size", metavar="MIN:MAX", help="or one number, or a list such as 2,4,8")
    command("stop", "stop a job's workers, and end it")
    summary = "write a page that tells what happened to a job"
    add = commands.add_parser(
        "report", help=summary, description=summary, allow_abbrev=False
    ).add_argument
    add("events", nargs="+", metavar="EVENTS", help="what elastic-run --events has written")
    add("-o", "--output", required=True, metavar="FILE", help="the HTML page")
    return parser


def _report(flags: argparse.Namespace) -> int:
    from elastic.report import render
    from elastic.report.events import ReportError

    try:
        lines = render.write(flags.events, flags.output)
    except ReportError as error:
        return _fail(error, BAD_USAGE)
    # Not on stdout, which may be where the page goes.
    print(*map(printable, lines), sep="\n", file=sys.stderr)
    return 0


def _serve(flags: argparse.Namespace, security: Security, etcd: EtcdSettings | None) -> int:
    listen = _read_listen("--listen", flags.listen, DEFAULT_PORT)
    http = _read_listen("--http", flags.http, DEFAULT_HTTP_PORT) if flags.http else None
    danger = None if security.authenticates else _danger(listen, http)
    if danger and not flags.insecure:
        raise SettingsError(
            f"{danger}. "
            f"Give a token in --token-file or {TOKEN_VARIABLE}, or --tls-mutual, or --insecure."
        )
    if security.tls and not security.tls.cert:
        raise SettingsError("to serve TLS, give --tls-cert and --tls-key.")
    if etcd and flags.data_dir:
        raise SettingsError("records go either to --etcd or to --data-dir. Give only one.")
    if not 0 <= flags.keep_finished <= math.inf:
        raise SettingsError("--keep-finished must be a number of seconds, 0 or more.")
    storage = etcd or Path(flags.data_dir or _default_data_dir())

    import asyncio
    import logging

    from elastic.rendezvous.daemon.server import DaemonConfig, serve
    from elastic.rendezvous.etcd.client import EtcdRefusedError
    from elastic.rendezvous.server.job_registry import log
    from elastic.rendezvous.server.storage import FormatError

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    if danger:
        log.warning("--insecure: %s", danger)
    try:
        asyncio.run(serve(DaemonConfig(listen, http, storage, security, flags.keep_finished)))
    except (EtcdRefusedError, FormatError) as error:
        return _fail(error, BAD_USAGE)
    return 0


def _default_data_dir() -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.join(Path.home(), ".local/state")
    try:
        return expand_home(os.path.join(state, "elastic-rendezvous"))
    except PathError as error:
        raise SettingsError(f"XDG_STATE_HOME: {error}") from None


def _danger(listen: tuple[str, int], http: tuple[str, int] | None) -> str | None:
    for address, what in [(listen, "see, join and stop jobs"), (http, "see the jobs")]:
        if address and not is_loopback(address[0]):
            return f"on {address[0]}, anyone who can reach this machine could {what}"
    return None


def _read_listen(flag: str, text: str, default_port: int) -> tuple[str, int]:
    if re.fullmatch(":?[0-9]+", text):
        text = f"127.0.0.1:{text.removeprefix(':')}"
    address, *more = options.read_addresses(flag, text, default_port)
    if more:
        raise SettingsError(f"{flag} takes one address. For all of them, give [::]:PORT.")
    return address


def _read_size(text: str) -> Size:
    if span := re.fullmatch("([0-9]{1,9}):([0-9]{1,9})", text):
        return Size(int(span[1]), int(span[2]))
    items = [item.strip() for item in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", item) for item in items):
        raise SettingsError(
            f"a size is a number or MIN:MAX, as in 2:4, or a list, as in 2,4,8, not {text!r}."
        )
    return Size.of(map(int, items))


def _operate(flags: argparse.Namespace, security: Security, etcd: EtcdSettings | None) -> int:
    if etcd and flags.endpoint:
        raise SettingsError("give --endpoint or --etcd, not both.")
    place: DaemonEndpoint | EtcdSettings | None = etcd
    if flags.endpoint:
        place = DaemonEndpoint(options.read_addresses("--endpoint", flags.endpoint, DEFAULT_PORT))

    import asyncio

    from elastic.net.probe import UnreachableError
    from elastic.rendezvous.daemon import admin_client, status
    from elastic.rendezvous.protocol import admin
    from elastic.rendezvous.protocol.admin import AdminRequest
    from elastic.rendezvous.server.admin import AdminRequestError

    try:
        if flags.command == "status":
            overview, problems = asyncio.run(admin_client.describe(place, security, flags.job))
            text = status.as_json(overview) if flags.json else status.as_table(overview, flags.job)
            print(text.rstrip("\n"), flush=True)
            return _fail("; ".join(problems), UNREACHABLE) if problems else 0
        request: AdminRequest = admin.Stop(flags.job)
        if flags.command == "drain":
            request = admin.Drain(flags.job, flags.node)
        elif flags.command == "resize":
            request = admin.Resize(flags.job, **vars(_read_size(flags.size)))
        print(printable(asyncio.run(admin_client.give(request, place, security))), flush=True)
    except AdminRequestError as error:
        return _fail(error, REFUSED)
    except UnreachableError as error:
        return _fail(error, UNREACHABLE)
    return 0
