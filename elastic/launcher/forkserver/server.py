"""Warming the fork server, and turning its forks into what `python -u train.py` would be."""

import gc
import importlib.machinery
import json
import os
import runpy
import socket
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from elastic import descriptors
from elastic.framework import imported_plugins
from elastic.launcher.forkserver import preload, rng, standby
from elastic.launcher.forkserver.preload import Preloader
from elastic.launcher.process import spawn_server
from elastic.launcher.process.reaper import EXTRA_FD

_LONGEST_TRACEBACK = 16_000
# Every worker of the job connects to the store, some of them several times.
_MOST_STORE_CLIENTS = 1 << 19


def main() -> None:
    channel = socket.socket(fileno=EXTRA_FD)
    channel.set_inheritable(False)
    if (received := spawn_server.receive(channel)) is None:
        return
    setup, _ = received
    _become_main(setup)
    if shadowed := _shadowed_module(setup):
        spawn_server.send(
            channel, {"error": f"{shadowed} hides a module that the fork server uses"}
        )
        return
    # It is what `python -m` calls. No public function runs a module in the existing `__main__`.
    if setup["kind"] == "module" and not hasattr(runpy, "_run_module_as_main"):
        spawn_server.send(channel, {"error": "-m needs runpy._run_module_as_main, which has gone"})
        return

    preloader = Preloader(setup["per_worker"])
    objections, for_standbys = _preload(setup["imports"], preloader)
    for plugin in imported_plugins():
        if plugin.warm_start_problem:
            spawn_server.send(channel, {"error": plugin.warm_start_problem})
            os._exit(0)
    serve_store = next((a.serve_store for a in imported_plugins() if a.serve_store), None)
    # Or each worker's first collection would copy every page that it shares with us.
    gc.freeze()
    ready = {"pid": os.getpid(), "serves_store": bool(serve_store), "objections": objections}
    spawn_server.send(channel, ready | {"for_standbys": [it["module"] for it in for_standbys]})

    if (received := spawn_server.serve(channel)) is None:
        os._exit(0)
    request, fds = received
    if request["kind"] == "store":
        assert serve_store is not None
        _become_store(serve_store, socket.socket(fileno=fds[0]), request["address"])
    notes = fds[0]
    if request["kind"] == "standby":
        request, notes = standby.stand_by(request, fds, for_standbys, preloader)
    preloader.hand_over_output()
    _become_worker(request)
    _run(setup, channel_to_agent=notes)


def _become_store(
    serve: Callable[[socket.socket, str], None], listener: socket.socket, address: str
) -> NoReturn:
    try:
        descriptors.make_room_for(_MOST_STORE_CLIENTS)
        serve(listener, address)
    except BaseException:
        traceback.print_exc()
    # At once: during Python's shutdown a worker would fail first, and get the blame.
    os._exit(1)


def _preload(
    imports: list[dict[str, Any]], preloader: Preloader
) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """Why some are left to the workers, and those that are left to standbys."""
    objections: dict[str, str] = {}
    for index, planned in enumerate(imports):
        if objection := preloader.attempt(planned):
            if standby.needs_standby(planned["module"], objection):
                return objections, imports[index:]
            objections[planned["module"]] = objection
    return objections, []


def _become_main(setup: spawn_server.Message) -> None:
    """Before any import, since libraries look at all of these and keep `__main__`."""
    names = vars(sys.modules["__main__"])
    del names["sys"]
    names["__doc__"] = None
    if setup["kind"] == "script":
        path = names["__file__"] = os.path.join(os.getcwd(), setup["target"])
        names["__loader__"] = importlib.machinery.SourceFileLoader("__main__", path)
    sys.argv[:] = [setup["target"] if setup["kind"] == "script" else "-m", *setup["arguments"]]
    if not sys.flags.safe_path:
        sys.path.insert(0, setup["folder"])


def _shadowed_module(setup: spawn_server.Message) -> str | None:
    """A file of the user's that a new interpreter would import in place of one that we have."""
    folders = {setup["folder"], *(f for planned in setup["imports"] for f in planned["path_front"])}
    for name, module in list(sys.modules.items()):
        loaded = getattr(module, "__spec__", None)
        if "." not in name and loaded and loaded.has_location:
            found = importlib.machinery.PathFinder.find_spec(name, list(folders))
            if found and found.origin and not os.path.samefile(found.origin, loaded.origin):
                return found.origin
    return None


def _become_worker(request: spawn_server.Message) -> None:
    os.environ.update(request["variables"])
    sys.argv[1:] = request["arguments"]
    sys.orig_argv[:] = request["argv"]
    rng.reseed()
    preload.restate()
    for plugin in imported_plugins():
        plugin.prepare_worker()
    spawn_server.accept_signals()


def _run(setup: spawn_server.Message, channel_to_agent: int) -> None:
    pid = os.getpid()
    channel = os.fstat(channel_to_agent)
    try:
        if setup["kind"] == "module":
            runpy._run_module_as_main(setup["target"])  # type: ignore[attr-defined]
        else:
            names = vars(sys.modules["__main__"])
            with open(names["__file__"], "rb") as file:
                source = file.read()
            exec(compile(source, names["__file__"], "exec", dont_inherit=True), names)
    except BaseException as error:
        if os.getpid() == pid:
            _announce(error, channel_to_agent, channel)
        _hide_our_frames()
        if isinstance(error, SystemExit):
            # Exit handlers can learn the code only by wrapping this function.
            sys.exit(error.code)
        raise


def _announce(error: BaseException, fd: int, channel: os.stat_result) -> None:
    """Shutting down is slow, and ranks that fail because of this one may finish it sooner."""
    code = 1
    text = ""
    if not isinstance(error, SystemExit):
        frames = _script_frames(error.__traceback__)
        text = "".join(traceback.format_exception(type(error), error, frames))
    elif isinstance(error.code, int | None):
        code = (error.code or 0) & 0xFF
    else:
        text = str(error.code)
    try:
        # The script may have closed the descriptor, and been given its number for something else.
        if code and os.path.samestat(os.fstat(fd), channel):
            note = {"code": code, "traceback": text[-_LONGEST_TRACEBACK:], "time": time.time()}
            os.write(fd, json.dumps(note).encode())
    except OSError:
        pass


def _hide_our_frames() -> None:
    hook = sys.excepthook

    def show(kind: Any, error: BaseException, frames: TracebackType | None) -> None:
        sys.excepthook = hook
        frames = _script_frames(frames)
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = show


def _script_frames(frames: TracebackType | None) -> TracebackType | None:
    ours = os.path.dirname(__file__)
    while frames and os.path.dirname(frames.tb_frame.f_code.co_filename) == ours:
        frames = frames.tb_next
    return frames
