"""Refusing to write one rank's part of a model or an optimizer as if it were the whole.

The functions that write such files are wrapped, so that they refuse before they open the file.
Any other pickling is refused when it comes to a marked key.
"""

import functools
import importlib.util
import inspect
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
from elastic.runtime.export import cut_models, fallback_save, meeting
from elastic.runtime.export.cut_models import CutModel
from elastic.runtime.export.marks import Inspection, Part
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.wrapping import Function, is_wrapping, wrap_in_place

# By the names of their modules: code that pickles for its caller.
_SERIALIZERS = (
    *(__name__, "elastic.runtime.export.marks", "elastic.runtime.recovery.file_rollback"),
    *("pickle", "copy", "torch.serialization", "paddle.framework.io"),
)
# Code that sends a part to another process, or writes it as one rank's share.
_DISTRIBUTED = ("torch.distributed.", "paddle.distributed.", "multiprocessing.")
# Code that calls pickle often, and for its own ends.
_PICKLING_LIBRARIES = (*_DISTRIBUTED, "torch.", "elastic.")
_SAVERS = (
    *("numpy:savez", "numpy:savez_compressed", "safetensors.numpy:save_file"),
    *("pickle:dump", "pickle:dumps"),
)
# Whether a saver is running whose arguments have been checked, as it may call another.
_is_in_saver = ContextVar("is_in_saver", default=False)


def protect(model: object, cut_model: CutModel, savers: tuple[str, ...]) -> None:
    """Starts to guard a model. `savers` are the framework's functions, as `module:name`."""
    cut_models.register(model, cut_model)
    _wrap_savers((*savers, *_SAVERS))
    if cut_model.has_cut_weights:
        fallback_save.start_service(cut_model.mesh)


def part_of(model: CutModel, kind: str) -> Part:
    return Part(model, kind, _check_pickling)


def share_of(model: CutModel) -> Share:
    """Tells a checkpoint which ranks must save a part of this model or its optimizer together."""
    return Share(_replica_of(model), functools.partial(fallback_save.save_whole, model))


def _replica_of(model: CutModel) -> Sequence[int]:
    """Returns the ranks that have one copy of the model and of its optimizer's state."""
    mesh = model.mesh
    # The ranks of one replica are consecutive. Experts may be spread over the replicas, though.
    count = mesh.sizes.world_size // mesh.dp
    first = mesh.coordinates["dp"] * count
    ranks = range(first, first + count)
    if all(holder in ranks for holder in model.holders):
        return ranks
    return model.holders if count == 1 else range(mesh.sizes.world_size)


def save_pretrained(model: CutModel, save: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """Stands in for a cut model's `save_pretrained`, which needs to be given the whole weights."""
    state_dict = named.get("state_dict")
    if state_dict is None or _inspect(state_dict).models:
        folder = _path_among([*given, named.get("save_directory"), named.get("save_dir")])
        raise TrainingError(
            "save_pretrained would write only this rank's part of the model. Call `weights = "
            "job.full_state_dict(model)` on every rank, and then `save_pretrained(folder, "
            f"state_dict=weights)` on rank 0. {fallback_save.save_whole(model, folder)}"
        )
    return save(*given, **named)


@functools.cache
def _wrap_savers(names: tuple[str, ...]) -> None:
    for name in names:
        if importlib.util.find_spec(re.split("[.:]", name)[0]):
            guarded = functools.partial(_save, name.replace(":", "."))
            wrap_in_place(pkgutil.resolve_name(name), guarded)


def _save(name: str, saver: Function, /, *arguments: Any, **keywords: Any) -> Any:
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
    state_dicts = cut_models.registered()[-1].mesh.backend.state_dicts
    return Inspection(value, state_dicts)


def _path_among(arguments: Iterable[Any]) -> str | None:
    for argument in arguments:
        is_file = hasattr(type(argument), "write")
        path = getattr(argument, "name", None) if is_file else argument
        if isinstance(path, str | os.PathLike):
            return os.path.abspath(path)
    return None


def _check_saving(models: dict[str, CutModel], saver: str, path: str | None) -> None:
    """Lets parts be saved only if the ranks that have the others each write a file of their own."""
    kind = next(kind for kind in ("module", "model", "optimizer") if kind in models)
    model = models[kind]
    if kind == "optimizer" and path is None:
        return
    ranks = _replica_of(model) if "optimizer" in models else model.holders
    if kind == "module" or path is None or not _write_apart(model.mesh, ranks, path):
        _refuse(model, saver, has_weights=kind != "optimizer", path=path)


def _write_apart(mesh: JobMesh, ranks: Sequence[int], path: str) -> bool:
    # With no sign of the rank in the file's name, the others are unlikely to come.
    numbers = re.findall(r"[0-9]+", "/".join(Path(path).parts[-2:]))
    signs = {mesh.rank, ranks.index(mesh.rank), *filter(None, mesh.coordinates.values())}
    patience = meeting.longest_patience(mesh)
    if signs.isdisjoint(map(int, numbers)):
        patience = min(patience, meeting.NOTICE_SECONDS)
    try:
        _, paths = meeting.meet(
            mesh, "the save of its part", message=os.fsencode(path), patience=patience, among=ranks
        )
    except AbsentError:
        return False
    return len(set(paths)) == len(paths)


def _check_pickling(part: Part) -> None:
    if part.kind != "optimizer" and not _is_called_by(_DISTRIBUTED):
        _refuse(part.model, "pickle", has_weights=True, path=None)


def _is_called_by(packages: tuple[str, ...]) -> bool:
    frame = inspect.currentframe()
    while frame and (is_wrapping(frame) or frame.f_globals.get("__name__") in _SERIALIZERS):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith(packages)


def _refuse(model: CutModel, saver: str, *, has_weights: bool, path: str | None) -> NoReturn:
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
