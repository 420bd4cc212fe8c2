"""Parses `--rdzv-conf KEY=VALUE,...`, which takes torchrun's keys and ours."""

from dataclasses import dataclass
from functools import partial

from elastic import options
from elastic.options import Option, OptionError, boolean, duration, whole_number
from elastic.rendezvous.coordinator.membership import MIN_HEARTBEAT_TIMEOUT
from elastic.rendezvous.protocol.messages import JobSpec

# fmt: off
KEYS = (
    Option("join_timeout", "SECONDS", "how long this node waits for MIN nodes, for the endpoint, "
           "or for the job's record to be saved", duration, default_help="600"),
    Option("timeout", "SECONDS", "another name for join_timeout", duration, default="600"),
    Option("cool_down", "SECONDS", "how long a node that was set aside waits before it returns",
           duration, default="300"),
    Option("health_timeout", "SECONDS", "how long --health-command may take",
           duration, default="600"),
    Option("last_call_timeout", "SECONDS", "how long to wait for more nodes after the last arrival",
           duration, default=f"{JobSpec.last_call_timeout:g}"),
    Option("heartbeat_timeout", "SECONDS", "the silence after which a node is lost",
           partial(duration, least=MIN_HEARTBEAT_TIMEOUT),
           default=f"{JobSpec.heartbeat_timeout:g}"),
    Option("grace_period", "SECONDS", "how long workers run on without a coordinator",
           duration, default=f"{JobSpec.grace_period:g}"),
    Option("healthy_period", "SECONDS", "running time with no failure that refills --max-restarts",
           duration, default=f"{JobSpec.healthy_period:g}"),
    Option("keep_alive_interval", "SECONDS", "torchrun's; with the next, sets heartbeat_timeout to "
           "their product", duration, default="5"),
    Option("keep_alive_max_attempt", "N", "torchrun's; see the key above",
           whole_number, default="3"),
    Option("set_aside_after", "N", "failures in a row on one node after which it is set aside, or "
           "0 for never", whole_number, default=str(JobSpec.set_aside_after)),
    Option("is_host", "BOOL", "whether this node hosts the embedded coordinator",
           boolean, default_help="if the endpoint is its own address"),
)
# fmt: on
# These tune torchrun's store, for which we have no counterpart.
UNUSED_KEYS = ("read_timeout", "close_timeout", "store_type", "rank")
# The keys of torchrun's two etcd back ends, and the flag that each stands for.
ETCD_KEYS = {
    "etcd_prefix": "etcd_prefix",
    "ca_cert": "etcd_ca",
    "cacert": "etcd_ca",
    "ssl_cert": "etcd_cert",
    "cert": "etcd_cert",
    "ssl_cert_key": "etcd_key",
    "key": "etcd_key",
}
ALL_KEYS = (*(key.name for key in KEYS), *UNUSED_KEYS, *ETCD_KEYS, "protocol")


@dataclass(frozen=True)
class RendezvousConf:
    """The values of `KEYS`, which says what each means. Times are in seconds."""

    join_timeout: float
    cool_down: float
    health_timeout: float
    last_call_timeout: float
    heartbeat_timeout: float
    grace_period: float
    healthy_period: float
    set_aside_after: int
    is_host: bool | None
    # The text that torchrun's keys give to our `--etcd-*` flags, by the flag's name.
    etcd_flags: dict[str, str]
    etcd_uses_tls: bool


def parse_rdzv_conf(name: str, text: str) -> RendezvousConf:
    """Parses the flag's text. Of a key that is given twice, the last counts."""
    given = _split_pairs(name, text)
    if given.get("store_type", "tcp").lower() != "tcp":
        raise OptionError(
            f"{name} store_type can only be tcp. Give --rdzv-endpoint HOST:PORT, not a file."
        )
    protocol = given.get("protocol", "http").lower()
    if protocol not in ("http", "https"):
        raise OptionError(f"{name} protocol must be http or https, not {protocol!r}.")
    try:
        values = options.read_options(KEYS, given, environ={})
        etcd_flags = _read_etcd_flags(given)
    except OptionError as error:
        raise OptionError(f"{name} {error}") from None

    timeout = values.pop("timeout")
    if values["join_timeout"] is None:
        values["join_timeout"] = timeout
    silence = values.pop("keep_alive_interval") * values.pop("keep_alive_max_attempt")
    if "keep_alive_interval" in given or "keep_alive_max_attempt" in given:
        values["heartbeat_timeout"] = max(silence, MIN_HEARTBEAT_TIMEOUT)
    return RendezvousConf(**values, etcd_flags=etcd_flags, etcd_uses_tls=protocol == "https")


def _split_pairs(name: str, text: str) -> dict[str, str]:
    given = {}
    for item in text.split(","):
        if not item.strip():
            continue
        key, _, value = (part.strip() for part in item.partition("="))
        if key not in ALL_KEYS:
            documented = ", ".join(option.name for option in KEYS)
            raise OptionError(f"{name} has no key {key!r}. Use {documented}.")
        if not value:
            raise OptionError(f"{name} {key} has no value. Write it as {key}=VALUE.")
        given[key] = value
    return given


def _read_etcd_flags(given: dict[str, str]) -> dict[str, str]:
    flags = {}
    for key, flag in ETCD_KEYS.items():
        if key in given:
            is_file = flag != "etcd_prefix"
            flags[flag] = options.path(key, given[key]) if is_file else given[key]
    return flags
