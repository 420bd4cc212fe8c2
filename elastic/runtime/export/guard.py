"""Refusing to write one rank's part of a model or an optimizer as if it were the whole.

The functions that write such files are wrapped, so that they refuse before they open the file.
Any other pickling is refused when it comes to a marked key.
"""

import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from elastic.checkpoint.live import Share
from elastic.checkpoint.ranks import AbsentError
from elastic.runtime.errors import TrainingError
from elastic.runtime.export import cut_models, meeting, rescue
from elastic.runtime.export.cut_models import CutModel
from elastic.runtime.export.marks import Inspection, Part
from elastic.runtime.job_mesh import JobMesh

# By the names of their modules: code that pickles for its caller.
_SERIALIZERS = (
    *(__name__, "elastic.runtime.export.marks"),
    *("pickle", "copy", "torch.serialization", "paddle.framework.io"),
)
# Code that sends a part to another process, or writes it as one rank's share.
_DISTRIBUTED = ("torch.distributed.", "paddle.distributed.", "multiprocessing.")
_NUMPY_SAVERS = ("numpy:savez", "numpy:savez_compressed")
_SAFETENSORS_SAVERS = ("safetensors.numpy:save_file",)


def protect(model: object, cut_model: CutModel, savers: tuple[str, ...]) -> None:
    """Starts to guard a model. `savers` are the framework's functions, as `module:name`."""
    cut_models.register(model, cut_model)
    _wrap_savers((*savers, *_NUMPY_SAVERS, *_SAFETENSORS_SAVERS))
    if cut_model.has_cut_weights:
        rescue.start_service(cut_model.mesh)


def part_of(model: CutModel, kind: str) -> Part:
    return Part(model, kind, _check_pickling)


def share_of(model: CutModel) -> Share:
    """Tells a checkpoint which ranks must save a part of this model or its optimizer together."""
    mesh = model.mesh
    replica = mesh.coordinates["dp"]
    # The ranks of one replica are consecutive. Experts may be spread over the replicas, though.
    count = mesh.sizes.world_size // mesh.dp
    ranks = range(replica * count, (replica + 1) * count)
    if mesh.sharding % mesh.ep:
        ranks = range(mesh.sizes.world_size)
    return Share(ranks, functools.partial(rescue.rescue, model))


def save_pretrained(model: CutModel, save: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """Stands in for a cut model's `save_pretrained`, which needs to be given the whole weights."""
    state_dict = named.get("state_dict")
    if state_dict is None or _inspect(state_dict).models:
        folder = _path_among([*given, named.get("save_directory"), named.get("save_dir")])
        raise TrainingError(
            "save_pretrained would write only this rank's part of the model. Call `weights = "
            "job.full_state_dict(model)` on every rank, and then `save_pretrained(folder, "
            f"state_dict=weights)` on rank 0. {rescue.rescue(model, folder)}"
        )
    return save(*given, **named)


@functools.cache
def _wrap_savers(names: tuple[str, ...]) -> None:
    wrappers = {}
    for name in names:
        module_name, _, function_name = name.partition(":")
        if importlib.util.find_spec(module_name.partition(".")[0]):
            saver = getattr(importlib.import_module(module_name), function_name)
            wrappers[id(saver)] = _guarded(saver, f"{module_name}.{function_name}")
    # In every module, since `from safetensors.torch import save_file` has already been run.
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Not `vars`, which would make a lazy module load itself.
            namespace = object.__getattribute__(module, "__dict__")
            for key, value in list(namespace.items()):
                if id(value) in wrappers:
                    namespace[key] = wrappers[id(value)]


def _guarded(saver: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(saver)
    def save(*arguments: Any, **keywords: Any) -> Any:
        found = _inspect((arguments, keywords))
        if found.models and not _is_called_by_distributed_code():
            _check_saving(found.models, name, _path_among([*arguments, *keywords.values()]))
        arguments, keywords = found.unmarked
        return saver(*arguments, **keywords)

    return save


def _inspect(value: object) -> Inspection:
    state_dicts = cut_models.registered()[-1].mesh.trainer.state_dicts
    return Inspection(value, state_dicts.cut_model_of)


def _path_among(arguments: Iterable[Any]) -> str | None:
    for argument in arguments:
        is_file = hasattr(type(argument), "write")
        path = getattr(argument, "name", None) if is_file else argument
        if isinstance(path, str | os.PathLike):
            return os.path.abspath(path)
    return None


def _check_saving(models: dict[str, CutModel], saver: str, path: str | None) -> None:
    """Lets parts be saved only if every rank writes its own to a file of its own."""
    kind = next(kind for kind in ("module", "model", "optimizer") if kind in models)
    model = models[kind]
    if kind == "optimizer" and path is None:
        return
    if kind == "module" or path is None or not _all_ranks_write_apart(model.mesh, path):
        _refuse(model, saver, has_weights=kind != "optimizer", path=path)


def _all_ranks_write_apart(mesh: JobMesh, path: str) -> bool:
    # With no sign of the rank in the file's name, the others are unlikely to come.
    numbers = re.findall(r"[0-9]+", "/".join(Path(path).parts[-2:]))
    patience = meeting.longest_patience(mesh)
    if mesh.rank not in map(int, numbers):
        patience = min(patience, meeting.NOTICE_SECONDS)
    try:
        _, paths = meeting.meet(mesh, "the save of its part", os.fsencode(path), patience)
    except AbsentError:
        return False
    return len(set(paths)) == len(paths)


def _check_pickling(part: Part) -> None:
    if part.kind != "optimizer" and not _is_called_by_distributed_code():
        _refuse(part.model, "pickle", has_weights=True, path=None)


def _is_called_by_distributed_code() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in _SERIALIZERS:
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith(_DISTRIBUTED)


def _refuse(model: CutModel, saver: str, *, has_weights: bool, path: str | None) -> NoReturn:
    if has_weights:
        what = "the model"
        fix = "Call `weights = job.full_state_dict(model)` on every rank, and save that on rank 0."
    else:
        what = "the optimizer's state"
        fix = (
            "Give the optimizer itself to elastic.checkpoint.save on every rank, or have every "
            "rank write a file of its own."
        )
    raise TrainingError(
        f"{saver} would write only this rank's part of {what}, which is spread over the mesh "
        f"{model.mesh}. {fix} {rescue.rescue(model, path)}"
    )
