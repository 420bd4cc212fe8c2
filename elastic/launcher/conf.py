"""`--rdzv-conf KEY=VALUE,...`: torchrun's keys, and ours."""

from dataclasses import dataclass
from typing import Any

from elastic.launcher import values
from elastic.launcher.errors import UsageError
from elastic.rendezvous.admission import MIN_HEARTBEAT_TIMEOUT

_JOB_TIMES = ("last_call_timeout", "heartbeat_timeout", "grace_period", "healthy_period")
_NODE_TIMES = ("join_timeout", "timeout", "cool_down", "health_timeout")
_KEEP_ALIVE = ("keep_alive_interval", "keep_alive_max_attempt")
_DOCUMENTED = (*_NODE_TIMES, *_JOB_TIMES, *_KEEP_ALIVE, "set_aside_after", "is_host")
# These tune torchrun's store, for which we have no counterpart.
_UNUSED = ("read_timeout", "close_timeout", "store_type", "rank")
# The keys of torchrun's two etcd back ends, and the flag that each stands for.
_ETCD_FLAGS = {
    "etcd_prefix": "etcd_prefix",
    "ca_cert": "etcd_ca",
    "cacert": "etcd_ca",
    "ssl_cert": "etcd_cert",
    "cert": "etcd_cert",
    "ssl_cert_key": "etcd_key",
    "key": "etcd_key",
}


@dataclass(frozen=True)
class RendezvousConf:
    join_timeout: float
    cool_down: float
    health_timeout: float
    is_host: bool | None
    # By the names of JobSpec's fields.
    job_settings: dict[str, Any]
    etcd_flags: dict[str, str]
    etcd_uses_tls: bool


def read_conf(text: str) -> RendezvousConf:
    given = _read_pairs(text)
    if given.get("store_type", "tcp").lower() != "tcp":
        raise UsageError(
            "--rdzv-conf store_type can only be tcp. Give --rdzv-endpoint HOST:PORT, not a file."
        )
    protocol = given.get("protocol", "http").lower()
    if protocol not in ("http", "https"):
        raise UsageError(f"--rdzv-conf protocol must be http or https, not {protocol!r}.")

    def time(key: str, default: float = 0.0, least: float = 0.0) -> float:
        return values.duration(f"--rdzv-conf {key}", given[key], least) if key in given else default

    job: dict[str, Any] = {key: time(key) for key in _JOB_TIMES if key in given}
    if any(key in given for key in _KEEP_ALIVE):
        silence = time("keep_alive_interval", 5) * time("keep_alive_max_attempt", 3)
        job["heartbeat_timeout"] = max(silence, MIN_HEARTBEAT_TIMEOUT)
    elif "heartbeat_timeout" in given:
        job["heartbeat_timeout"] = time("heartbeat_timeout", least=MIN_HEARTBEAT_TIMEOUT)
    if strikes := given.get("set_aside_after"):
        job["set_aside_after"] = values.whole_number("--rdzv-conf set_aside_after", strikes)
    is_host = values.truth("--rdzv-conf is_host", given["is_host"]) if "is_host" in given else None
    return RendezvousConf(
        join_timeout=time("join_timeout", time("timeout", 600)),
        cool_down=time("cool_down", 300),
        health_timeout=time("health_timeout", 600),
        is_host=is_host,
        job_settings=job,
        etcd_flags=_read_etcd_flags(given),
        etcd_uses_tls=protocol == "https",
    )


def _read_etcd_flags(given: dict[str, str]) -> dict[str, str]:
    flags = {}
    for key, flag in _ETCD_FLAGS.items():
        if key in given:
            is_file = flag != "etcd_prefix"
            flags[flag] = values.path(f"--rdzv-conf {key}", given[key]) if is_file else given[key]
    return flags


def _read_pairs(text: str) -> dict[str, str]:
    given = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if key not in (*_DOCUMENTED, *_UNUSED, *_ETCD_FLAGS, "protocol"):
            raise UsageError(f"--rdzv-conf has no key {key!r}. Use {', '.join(_DOCUMENTED)}.")
        if not value:
            raise UsageError(f"--rdzv-conf {key} has no value. Write it as {key}=VALUE.")
        given[key] = value
    return given
