"""The commands of `elastic-ckpt`, with their flags and exit codes."""

import argparse
import contextlib
import io
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from enum import IntEnum
from typing import NoReturn, TextIO

from tqdm import tqdm

from elastic import dtypes
from elastic.checkpoint import writer
from elastic.checkpoint.cli import destination, inspection
from elastic.checkpoint.cli.adapters import find_adapters
from elastic.checkpoint.convert import reshard, rules
from elastic.checkpoint.convert.rules_parser import Rules, read_rules
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats import hugging_face, peft
from elastic.checkpoint.formats.paddle import pdparams, unified
from elastic.checkpoint.formats.source import Format, Source, open_source
from elastic.checkpoint.formats.torch import dcp, save_file
from elastic.checkpoint.state import discovery, fused, values
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage.filesystem import StoragePath, storage_path
from elastic.checkpoint.storage.reader import verify
from elastic.command_parser import CommandParser
from elastic.formatting import count, listed, printable, size
from elastic.mesh import Mesh, MeshError, MeshSpec

_WRITERS: dict[str, Format] = {"safetensors": hugging_face, "torch": save_file, "dcp": dcp}
_FORMAT_BY_ENDING = {
    ".safetensors": "safetensors",
    ".pdparams": "paddle",
    ".pdopt": "paddle",
    ".pt": "torch",
    ".pth": "torch",
    ".bin": "torch",
}
_MAX_WORLD_SIZE = 1 << 17
_EPILOG = """\
exit codes:
  0 done   1 diff found differences   2 bad usage, or a source that cannot be used
  3 a file is damaged or missing   4 reading or writing failed"""


# Takes the flags, and a stack that closes what it opens. Returns the exit code.
_Command = Callable[[argparse.Namespace, ExitStack], int]


class ExitCode(IntEnum):
    """The exit codes that `--help` lists."""

    DONE = 0
    DIFFERENT = 1
    USAGE = 2
    DAMAGED = 3
    FAILED = 4


class _Parser(CommandParser):
    def error(self, message: str) -> NoReturn:
        raise CheckpointError(f"{message}. See {self.prog} --help.")


def main() -> int:
    """Runs the command in `sys.argv`, and returns its exit code."""
    # As an exception, so that what is half written is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    logging.basicConfig(format="elastic-ckpt: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A tensor's name may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        flags = _build_parser().parse_args()
        with ExitStack() as opened:
            code: int = flags.run(flags, opened)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # As under `| head`. Python would fail again when it flushes at exit.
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

    def add_command(name: str, run: _Command, summary: str, *paths: str) -> argparse.ArgumentParser:
        command: argparse.ArgumentParser = commands.add_parser(
            name, help=summary, description=summary
        )
        command.set_defaults(run=run)
        for path in paths:
            command.add_argument(path.lower(), metavar=path)
        return command

    def add_writing_command(name: str, run: _Command, summary: str) -> argparse.ArgumentParser:
        command = add_command(name, run, summary, "SRC", "DST")
        command.add_argument("--rules", metavar="FILE", help="rename, cast, split, fuse or plan")
        command.add_argument("--select", metavar="KEY", help="take only this part, such as ema")
        command.add_argument(
            "--fused-parts",
            action="append",
            default=[],
            type=_parse_fused_parts,
            metavar="LAYER=RATIO",
            help="for a layer of Paddle's fleet, if the source lacks them, such as qkv=1,1,1",
        )
        command.add_argument("--force", action="store_true", help="replace DST if it exists")
        return command

    summary = "show the keys, dtypes, shapes, layouts and sizes"
    command = add_command("inspect", _inspect, summary, "PATH")
    command.add_argument("--json", action="store_true", help="for programs")

    add_command("verify", _verify, "read every byte, and check it", "PATH")
    add_command("diff", _diff, "compare two checkpoints bit for bit", "A", "B")

    summary = "write the files that another mesh would have"
    command = add_writing_command("reshard", _reshard, summary)
    command.add_argument("--mesh", metavar="SPEC", required=True, help="such as sharding=4,tp=2")

    command = add_writing_command("convert", _convert, "write it in another format")
    command.add_argument("--to", required=True, choices=["elastic", *_WRITERS, "paddle", "peft"])
    command.add_argument(
        "--dtype",
        choices=[name for name, dtype in dtypes.BY_NAME.items() if dtype.is_floating],
        metavar="DTYPE",
        help="cast the model's weights, as to bfloat16",
    )
    command.add_argument(
        "--adapter-config", metavar="FILE", help="for --to peft, if the source has none"
    )
    return parser


def _inspect(flags: argparse.Namespace, opened: ExitStack) -> int:
    source = open_source(storage_path(flags.path), opened)
    _print(inspection.as_json(source) if flags.json else inspection.as_tree(source))
    return ExitCode.DONE


def _verify(flags: argparse.Namespace, opened: ExitStack) -> int:
    source = open_source(storage_path(flags.path), opened)
    code: int = ExitCode.DONE
    with _progress_bar(source.state) as progress:
        if source.reader:
            verdict = "is good"
            for file, digest in source.reader.data_files:
                try:
                    verify(file, digest, progress)
                except DamagedError as error:
                    # It goes on, to name every damaged file.
                    code = _fail(error, ExitCode.DAMAGED)
        else:
            verdict = "can be read, as far as its format lets that be checked"
            for tensor in discovery.distinct_tensors(source.state):
                for chunk in tensor.chunks():
                    progress(len(chunk))
    if code == ExitCode.DONE:
        _print(f"{source.path} {verdict}: {size(_bytes_in(source.state))}")
    return code


def _diff(flags: argparse.Namespace, opened: ExitStack) -> int:
    a = open_source(storage_path(flags.a), opened)
    b = open_source(storage_path(flags.b), opened)
    with _progress_bar(a.state) as progress:
        differences = list(inspection.differences(a.state, b.state, progress))
    if not differences:
        _print("identical")
        return ExitCode.DONE
    _print("\n".join([*differences, count(len(differences), "difference")]))
    return ExitCode.DIFFERENT


def _reshard(flags: argparse.Namespace, opened: ExitStack) -> int:
    mesh = _parse_mesh(flags.mesh)
    source, state, given_rules = _open_and_apply_rules(flags, opened)
    state = reshard.lay_out(state, mesh, rules=given_rules, config=source.config())
    _write(flags, source, state, to="elastic", world_size=mesh.world_size)
    return ExitCode.DONE


def _convert(flags: argparse.Namespace, opened: ExitStack) -> int:
    _, ending = os.path.splitext(flags.dst)
    implied = _FORMAT_BY_ENDING.get(ending, flags.to)
    if implied != flags.to:
        raise CheckpointError(f"{flags.dst} is named like {implied}, but --to is {flags.to}.")
    if flags.adapter_config is not None and flags.to != "peft":
        raise CheckpointError(f"--adapter-config is for --to peft, but --to is {flags.to}.")
    source, state, _ = _open_and_apply_rules(flags, opened)
    if flags.dtype:
        state = rules.cast_model(state, dtypes.BY_NAME[flags.dtype])
    if flags.to == "peft":
        _write_adapters(flags, source, state)
    else:
        world_size = source.reader.index.world_size if source.reader else 1
        _write(flags, source, state, to=flags.to, world_size=world_size, dtype=flags.dtype)
    return ExitCode.DONE


def _open_and_apply_rules(
    flags: argparse.Namespace, opened: ExitStack
) -> tuple[Source, object, Rules | None]:
    """Returns the source, its state after `--select` and `--rules`, and those rules."""
    given_rules = None if flags.rules is None else read_rules(flags.rules)
    source = open_source(storage_path(flags.src), opened)
    destination.check(source.path, storage_path(flags.dst), flags.force)
    state = fused.with_parts(source.state, dict(flags.fused_parts))
    if flags.select is not None:
        state = _select(state, flags.select)
    # Our own format says in which order fleet's weights are, so a copy need not know their parts.
    if given_rules or getattr(flags, "to", "elastic") != "elastic":
        fused.check_parts_are_known(state, fused.AS_FLAG)
        state = fused.as_resharded(state)
    if given_rules:
        state = rules.apply_rules(state, given_rules, source.config())
    return source, state, given_rules


def _write(
    flags: argparse.Namespace,
    source: Source,
    state: object,
    *,
    to: str,
    world_size: int,
    dtype: str | None = None,
) -> None:
    target = storage_path(flags.dst)
    left_out = []
    with destination.staged(target, flags.force) as stage:
        names_before = set(stage.names())
        # Safetensors take only the model.
        to_write = discovery.find_model(state)[1] if to == "safetensors" else state
        with _progress_bar(to_write) as progress:
            if to == "elastic":
                # Just before its source, so that `latest` prefers that.
                saved = source.reader.index.saved - 0.001 if source.reader else None
                writer.write_checkpoint(state, stage, world_size, saved=saved, progress=progress)
            else:
                left_out = _format_to_write(to, target).write(state, stage, progress)
        if stage.is_folder():
            written = set(stage.names()) - names_before
            companions = [file for file in source.companions() if file.name not in written]
            destination.copy_into(stage, companions)
            if dtype and source.path.is_folder():
                _write_config_with_dtype(source, stage, dtype)
    _report_left_out(left_out, to)


def _write_adapters(flags: argparse.Namespace, source: Source, state: object) -> None:
    adapters, left_out = find_adapters(
        source, state, selected=flags.select, config_file=flags.adapter_config
    )
    with (
        destination.staged(storage_path(flags.dst), flags.force) as stage,
        _progress_bar([adapter.tensors for adapter in adapters]) as progress,
    ):
        peft.write(adapters, stage, progress)
    _report_left_out(left_out, "peft")


def _report_left_out(left_out: list[Key], to: str) -> None:
    if left_out:
        names = listed([values.shown(key) for key in left_out])
        print(f"elastic-ckpt: left out, since {to} has no place for it: {names}", file=sys.stderr)


def _write_config_with_dtype(source: Source, folder: StoragePath, dtype: str) -> None:
    # `transformers` would cast the weights back to what the configuration says.
    config = source.config()
    if config:
        config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config}
        (folder / "config.json").replace_with(json.dumps(config, indent=2).encode())


def _format_to_write(to: str, target: StoragePath) -> Format:
    if to != "paddle":
        return _WRITERS[to]
    if target.name.endswith(".pdparams"):
        return pdparams
    return unified


def _parse_mesh(text: str) -> Mesh:
    spec = MeshSpec.parse(text)
    if "auto" in text.lower():
        raise CheckpointError(f"--mesh {text}: with no job, auto has no meaning. Give a size.")
    mesh = spec.smallest()
    if mesh.world_size > _MAX_WORLD_SIZE:
        raise CheckpointError(f"--mesh {text} has over {_MAX_WORLD_SIZE:,} ranks. Check its sizes.")
    return mesh


def _parse_fused_parts(text: str) -> tuple[str, tuple[int, ...]]:
    layer, _, ratio = text.rpartition("=")
    shares = [share.strip() for share in ratio.strip(" (),").split(",")]
    if not (layer.strip() and all(share.isdecimal() for share in shares)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like qkv=1,1,1")
    return layer.strip(), tuple(map(int, shares))


def _select(state: object, name: str) -> object:
    """Returns the part of a state under a name such as `optimizer/state`."""
    for step in name.split("/"):
        children = {values.name_of((key,)): child for key, child in values.children(state)}
        if step not in children:
            there = listed(list(children)) or "nothing"
            raise CheckpointError(f"--select {name}: there is no {step!r} there, only {there}.")
        state = children[step]
    return state


@contextlib.contextmanager
def _progress_bar(state: object) -> Iterator[Callable[[int], object]]:
    """Counts a state's bytes. It shows on a terminal, once the work has taken a second."""
    total = _bytes_in(state)
    with tqdm(total=total, unit="B", unit_scale=True, delay=1, leave=False, disable=None) as bar:
        yield bar.update


def _bytes_in(state: object) -> int:
    return sum(tensor.nbytes for tensor in discovery.distinct_tensors(state))


def _print(text: str, file: TextIO | None = None) -> None:
    # Names come from files, and must not be able to steer the terminal.
    print(*map(printable, text.split("\n")), sep="\n", file=file)


def _fail(error: object, code: ExitCode) -> int:
    _print(f"elastic-ckpt: {error}", sys.stderr)
    return code
