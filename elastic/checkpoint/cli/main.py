"""The command line."""

import argparse
import contextlib
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from enum import IntEnum
from typing import Any, NoReturn

from tqdm import tqdm

from elastic import dtypes
from elastic.checkpoint import writer
from elastic.checkpoint.cli import destination, inspection, sources
from elastic.checkpoint.cli.sources import Source, foreign, open_source
from elastic.checkpoint.convert import reshard, rules
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats import peft
from elastic.checkpoint.state import discovery, values
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage.filesystem import StoragePath, storage_path
from elastic.checkpoint.storage.reader import verify
from elastic.command_parser import CommandParser
from elastic.formatting import count, listed, printable, size
from elastic.mesh import Mesh, MeshError, MeshSpec

_WRITERS = {"safetensors": "hugging_face", "torch": "torch.save_file", "dcp": "torch.dcp"}
_ENDINGS = {".safetensors": "safetensors", ".pdparams": "paddle", ".pdopt": "paddle"}
_ENDINGS |= dict.fromkeys((".pt", ".pth", ".bin"), "torch")
_LARGEST_WORLD = 1 << 17
_EPILOG = """\
exit codes:
  0 done   1 diff found differences   2 bad usage, or a source that cannot be used
  3 a file is damaged or missing   4 reading or writing failed"""


class ExitCode(IntEnum):
    DONE = 0
    DIFFERENT = 1
    USAGE = 2
    DAMAGED = 3
    FAILED = 4


class _Parser(CommandParser):
    def error(self, message: str) -> NoReturn:
        raise CheckpointError(f"{message}. See {self.prog} --help.")


def main() -> int:
    # As an exception, so that what is half written is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    logging.basicConfig(format="elastic-ckpt: %(message)s")
    try:
        flags = _build_parser().parse_args()
        with ExitStack() as opened:
            code: int = flags.run(flags, opened)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except DamagedError as error:
        return _fail(error, ExitCode.DAMAGED)
    except (CheckpointError, MeshError) as error:
        is_io = isinstance(error.__cause__, OSError)
        return _fail(error, ExitCode.FAILED if is_io else ExitCode.USAGE)
    except Exception as error:
        if os.environ.get("ELASTIC_DEBUG"):
            raise
        why = f"{type(error).__name__}: {error}. ELASTIC_DEBUG=1 shows where this happened."
        return _fail(why, ExitCode.FAILED)


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="elastic-ckpt",
        description="Inspect, compare, reshard and convert checkpoints. Paths may be URLs.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_version_flag()
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., int], summary: str, *paths: str) -> Callable[..., object]:
        sub = commands.add_parser(run.__name__[1:], help=summary, description=summary)
        sub.set_defaults(run=run)
        for path in paths:
            sub.add_argument(path.lower(), metavar=path)
        if "DST" in paths:
            sub.add_argument("--rules", metavar="FILE", help="rename, cast, split, fuse or plan")
            sub.add_argument("--select", metavar="KEY", help="take only this part, such as ema")
            sub.add_argument("--force", action="store_true", help="replace DST if it exists")
        return sub.add_argument

    add = command(_inspect, "show the keys, dtypes, shapes, layouts and sizes", "PATH")
    add("--json", action="store_true", help="for programs")
    command(_verify, "read every byte, and check it", "PATH")
    command(_diff, "compare two checkpoints bit for bit", "A", "B")
    add = command(_reshard, "write the files that another mesh would have", "SRC", "DST")
    add("--mesh", metavar="SPEC", required=True, help="such as sharding=4,tp=2")
    add = command(_convert, "write it in another format", "SRC", "DST")
    add("--to", required=True, choices=["elastic", *_WRITERS, "paddle", "peft"])
    floats = [name for name, dtype in dtypes.BY_NAME.items() if dtype.is_floating]
    add("--dtype", choices=floats, metavar="DTYPE", help="cast the model's weights, as to bfloat16")
    add("--adapter-config", metavar="FILE", help="for --to peft, if the source has none")
    return parser


def _inspect(flags: argparse.Namespace, opened: ExitStack) -> int:
    source = open_source(storage_path(flags.path), opened)
    _say(inspection.as_json(source) if flags.json else inspection.as_tree(source))
    return ExitCode.DONE


def _verify(flags: argparse.Namespace, opened: ExitStack) -> int:
    source = open_source(storage_path(flags.path), opened)
    damaged = 0
    with _progress(source.state) as progress:
        if source.reader is None:
            for tensor in {tensor for _, tensor in discovery.tensors(source.state)}:
                for chunk in tensor.chunks():
                    progress(len(chunk))
        else:
            for file, seal in source.reader.data_files:
                try:
                    verify(file, seal, progress)
                except DamagedError as error:
                    damaged += bool(_fail(error, ExitCode.DAMAGED))
    if damaged:
        return ExitCode.DAMAGED
    verdict = (
        "is good" if source.reader else "can be read, as far as its format lets that be checked"
    )
    _say(f"{source.path} {verdict}: {size(_bytes_in(source.state))}")
    return ExitCode.DONE


def _diff(flags: argparse.Namespace, opened: ExitStack) -> int:
    one, other = (open_source(storage_path(path), opened).state for path in (flags.a, flags.b))
    with _progress(one) as progress:
        found = list(inspection.differences(one, other, progress))
    _say("\n".join([*found, count(len(found), "difference") if found else "identical"]))
    return ExitCode.DIFFERENT if found else ExitCode.DONE


def _reshard(flags: argparse.Namespace, opened: ExitStack) -> int:
    mesh = _read_mesh(flags.mesh)
    source, state, given = _prepare(flags, opened)
    state = reshard.lay_out(state, mesh, given, source.config())
    return _write(flags, source, state, "elastic", mesh.world_size)


def _convert(flags: argparse.Namespace, opened: ExitStack) -> int:
    if (implied := _ENDINGS.get(os.path.splitext(flags.dst)[1], flags.to)) != flags.to:
        raise CheckpointError(f"{flags.dst} is named like {implied}, but --to is {flags.to}.")
    if flags.adapter_config is not None and flags.to != "peft":
        raise CheckpointError(f"--adapter-config is for --to peft, but --to is {flags.to}.")
    source, state, _ = _prepare(flags, opened)
    if flags.dtype:
        state = rules.cast_model(state, dtypes.BY_NAME[flags.dtype])
    if flags.to == "peft":
        return _write_adapters(flags, source, state)
    return _write(
        flags, source, state, flags.to, source.reader.index.world_size if source.reader else 1
    )


def _prepare(flags: argparse.Namespace, opened: ExitStack) -> tuple[Source, Any, Any]:
    given = None if flags.rules is None else rules.read_rules(flags.rules)
    source = open_source(storage_path(flags.src), opened)
    destination.check(source.path, storage_path(flags.dst), flags.force)
    state = source.state if flags.select is None else _select(source.state, flags.select)
    return source, rules.apply_rules(state, given, source.config()) if given else state, given


def _write(flags: argparse.Namespace, source: Source, state: Any, kind: str, world: int) -> int:
    target = storage_path(flags.dst)
    left_out = []
    with destination.staged(target, flags.force) as stage:
        whole = kind != "safetensors"
        before = set(stage.names())
        with _progress(state if whole else discovery.find_model(state)[1]) as progress:
            if kind == "elastic":
                # Just before its source, so that `latest` prefers that.
                saved = source.reader.index.saved - 0.001 if source.reader else None
                writer.write_checkpoint(state, stage, world, saved=saved, progress=progress)
            else:
                left_out = foreign(_writer_of(kind, target)).write(state, stage, progress)
        if stage.is_folder():
            written = set(stage.names()) - before
            destination.copy_into(stage, [f for f in source.companions() if f.name not in written])
            _restate_dtype(source, stage, getattr(flags, "dtype", None))
    _tell_of(left_out, kind)
    return ExitCode.DONE


def _write_adapters(flags: argparse.Namespace, source: Source, state: Any) -> int:
    adapters, left_out = sources.find(source, state, flags.select, flags.adapter_config)
    with (
        destination.staged(storage_path(flags.dst), flags.force) as stage,
        _progress([adapter.tensors for adapter in adapters]) as progress,
    ):
        peft.write(adapters, stage, progress)
    _tell_of(left_out, "peft")
    return ExitCode.DONE


def _tell_of(left_out: list[Key], kind: str) -> None:
    if left_out:
        names = listed([values.shown(key) for key in left_out])
        print(f"elastic-ckpt: left out, since {kind} has no place for it: {names}", file=sys.stderr)


def _restate_dtype(source: Source, folder: StoragePath, dtype: str | None) -> None:
    """`transformers` would cast the weights back to what the configuration says."""
    if dtype and source.path.is_folder() and (config := source.config()):
        config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config}
        (folder / "config.json").replace_with(json.dumps(config, indent=2).encode())


def _writer_of(kind: str, target: StoragePath) -> str:
    if kind != "paddle":
        return _WRITERS[kind]
    return "paddle.pdparams" if target.name.endswith(".pdparams") else "paddle.unified"


def _read_mesh(text: str) -> Mesh:
    spec = MeshSpec.parse(text)
    if "auto" in text.lower():
        raise CheckpointError(f"--mesh {text}: with no job, auto has no meaning. Give a size.")
    if (mesh := spec.smallest()).world_size > _LARGEST_WORLD:
        raise CheckpointError(f"--mesh {text} has over {_LARGEST_WORLD:,} ranks. Check its sizes.")
    return mesh


def _select(state: Any, name: str) -> Any:
    for step in name.split("/"):
        items = enumerate(state) if isinstance(state, list | tuple) else ()
        children = dict(state.items() if isinstance(state, dict) else items)
        named = {values.name_of((key,)): child for key, child in children.items()}
        if step not in named:
            there = listed(list(named)) or "nothing"
            raise CheckpointError(f"--select {name}: there is no {step!r} there, only {there}.")
        state = named[step]
    return state


@contextlib.contextmanager
def _progress(state: object) -> Iterator[Callable[[int], object]]:
    """Shown on a terminal, once the work has taken a second."""
    total = _bytes_in(state)
    with tqdm(total=total, unit="B", unit_scale=True, delay=1, leave=False, disable=None) as bar:
        yield bar.update


def _bytes_in(state: object) -> int:
    return sum(tensor.nbytes for tensor in {tensor for _, tensor in discovery.tensors(state)})


def _say(text: str) -> None:
    print(_printable(text, sys.stdout.encoding))


def _fail(error: object, code: ExitCode) -> int:
    print(f"elastic-ckpt: {_printable(str(error), sys.stderr.encoding)}", file=sys.stderr)
    return code


def _printable(text: str, encoding: str) -> str:
    text = "\n".join(map(printable, text.split("\n")))
    return text.encode(encoding, "backslashreplace").decode(encoding)
