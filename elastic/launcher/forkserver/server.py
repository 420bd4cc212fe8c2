"""The fork server: preloads libraries, and turns its forks into what `python -u train.py` would be.

A fork becomes a worker, a standby or torch's store. Workers inherit all that is imported here, so
it must not be gRPC or start a thread, and should be little: see `_shadowed_module`.
"""

import atexit
import contextlib
import gc
import importlib.machinery
import json
import os
import runpy
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from elastic import descriptors, logs
from elastic.formatting import shorten
from elastic.framework import imported_frameworks, imported_plugins
from elastic.launcher.forkserver import rng
from elastic.launcher.forkserver.import_plan import PlannedImport
from elastic.launcher.forkserver.preload import Preloader, restate_ranks
from elastic.launcher.process import spawn_server
from elastic.launcher.process.reaper import EXTRA_FD
from elastic.launcher.process.spawn_server import Message

_LONGEST_TRACEBACK = 16_000
# Every worker of the job connects to the store, some of them several times.
_MOST_STORE_CLIENTS = 1 << 19


def main() -> None:
    """Serves the agent. Returns only in a worker, once the script has."""
    # It acts once in a process, and a worker's script may yet set the variable.
    if os.environ.get("ELASTIC_LOG"):
        logs.configure()
    channel = socket.socket(fileno=EXTRA_FD)
    channel.set_inheritable(False)
    setup, _ = spawn_server.receive(channel) or os._exit(0)
    imports = [PlannedImport(*fields) for fields in setup["imports"]]
    _become_main(setup)
    shadowed = _shadowed_module(setup["folder"], imports)
    if shadowed:
        _refuse(channel, f"{shadowed} hides a module that the fork server uses")
    # It is what `python -m` calls. No public function runs a module in the existing `__main__`.
    if setup["kind"] == "module" and not hasattr(runpy, "_run_module_as_main"):
        _refuse(channel, "-m needs runpy._run_module_as_main, which has gone")

    preloader = Preloader(setup["per_worker"])
    skip_reasons, for_standbys = preloader.preload(imports)
    serve_store = None
    for plugin in imported_plugins():
        if plugin.warm_start_problem:
            _refuse(channel, plugin.warm_start_problem)
        serve_store = serve_store or plugin.serve_store
    # Or each worker's first collection would copy every page that it shares with us.
    gc.freeze()
    ready: Message = {"pid": os.getpid(), "serves_store": bool(serve_store)}
    ready |= {"skip_reasons": skip_reasons, "for_standbys": [p.module for p in for_standbys]}
    ready["frameworks"] = imported_frameworks()
    spawn_server.send(channel, ready)

    # Only a fork gets past this line.
    request, fds = spawn_server.serve(channel) or os._exit(0)
    if request["kind"] == "store":
        assert serve_store is not None
        _become_store(serve_store, socket.socket(fileno=fds[0]), request["address"])
    exit_notes = fds[0]
    if request["kind"] == "standby":
        request, exit_notes = _stand_by(request, fds, for_standbys, preloader)
    preloader.replay_output()
    _become_worker(request)
    _run(setup, exit_notes)


def _refuse(channel: socket.socket, reason: str) -> NoReturn:
    """Has the agent start its workers cold."""
    spawn_server.send(channel, {"error": reason})
    os._exit(0)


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


def _stand_by(
    request: Message, fds: list[int], imports: list[PlannedImport], preloader: Preloader
) -> tuple[Message, int]:
    """Imports what cannot be forked, and waits. Returns a worker's request and `exit_notes`."""
    channel_fd, import_errors = fds
    os.environ.update(request["variables"])
    preloader.become_standby(request["variables"], import_errors)
    with socket.socket(fileno=channel_fd) as channel:
        for done, planned in enumerate(imports[: request["imports"]]):
            skip_reason = preloader.import_here(planned)
            if skip_reason is not None:
                spawn_server.send(channel, {"done": done, "skip_reason": skip_reason})
                os._exit(0)
        spawn_server.send(channel, {"done": request["imports"]})
        request, (stdout, stderr, exit_notes) = spawn_server.receive(channel) or os._exit(0)
    for fd, target in ((stdout, 1), (stderr, 2)):
        os.dup2(fd, target)
        os.close(fd)
    # They were meant for an earlier generation.
    while signal.sigtimedwait(spawn_server.STOP_SIGNALS, 0):
        pass
    return request, exit_notes


def _become_main(setup: Message) -> None:
    """Sets up `__main__`, `sys.argv` and `sys.path`, which libraries look at on import."""
    names = vars(sys.modules["__main__"])
    del names["sys"]
    names["__doc__"] = None
    if setup["kind"] == "script":
        names["__file__"] = os.path.join(os.getcwd(), setup["target"])
        names["__loader__"] = importlib.machinery.SourceFileLoader("__main__", names["__file__"])
    sys.argv[:] = [setup["target"] if setup["kind"] == "script" else "-m", *setup["arguments"]]
    if not sys.flags.safe_path:
        sys.path.insert(0, setup["folder"])


def _shadowed_module(script_folder: str, imports: list[PlannedImport]) -> str | None:
    """Finds a file of the user's that a new interpreter would import in place of one we have."""
    folders = {script_folder, *(folder for planned in imports for folder in planned.path_front)}
    for name, module in list(sys.modules.items()):
        loaded = getattr(module, "__spec__", None)
        if "." not in name and loaded and loaded.has_location:
            found = importlib.machinery.PathFinder.find_spec(name, list(folders))
            if found and found.origin and not os.path.samefile(found.origin, loaded.origin):
                return found.origin
    return None


def _become_worker(request: Message) -> None:
    os.environ.update(request["variables"])
    sys.argv[1:] = request["arguments"]
    sys.orig_argv[:] = request["argv"]
    rng.reseed()
    restate_ranks()
    for plugin in imported_plugins():
        plugin.prepare_worker()
    spawn_server.accept_signals()


def _run(setup: Message, exit_notes: int) -> None:
    pid = os.getpid()
    notes_file = os.fstat(exit_notes)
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
            note = _exit_note(error)
            # Now, since ranks that fail because of this one may shut down sooner.
            _send_note(note, exit_notes, notes_file)
            # The first exit handler, which runs once a save on another thread has ended.
            atexit.register(_send_note, note | {"has_threads": False}, exit_notes, notes_file)
        _hide_our_frames()
        if isinstance(error, SystemExit):
            # Exit handlers can learn the code only by wrapping this function.
            sys.exit(error.code)
        raise


def _exit_note(error: BaseException) -> Message:
    code = 1
    text = ""
    if not isinstance(error, SystemExit):
        frames = _script_frames(error.__traceback__)
        parts = traceback.format_exception(type(error), error, frames)
        # Only the end is sent, and a long message must not push its own type out of that.
        text = "".join(shorten(part, _LONGEST_TRACEBACK // 2) for part in parts)
    elif isinstance(error.code, int | None):
        code = (error.code or 0) & 0xFF
    else:
        text = str(error.code)
    return {"code": code, "traceback": text[-_LONGEST_TRACEBACK:], "time": time.time()}


def _send_note(note: Message, fd: int, notes_file: os.stat_result) -> None:
    # The script may have closed the descriptor, and been given its number for something else.
    with contextlib.suppress(OSError):
        if note["code"] and os.path.samestat(os.fstat(fd), notes_file):
            os.write(fd, json.dumps(note).encode())


def _hide_our_frames() -> None:
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        sys.excepthook = hook
        frames = _script_frames(frames)
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = show


def _script_frames(frames: TracebackType | None) -> TracebackType | None:
    ours = os.path.dirname(__file__)
    while frames and os.path.dirname(frames.tb_frame.f_code.co_filename) == ours:
        frames = frames.tb_next
    return frames
