"""PaddleNLP's Unified Checkpoint: indexed safetensors of model, optimizer and master weights."""

import logging
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats.indexed import can_hold, read_json, write_indexed
from elastic.checkpoint.formats.paddle import serialization
from elastic.checkpoint.formats.paddle import state as conversion
from elastic.checkpoint.formats.paddle.pdparams import SCHEDULER_FILE
from elastic.checkpoint.formats.paddle.state import SCHEDULER, PaddleState, to_stored
from elastic.checkpoint.state import values
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors
from elastic.checkpoint.storage.safetensors import TensorFile

log = logging.getLogger(__name__)

_INDEX = ".safetensors.index.json"
_OPTIMIZER = "optimizer"
_MASTERS = "master_weights"
_ADAPTER = "peft_model"
_MODELS = (f"model{_INDEX}", f"{_ADAPTER}{_INDEX}", "model.safetensors", f"{_ADAPTER}.safetensors")
# Shards, indexes and the files of single ranks. A plain `optimizer.safetensors` could be anyone's.
_TELLTALE_FILE = re.compile(
    rf"({_OPTIMIZER}|{_MASTERS}|{_ADAPTER})([-.].+\.safetensors|{re.escape(_INDEX)})"
)
_MODEL_FILE = re.compile(r"(peft_)?model.*\.safetensors")
_UNMERGED_FILE = re.compile(rf"{_OPTIMIZER}\.\w+\.safetensors")
_METADATA = {"format": "np"}


def matches(source: StoragePath) -> bool:
    """Returns whether it is PaddleNLP's, as opposed to any other safetensors."""
    if source.is_folder():
        names = source.names()
        if any(map(_TELLTALE_FILE.fullmatch, names)):
            return True
        files = [source / name for name in names if _MODEL_FILE.fullmatch(name)]
        if files and (SCHEDULER_FILE in names or f"{_ADAPTER}.safetensors" in names):
            return True
    elif source.name.endswith(_INDEX):
        return matches(source.parent)
    else:
        files = [source] if source.name.endswith(".safetensors") else []
    return _have_paddles_bfloat16(files)


def _have_paddles_bfloat16(files: list[StoragePath]) -> bool:
    """A model alone differs from Hugging Face's only in storing bfloat16 as uint16."""
    for path in files:
        try:
            with TensorFile(path) as file:
                if file.metadata.get("format") != "np":
                    return False
                if any(slot.dtype.name == "uint16" for slot in file.slots.values()):
                    return True
        except CheckpointError as error:
            # The format that reads it will report that.
            log.debug("cannot tell whether %s is Paddle's: %s", path, error)
            return False
    return False


def read(source: StoragePath, opened: ExitStack) -> Any:
    """Returns a folder as our usual state, or one file or index as a model alone."""
    with explain_os_errors("read", source):
        if not source.is_folder():
            # One set of files, which is also the way to the model of a save that we refuse.
            return {"model": serialization.read_safetensors(source, opened)}
        names = source.names()
    index = _optimizer_index(source, names)
    model = next((name for name in _MODELS if name in names), None)
    # PaddleNLP too falls back on the master weights.
    if (
        model is None
        and f"{_MASTERS}{_INDEX}" in names
        and not any(map(_MODEL_FILE.fullmatch, names))
    ):
        model = f"{_MASTERS}{_INDEX}"
    paddle = PaddleState(serialization.read_safetensors(source / (model or _MODELS[0]), opened))
    if "optimizer.pdopt" in names and index is None:
        log.warning("%s is not read: no file says whose state it has.", source / "optimizer.pdopt")
    if index is not None:
        paddle.accumulators = _read_accumulators(source / f"{_OPTIMIZER}{_INDEX}", opened)
        if index.get("master_weights"):
            paddle.masters = _read_masters(source, paddle, opened)
        if SCHEDULER_FILE in names:
            scheduler = serialization.Loader(opened).load(source / SCHEDULER_FILE)
            if not (isinstance(scheduler, dict) and values.is_plain(scheduler)):
                raise DamagedError.of(source / SCHEDULER_FILE, "it is not a scheduler's state")
            paddle.settings[SCHEDULER] = scheduler
    return conversion.state_of(paddle, source, _steps_counted(source, names))


def _optimizer_index(folder: StoragePath, names: list[str]) -> dict[str, Any] | None:
    """Reads the optimizer's index, if there is one, and refuses what cannot be converted."""
    file = folder / f"{_OPTIMIZER}{_INDEX}"
    has_shards = any(name.startswith((f"{_OPTIMIZER}-", f"{_MASTERS}-")) for name in names)
    index = read_json(file) if file.name in names or has_shards else None
    alone = f"To convert the model alone, name {folder / _MODELS[0]}."
    stage = (index or {}).get("ckpt_quant_stage", "O0")
    if stage != "O0":
        raise CheckpointError(
            f"{file} says that the optimizer is quantised (ckpt_quant_stage {stage!r}). Resume it "
            f"in PaddleNLP and save with --ckpt_quant_stage O0. {alone}"
        )
    is_unmerged = (
        any(map(_UNMERGED_FILE.fullmatch, names)) if index is None else "weight_map" not in index
    )
    if is_unmerged:
        raise CheckpointError(
            f"{folder if index is None else file} has an unmerged optimizer, whose files do not "
            "say how the tensors were split. Resume it in PaddleNLP on the same mesh, and save "
            f"without ignore_merge_optimizer. {alone}"
        )
    return index


def _read_accumulators(index: StoragePath, opened: ExitStack) -> dict[str, dict[str, LazyTensor]]:
    found: dict[str, dict[str, LazyTensor]] = {}
    for key, tensor in serialization.read_safetensors(index, opened).items():
        name, _, kind = key.rpartition("/")
        if not (name and conversion.ACCUMULATOR_NAME.fullmatch(kind)):
            raise DamagedError.of(index, f"{key!r} is not like <parameter>/moment1_0")
        found.setdefault(name, {})[kind] = tensor
    return found


def _read_masters(
    folder: StoragePath, paddle: PaddleState, opened: ExitStack
) -> dict[str, LazyTensor]:
    model = paddle.tensors
    stepped = paddle.accumulators or {}
    has_narrow = any(_is_narrow(tensor) for name, tensor in model.items() if name in stepped)
    if has_narrow or any(name.startswith(_MASTERS) for name in folder.names()):
        masters = serialization.read_safetensors(folder / f"{_MASTERS}{_INDEX}", opened)
    else:
        # With skip_save_model_weight they have the model's file names, and stand in for it.
        masters = {name: replace(tensor) for name, tensor in model.items()}
    if not has_narrow:
        return {name: tensor for name, tensor in masters.items() if name in stepped}
    # PaddleNLP adds a copy of each weight that is float32 already.
    return {
        name: tensor
        for name, tensor in masters.items()
        if name not in model or _is_narrow(model[name])
    }


def _is_narrow(tensor: LazyTensor) -> bool:
    return tensor.dtype.is_floating and tensor.dtype.size < 4


def _steps_counted(folder: StoragePath, names: list[str]) -> int | None:
    if "trainer_state.json" not in names:
        return None
    steps = read_json(folder / "trainer_state.json").get("global_step")
    return steps if type(steps) is int and 0 <= steps < 2**63 else None


def write(state: Any, destination: StoragePath, progress: Callable[[int], object]) -> list[Key]:
    """Writes the model, any optimizer and its master weights. Returns what it leaves out."""
    paddle, left_out = conversion.paddle_state_of(state, can_hold)

    def write_tensors(stem: str, tensors: Mapping[str, LazyTensor], **fields: object) -> None:
        stored = {name: to_stored(tensor) for name, tensor in tensors.items()}
        # One file, since PaddleNLP on a single card reads only the first.
        write_indexed(
            stored,
            destination,
            stem,
            progress=progress,
            metadata=_METADATA,
            index_fields=fields,
            shard_bytes=sys.maxsize,
        )

    write_tensors("model", paddle.model)
    if paddle.accumulators is not None:
        moments = {
            f"{name}/{kind}": tensor
            for name, accumulators in paddle.accumulators.items()
            for kind, tensor in accumulators.items()
        }
        write_tensors(_OPTIMIZER, moments, master_weights=bool(paddle.masters))
        if paddle.masters:
            wide = {
                name: tensor
                for name, tensor in paddle.model.items()
                if tensor.dtype.name == "float32"
            }
            write_tensors(_MASTERS, wide | paddle.masters)
        scheduler = paddle.settings.get(SCHEDULER)
        if isinstance(scheduler, dict):
            serialization.save(scheduler, destination / SCHEDULER_FILE, progress)
    others = [(conversion.NOTES, "optimizer", key) for key in paddle.settings if key != SCHEDULER]
    return [*left_out, *others]
