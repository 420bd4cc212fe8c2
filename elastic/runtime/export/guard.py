"""Refuses to write one rank's shard of a model or an optimizer as if it were the whole.

The functions that write such files are wrapped, so that they refuse before they open the file.
Any other pickling is refused when it comes to a marked key.
"""

import functools
import importlib.util
import inspect
import logging
import os
import pkgutil
import re
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn

from elastic.checkpoint.state.tensors import Share
from elastic.checkpoint.sync import AbsentError
from elastic.errors import TrainingError
from elastic.runtime.export import barrier, fallback_save, sharded_models
from elastic.runtime.export.marks import Inspection, Kind, ShardInfo
from elastic.runtime.export.sharded_models import ShardedModel
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.wrapping import Function, is_wrapping, wrap_in_place

log = logging.getLogger(__name__)

# By the names of their modules: code that pickles for its caller.
_SERIALIZERS = (
    *(__name__, "elastic.runtime.export.marks", "elastic.runtime.recovery.file_rollback"),
    *("pickle", "copy", "torch.serialization", "paddle.framework.io"),
)
# Code that sends a shard to another process, or writes it knowing that it is one.
_DISTRIBUTED = ("torch.distributed.", "paddle.distributed.", "multiprocessing.")
# Code that calls pickle often, and for its own ends.
_PICKLING_LIBRARIES = (*_DISTRIBUTED, "torch.", "elastic.")
# The kinds of shard, the one that is refused most strictly first.
_KINDS: tuple[Kind, ...] = ("module", "model", "optimizer")
_SAVERS = (
    *("numpy:savez", "numpy:savez_compressed", "safetensors.numpy:save_file"),
    *("pickle:dump", "pickle:dumps"),
)
# Whether a saver is running whose arguments have been checked, as it may call another.
_is_in_saver = ContextVar("is_in_saver", default=False)


def protect(model: object, sharded_model: ShardedModel) -> None:
    """Starts to guard the saving of a model."""
    sharded_models.register(model, sharded_model)
    _wrap_savers((*sharded_model.framework.savers, *_SAVERS))
    if sharded_model.has_sharded_weights:
        fallback_save.start_service(sharded_model.mesh)


def shard_info(model: ShardedModel, kind: Kind) -> ShardInfo:
    """Returns what a `MarkedKey` of this model carries."""
    return ShardInfo(model, kind, _check_pickling)


def share_of(model: ShardedModel) -> Share:
    """Tells a checkpoint which ranks must save their shards of this model together."""
    return Share(_replica_of(model), functools.partial(fallback_save.save_whole, model))


def _replica_of(model: ShardedModel) -> Sequence[int]:
    """Returns the ranks that have one copy of the model and of its optimizer's state."""
    mesh = model.mesh
    # The ranks of one replica are consecutive. Experts may be spread over the replicas, though.
    count = mesh.sizes.world_size // mesh.dp
    first = mesh.coordinates["dp"] * count
    ranks = range(first, first + count)
    if all(holder in ranks for holder in model.holders):
        return ranks
    return model.holders if count == 1 else range(mesh.sizes.world_size)


def save_pretrained(
    model: ShardedModel, save: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    """Replaces a sharded model's `save_pretrained`, which must be given the whole weights."""
    state_dict = keywords.get("state_dict")
    if state_dict is None or _inspect(state_dict).models:
        folder = _path_among([*arguments, keywords.get("save_directory"), keywords.get("save_dir")])
        raise TrainingError(
            "save_pretrained would write only this rank's part of the model. Call `weights = "
            "job.full_state_dict(model)` on every rank, and then `save_pretrained(folder, "
            f"state_dict=weights)` on rank 0. {fallback_save.save_whole(model, folder)}"
        )
    return save(*arguments, **keywords)


@functools.cache
def _wrap_savers(names: tuple[str, ...]) -> None:
    for name in names:
        if importlib.util.find_spec(re.split("[.:]", name)[0]):
            guarded = functools.partial(_save, name.replace(":", "."))
            wrap_in_place(pkgutil.resolve_name(name), guarded)


def _save(name: str, saver: Function, /, *arguments: Any, **keywords: Any) -> Any:
    """Runs in place of a saver: checks its arguments, and passes them on without marks."""
    if _is_in_saver.get() or (name.startswith("pickle.") and _is_called_by(_PICKLING_LIBRARIES)):
        return saver(*arguments, **keywords)
    found = _inspect((arguments, keywords))
    if found.models and not _is_called_by(_DISTRIBUTED):
        _check_saving(found.models, name, _path_among([*arguments, *keywords.values()]))
    arguments, keywords = found.unmarked
    token = _is_in_saver.set(True)
    try:
        return saver(*arguments, **keywords)
    finally:
        _is_in_saver.reset(token)


def _inspect(value: object) -> Inspection:
    return Inspection(value, sharded_models.registered()[-1].framework)


def _path_among(arguments: Iterable[Any]) -> str | None:
    for argument in arguments:
        is_file = hasattr(type(argument), "write")
        path = getattr(argument, "name", None) if is_file else argument
        if isinstance(path, str | os.PathLike):
            return os.path.abspath(path)
    return None


def _check_saving(models: dict[Kind, ShardedModel], saver: str, path: str | None) -> None:
    """Lets a shard be saved only if the ranks with the others each write a file of their own."""
    kind = next(kind for kind in _KINDS if kind in models)
    model = models[kind]
    if kind == "optimizer" and path is None:
        return
    ranks = _replica_of(model) if "optimizer" in models else model.holders
    if kind != "module" and path is not None:
        has_own_files = _wait_for_own_files(model.mesh, ranks, path)
        if has_own_files:
            log.debug("%s may write a shard to %s: each rank has its own file", saver, path)
            return
    _refuse(model, saver, has_weights=kind != "optimizer", path=path)


def _wait_for_own_files(mesh: JobMesh, ranks: Sequence[int], path: str) -> bool:
    """Waits for those ranks to save too, and returns whether all did, to different paths."""
    # With no sign of the rank in the file's name, the others are unlikely to come.
    numbers = re.findall(r"[0-9]+", "/".join(Path(path).parts[-2:]))
    rank_numbers = {mesh.rank, ranks.index(mesh.rank), *filter(None, mesh.coordinates.values())}
    timeout = barrier.longest_timeout(mesh)
    if rank_numbers.isdisjoint(map(int, numbers)):
        timeout = min(timeout, barrier.WARNING_SECONDS)
    try:
        _, paths = barrier.wait_for_call(
            mesh, "the save of its part", message=os.fsencode(path), timeout=timeout, among=ranks
        )
    except AbsentError:
        return False
    return len(set(paths)) == len(paths)


def _check_pickling(shard: ShardInfo) -> None:
    if shard.kind != "optimizer" and not _is_called_by(_DISTRIBUTED):
        _refuse(shard.model, "pickle", has_weights=True, path=None)


def _is_called_by(packages: tuple[str, ...]) -> bool:
    """Returns whether the nearest caller that is not a serializer is in one of those packages."""
    frame = inspect.currentframe()
    while frame and (is_wrapping(frame) or frame.f_globals.get("__name__") in _SERIALIZERS):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith(packages)


def _refuse(model: ShardedModel, saver: str, *, has_weights: bool, path: str | None) -> NoReturn:
    if has_weights:
        what = "the model"
        fix = "Call `weights = job.full_state_dict(model)` on every rank, and save that on rank 0."
        if path is None and not saver.startswith("pickle"):
            fix += " To keep each rank's part in a buffer, set its `name` to that rank's file name."
    else:
        what = "the optimizer's state"
        fix = (
            "Give the optimizer itself to elastic.checkpoint.save on every rank, or have every "
            "rank write a file of its own."
        )
    raise TrainingError(
        f"{saver} would write only this rank's part of {what}, which is spread over the mesh "
        f"{model.mesh}. {fix} {fallback_save.save_whole(model, path)}"
    )
