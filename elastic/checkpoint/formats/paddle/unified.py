"""PaddleNLP's Unified Checkpoint: indexed safetensors of model, optimizer and master weights."""

import re
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from elastic.checkpoint.background import log
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats.indexed import can_hold, read_indexed, read_json, write_indexed
from elastic.checkpoint.formats.paddle import serialization
from elastic.checkpoint.formats.paddle import state as paddle_state
from elastic.checkpoint.formats.paddle.pdparams import SCHEDULER_FILE
from elastic.checkpoint.formats.paddle.state import SCHEDULER, Training, from_stored, to_stored
from elastic.checkpoint.state import values
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors
from elastic.checkpoint.storage.safetensors import TensorFile

_INDEX = ".safetensors.index.json"
_OPTIMIZER = "optimizer"
_MASTERS = "master_weights"
_ADAPTER = "peft_model"
_MODELS = (f"model{_INDEX}", f"{_ADAPTER}{_INDEX}", "model.safetensors", f"{_ADAPTER}.safetensors")
# Shards, indexes and the files of single ranks. A plain `optimizer.safetensors` could be anyone's.
_TELLING = re.compile(
    rf"({_OPTIMIZER}|{_MASTERS}|{_ADAPTER})([-.].+\.safetensors|{re.escape(_INDEX)})"
)
_MODEL = re.compile(r"(peft_)?model.*\.safetensors")
_UNMERGED = re.compile(rf"{_OPTIMIZER}\.\w+\.safetensors")
_METADATA = {"format": "np"}


def matches(source: StoragePath) -> bool:
    if source.is_folder():
        names = source.names()
        if any(map(_TELLING.fullmatch, names)):
            return True
        files = [source / name for name in names if _MODEL.fullmatch(name)]
        if files and (SCHEDULER_FILE in names or f"{_ADAPTER}.safetensors" in names):
            return True
    elif source.name.endswith(_INDEX):
        return matches(source.parent)
    else:
        files = [source] * source.name.endswith(".safetensors")
    # A model alone differs from Hugging Face's only if it has bfloat16, which it stores as uint16.
    with suppress(CheckpointError):
        for place in files:
            with TensorFile(place) as file:
                if file.metadata.get("format") != "np":
                    break
                if any(slot.dtype.name == "uint16" for slot in file.slots.values()):
                    return True
    return False


def read(source: StoragePath, opened: ExitStack) -> Any:
    with explain_os_errors("read", source):
        if not source.is_folder():
            # One set of files, which is also the way to the model of a save that we refuse.
            return {"model": _read_set(source, opened)}
        names = source.names()
    index = _optimizer_index(source, names)
    model = next((name for name in _MODELS if name in names), None)
    # PaddleNLP too falls back on the master weights.
    if model is None and f"{_MASTERS}{_INDEX}" in names and not any(map(_MODEL.fullmatch, names)):
        model = f"{_MASTERS}{_INDEX}"
    training = Training(_read_set(source / (model or _MODELS[0]), opened))
    if "optimizer.pdopt" in names and index is None:
        log.warning("%s is not read: no file says whose state it has.", source / "optimizer.pdopt")
    if index is not None:
        training.accumulators = _read_accumulators(source / f"{_OPTIMIZER}{_INDEX}", opened)
        if index.get("master_weights"):
            training.masters = _read_masters(source, names, training, opened)
        if SCHEDULER_FILE in names:
            scheduler = serialization.Loader(opened).load(source / SCHEDULER_FILE)
            if not (isinstance(scheduler, dict) and values.is_plain(scheduler)):
                raise DamagedError.of(source / SCHEDULER_FILE, "it is not a scheduler's state")
            training.settings[SCHEDULER] = scheduler
    return paddle_state.state_of(training, source, _steps_counted(source, names))


def _optimizer_index(folder: StoragePath, names: list[str]) -> dict[str, Any] | None:
    file = folder / f"{_OPTIMIZER}{_INDEX}"
    has_shards = any(name.startswith((f"{_OPTIMIZER}-", f"{_MASTERS}-")) for name in names)
    index = read_json(file) if file.name in names or has_shards else None
    alone = f"To convert the model alone, name {folder / _MODELS[0]}."
    if index is not None and (stage := index.get("ckpt_quant_stage", "O0")) != "O0":
        raise CheckpointError(
            f"{file} says that the optimizer is quantised (ckpt_quant_stage {stage!r}). Resume it "
            f"in PaddleNLP and save with --ckpt_quant_stage O0. {alone}"
        )
    if any(map(_UNMERGED.fullmatch, names)) if index is None else "weight_map" not in index:
        raise CheckpointError(
            f"{folder if index is None else file} has an unmerged optimizer, whose files do not "
            "say how the tensors were split. Resume it in PaddleNLP on the same mesh, and save "
            f"without ignore_merge_optimizer. {alone}"
        )
    return index


def _read_set(index_or_file: StoragePath, opened: ExitStack) -> dict[str, LazyTensor]:
    return {name: from_stored(t) for name, t in read_indexed(index_or_file, opened).items()}


def _read_accumulators(index: StoragePath, opened: ExitStack) -> dict[str, dict[str, LazyTensor]]:
    found: dict[str, dict[str, LazyTensor]] = {}
    for key, tensor in _read_set(index, opened).items():
        name, _, kind = key.rpartition("/")
        if not (name and re.fullmatch(r"\w+_\d+", kind)):
            raise DamagedError.of(index, f"{key!r} is not like <parameter>/moment1_0")
        found.setdefault(name, {})[kind] = tensor
    return found


def _read_masters(
    folder: StoragePath, names: list[str], training: Training, opened: ExitStack
) -> dict[str, LazyTensor]:
    model = training.tensors
    stepped = training.accumulators or {}
    has_narrow = any(_is_narrow(tensor) for name, tensor in model.items() if name in stepped)
    if has_narrow or any(name.startswith(_MASTERS) for name in names):
        masters = _read_set(folder / f"{_MASTERS}{_INDEX}", opened)
    else:
        # With skip_save_model_weight they have the model's file names, and stand in for it.
        masters = {name: replace(tensor) for name, tensor in model.items()}
    if not has_narrow:
        return {name: tensor for name, tensor in masters.items() if name in stepped}
    # PaddleNLP adds a copy of each weight that is float32 already.
    return {name: t for name, t in masters.items() if name not in model or _is_narrow(model[name])}


def _is_narrow(tensor: LazyTensor) -> bool:
    return tensor.dtype.is_floating and tensor.dtype.size < 4


def _steps_counted(folder: StoragePath, names: list[str]) -> int | None:
    if "trainer_state.json" not in names:
        return None
    steps = read_json(folder / "trainer_state.json").get("global_step")
    return steps if type(steps) is int and 0 <= steps < 2**63 else None


def write(state: Any, destination: StoragePath, progress: Callable[[int], object]) -> list[Key]:
    training, taken = paddle_state.training_of(state, can_hold)

    def write_set(stem: str, tensors: Mapping[str, LazyTensor], **fields: object) -> None:
        stored = {name: to_stored(tensor) for name, tensor in tensors.items()}
        # One file, since PaddleNLP on a single card reads only the first.
        how: dict[str, Any] = {"index_fields": fields, "shard_bytes": sys.maxsize}
        write_indexed(stored, destination, stem, progress, metadata=_METADATA, **how)

    write_set("model", training.model)
    if training.accumulators is not None:
        moments = {
            f"{name}/{kind}": tensor
            for name, accumulators in training.accumulators.items()
            for kind, tensor in accumulators.items()
        }
        write_set(_OPTIMIZER, moments, master_weights=bool(training.masters))
        if training.masters:
            wide = {name: t for name, t in training.model.items() if t.dtype.name == "float32"}
            write_set(_MASTERS, wide | training.masters)
        if isinstance(scheduler := training.settings.get(SCHEDULER), dict):
            serialization.save(scheduler, destination / SCHEDULER_FILE, progress)
    others = [(paddle_state.NOTES, "optimizer", k) for k in training.settings if k != SCHEDULER]
    return [*paddle_state.left_out(state, taken), *others]
