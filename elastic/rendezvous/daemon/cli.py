"""Parses and runs the commands of `elastic-rendezvous`.

Imports are late, so that `--help` and a typo are answered at once.
"""

import argparse
import logging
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
from elastic.rendezvous.protocol.admin import AdminRequest, Drain, ForceQuorum, Resize, Stop
from elastic.rendezvous.protocol.messages import Size, wire_text

_log = logging.getLogger(__name__)

DEFAULT_HTTP_PORT = 29480
_SECONDS_IN_A_DAY = 86_400

# Exit codes.
REFUSED = 1
BAD_USAGE = 2
UNREACHABLE = 3
_EXIT_CODES = "exit codes: 0 done, 1 refused, 2 bad usage, 3 no coordinator answered"


class _Parser(CommandParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}. See {self.prog} --help.")


def main() -> int:
    """Runs the command in `sys.argv`, and returns its exit code."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        flags = _build_parser().parse_args()
        _check_flags(flags)
        if flags.command == "report":
            return _report(flags)
        security = options.read_security(flags, os.environ)
        etcd = options.read_etcd("--etcd", flags.etcd, flags, os.environ) if flags.etcd else None
        if flags.command == "serve":
            return _serve(flags, security, etcd)
        return _operate(flags, security, etcd)
    except SettingsError as error:
        return _fail(error, BAD_USAGE)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # As under `| head`. Python would otherwise complain again when it flushes at exit.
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

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _add_serve_flags(add_command("serve", "run the daemon"))

    status = add_command("status", "show the jobs, or one job in full")
    _add_operator_flags(status, job_is_optional=True)
    status.add_argument("--json", action="store_true", help="for programs")

    drain = add_command("drain", "have a node stop its workers and leave")
    _add_operator_flags(drain)
    drain.add_argument(
        "node", metavar="NODE", help="its name in the status, or an address for all nodes there"
    )

    resize = add_command("resize", "change a job's --nnodes")
    _add_operator_flags(resize)
    resize.add_argument("size", metavar="MIN:MAX", help="or one number, or a list such as 2,4,8")

    _add_operator_flags(add_command("stop", "stop a job's workers, and end it"))

    summary = "have a job go on without nodes that do not answer; they must be down"
    _add_operator_flags(add_command("force-quorum", summary))

    report = add_command("report", "write a page that tells what happened to a job")
    report.add_argument(
        "events", nargs="+", metavar="EVENTS", help="what elastic-run --events has written"
    )
    report.add_argument("-o", "--output", required=True, metavar="FILE", help="the HTML page")
    return parser


def _add_serve_flags(parser: argparse.ArgumentParser) -> None:
    _add_connection_flags(parser, "keep the records in this etcd, as one of several replicas")
    parser.add_argument(
        "--listen",
        metavar="[HOST:]PORT",
        default=str(DEFAULT_PORT),
        help=f"for launchers and operators (default 127.0.0.1:{DEFAULT_PORT})",
    )
    parser.add_argument(
        "--http", metavar="[HOST:]PORT", help="serve the status page and /metrics here"
    )
    parser.add_argument(
        "--data-dir", metavar="DIR", help="for records (default ~/.local/state/elastic-rendezvous)"
    )
    parser.add_argument(
        "--keep-finished",
        metavar="SECONDS",
        type=float,
        default=_SECONDS_IN_A_DAY,
        help="how long to list a job that has ended (default a day)",
    )


def _add_operator_flags(parser: argparse.ArgumentParser, job_is_optional: bool = False) -> None:
    parser.add_argument(
        "job",
        nargs="?" if job_is_optional else None,
        # As its launcher has sent it.
        type=wire_text,
        metavar="JOB",
        help="its name in the status, which is its --rdzv-id",
    )
    parser.add_argument(
        "--endpoint",
        metavar="HOST:PORT,...",
        help="the daemon or an embedded coordinator (default: those on this machine)",
    )
    _add_connection_flags(parser, "find the jobs in this etcd")


def _add_connection_flags(parser: argparse.ArgumentParser, etcd_help: str) -> None:
    parser.add_argument("--etcd", metavar="HOST:PORT,...", help=etcd_help)
    for title, rows in [("security", options.SECURITY_OPTIONS), ("etcd", options.ETCD_OPTIONS)]:
        group = parser.add_argument_group(title)
        for option in rows:
            option.add_to(group)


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
    exposure = None if security.authenticates else _describe_exposure(listen, http)
    if security.token_to_demand and security.is_default_token and not security.token_path:
        raise SettingsError(
            "there is no folder in which to keep a token, so nobody could connect. "
            f"Give a token in --token-file or {TOKEN_VARIABLE}, or --tls-mutual, or --insecure."
        )
    if security.tls and not security.tls.cert:
        raise SettingsError("to serve TLS, give --tls-cert and --tls-key.")
    if etcd and flags.data_dir:
        raise SettingsError("records go either to --etcd or to --data-dir. Give only one.")
    # Written so that NaN fails too.
    if not flags.keep_finished >= 0:
        raise SettingsError("--keep-finished must be a number of seconds, 0 or more.")
    storage = etcd or Path(flags.data_dir or _default_data_dir())

    import asyncio

    from elastic.rendezvous.daemon.server import DaemonConfig, serve
    from elastic.rendezvous.etcd.client import EtcdRefusedError
    from elastic.rendezvous.server.storage import FormatError

    _log_to_stderr()
    if exposure:
        _log.warning("--insecure: %s", exposure)
    if security.token_to_demand and security.token_path:
        _log.info("clients need the token in %s", security.token_path)
    config = DaemonConfig(
        listen=listen,
        http=http,
        storage=storage,
        security=security,
        keep_past_for=flags.keep_finished,
    )
    try:
        asyncio.run(serve(config))
    except (EtcdRefusedError, FormatError) as error:
        return _fail(error, BAD_USAGE)
    return 0


def _log_to_stderr() -> None:
    """Gives the daemon its log, unless `ELASTIC_LOG` has set one up."""
    logger = logging.getLogger("elastic")
    if logger.handlers:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def _default_data_dir() -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.join(Path.home(), ".local/state")
    try:
        return expand_home(os.path.join(state, "elastic-rendezvous"))
    except PathError as error:
        raise SettingsError(f"XDG_STATE_HOME: {error}") from None


def _describe_exposure(listen: tuple[str, int], http: tuple[str, int] | None) -> str | None:
    """Says what a stranger could do, if either port is beyond loopback."""
    for address, what in [(listen, "see, join and stop jobs"), (http, "see the jobs")]:
        if address and not is_loopback(address[0]):
            return f"on {address[0]}, anyone who can reach this machine could {what}"
    return None


def _read_listen(flag: str, text: str, default_port: int) -> tuple[str, int]:
    """Parses `[HOST:]PORT`. The default host is loopback."""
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


def _read_request(flags: argparse.Namespace) -> AdminRequest:
    if flags.command == "drain":
        return Drain(flags.job, flags.node)
    if flags.command == "resize":
        return Resize(flags.job, **vars(_read_size(flags.size)))
    if flags.command == "force-quorum":
        return ForceQuorum(flags.job)
    return Stop(flags.job)


def _operate(flags: argparse.Namespace, security: Security, etcd: EtcdSettings | None) -> int:
    """Runs `status`, or a command that changes a job."""
    if etcd and flags.endpoint:
        raise SettingsError("give --endpoint or --etcd, not both.")
    target: DaemonEndpoint | EtcdSettings | None = etcd
    if flags.endpoint:
        target = DaemonEndpoint(options.read_addresses("--endpoint", flags.endpoint, DEFAULT_PORT))

    import asyncio

    from elastic.net.probe import UnreachableError
    from elastic.rendezvous.daemon import admin_client, status
    from elastic.rendezvous.server.admin import AdminRequestError

    try:
        if flags.command == "status":
            overview, problems = asyncio.run(admin_client.describe(target, security, flags.job))
            text = status.as_json(overview) if flags.json else status.as_table(overview, flags.job)
            print(text.rstrip("\n"), flush=True)
            return _fail("; ".join(problems), UNREACHABLE) if problems else 0
        answer = asyncio.run(admin_client.send(_read_request(flags), target, security))
        print(printable(answer), flush=True)
    except AdminRequestError as error:
        return _fail(error, REFUSED)
    except UnreachableError as error:
        return _fail(error, UNREACHABLE)
    return 0
