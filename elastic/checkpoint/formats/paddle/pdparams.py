"""A model's `.pdparams`, and beside it its optimizer's `.pdopt`."""

import logging
import re
from collections.abc import Callable, Container
from contextlib import ExitStack
from typing import Any

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats.indexed import follow_index
from elastic.checkpoint.formats.paddle import serialization
from elastic.checkpoint.formats.paddle import state as conversion
from elastic.checkpoint.formats.paddle.internal_names import internal_names
from elastic.checkpoint.formats.paddle.serialization import Loader, Named
from elastic.checkpoint.formats.paddle.state import OUR_KEYS, SCHEDULER, PaddleState
from elastic.checkpoint.state import discovery, values
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors
from elastic.formatting import listed

log = logging.getLogger(__name__)

# As PaddleNLP names them.
_MODEL = "model_state.pdparams"
_OPTIMIZER = "optimizer.pdopt"
_MODELS = (_MODEL, f"{_MODEL}.index.json", f"lora_{_MODEL}", f"prefix_{_MODEL}")
SCHEDULER_FILE = "scheduler.pdparams"
_OF_ONE_RANK = re.compile(r"model_state\.\w+\.pdparams|optimizer\.\w+\.pdopt")

_MASTERS = "master_weights"
_OF_MASTER = "_fp32_master"
# A .pdopt's key is the internal name of its owner, a parameter, and then this. An optimizer that
# was given a name puts that before the accumulator's.
_ACCUMULATOR = re.compile(
    rf"(?:{_OF_MASTER}_\d+)?_(?:(?:.*_)?({'|'.join(kind[:-2] for kind in OUR_KEYS)})|(\w+))_\d+"
)
_USUAL_OWNER = re.compile(r".+?\.[wb]_\d+(?=_)")
_MAX_KEY_LENGTH = 1000


def matches(source: StoragePath) -> bool:
    """Returns whether it is such a file, or a folder of PaddleNLP's that has one."""
    if source.is_folder():
        return any(name in _MODELS or _OF_ONE_RANK.fullmatch(name) for name in source.names())
    return source.name.endswith((".pdparams", ".pdopt", ".pdparams.index.json"))


def read(source: StoragePath, opened: ExitStack) -> Any:
    """Returns the model, and the optimizer keyed by structured names, as our usual state."""
    with explain_os_errors("read", source):
        model_file, optimizer_file = files_of(source)
    loader = Loader(opened)
    state = {} if model_file is None else _load_model(model_file, loader)
    # A script may have saved its optimizer in one dict with its model.
    optimizer_files = {key: source for key, value in state.items() if _is_optimizer(value, loader)}
    if optimizer_file is not None and optimizer_files:
        log.warning("%s is not read, since %s holds an optimizer.", optimizer_file, model_file)
    elif optimizer_file is not None:
        state["optimizer"] = loader.load(optimizer_file)
        optimizer_files = {"optimizer": optimizer_file}

    others = {key: value for key, value in state.items() if key not in optimizer_files}
    paddle = PaddleState(_merged([model for _, model in discovery.models(others)]))
    for name, tensor in paddle.tensors.items():
        if tensor in loader.names:
            paddle.names[name] = loader.names[tensor]
    for key, file in optimizer_files.items():
        _parse_optimizer(state[key], file, paddle)
        state[key] = conversion.optimizer_of(paddle, file)
        if len(optimizer_files) > 1:
            # The notes have room for one optimizer's.
            state[key] = paddle.settings | state[key]
            paddle.settings = {}
    return state | conversion.notes_of(paddle)


def files_of(source: StoragePath) -> tuple[StoragePath | None, StoragePath | None]:
    """Returns the model's file and the optimizer's, given either or their folder."""
    if source.is_folder():
        names = source.names()
        rank_files = [name for name in names if _OF_ONE_RANK.fullmatch(name)]
        if rank_files:
            raise CheckpointError(
                f"{source} has files of single ranks ({listed(rank_files)}), which do not say how "
                "the tensors were split. Save it again with PaddleNLP's --unified_checkpoint, or "
                "name one .pdparams file to convert it alone."
            )
        model_file = source / next((name for name in _MODELS if name in names), _MODEL)
    elif source.name.endswith(".pdopt"):
        candidates = [source.name.removesuffix(".pdopt") + ".pdparams"]
        if source.name == _OPTIMIZER:
            candidates += _MODELS
        return _first_existing(source.parent, candidates), source
    else:
        model_file = source
    candidates = [model_file.name.removesuffix(".index.json").removesuffix(".pdparams") + ".pdopt"]
    if model_file.name in _MODELS:
        candidates.append(_OPTIMIZER)
    return model_file, _first_existing(model_file.parent, candidates)


def _first_existing(folder: StoragePath, names: list[str]) -> StoragePath | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


def _load_model(file: StoragePath, loader: Loader) -> dict[Any, Any]:
    """Returns a state: the file's contents under "model", unless they are nested already."""

    def load_shard(shard: StoragePath) -> dict[str, Any]:
        saved = loader.load(shard)
        if not isinstance(saved, dict):
            raise DamagedError.of(shard, "it is not a state dict")
        return saved

    saved = follow_index(file, load_shard) if file.name.endswith(".json") else loader.load(file)
    if isinstance(saved, dict) and any(map(_is_state_dict, saved.values())):
        return saved
    return {"model": saved}


def _is_state_dict(value: object) -> bool:
    return isinstance(value, dict) and (not value or any(discovery.tensors(value)))


def _is_optimizer(value: object, loader: Loader) -> bool:
    """An optimizer's tensors are under their own internal names, which extend their owners'."""
    if not isinstance(value, dict):
        return False
    tensors = {key: tensor for key, tensor in value.items() if isinstance(tensor, LazyTensor)}
    if not tensors:
        return SCHEDULER in value or _MASTERS in value
    return all(
        key == loader.names.get(tensor) and re.search(r"_\d+_\w+_\d+$", key)
        for key, tensor in tensors.items()
    )


def _merged(models: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns nothing if two have a name in common: their optimizers then keep internal names."""
    merged = {name: tensor for model in models for name, tensor in model.items()}
    return merged if len(merged) == sum(map(len, models)) else {}


def _parse_optimizer(saved: object, file: StoragePath, paddle: PaddleState) -> None:
    """Sorts an optimizer's flat state dict into `paddle`, by its parameters' structured names."""
    if not isinstance(saved, dict) or not isinstance(saved.get(_MASTERS, {}), dict):
        raise DamagedError.of(file, "it is not an optimizer's state dict")
    structured_names = {internal: name for name, internal in reversed(paddle.names.items())}
    unknown_owners = []

    def structured_name(owner: str) -> str:
        if owner not in structured_names:
            unknown_owners.append(owner)
            structured_names[owner] = owner
            paddle.names[owner] = owner
        return structured_names[owner]

    paddle.accumulators = {}
    paddle.masters = {}
    for owner, master in saved.get(_MASTERS, {}).items():
        if not isinstance(owner, str) or not isinstance(master, LazyTensor):
            raise DamagedError.of(file, f"its master weight {owner!r} is not a named tensor")
        paddle.masters[structured_name(owner)] = master
    for key, value in saved.items():
        if key == _MASTERS:
            continue
        if values.is_plain(value):
            paddle.settings[key] = value
            continue
        parsed = _parse_key(key, structured_names) if isinstance(value, LazyTensor) else None
        if parsed is None:
            raise _not_an_accumulator(file, key)
        owner, kind = parsed
        name = structured_name(owner)
        accumulators = paddle.accumulators.setdefault(name, {})
        if kind in accumulators:
            raise _not_an_accumulator(file, key)
        accumulators[kind] = value
        if key != _usual_key(owner, kind, has_master=name in paddle.masters):
            paddle.odd_keys[f"{name}/{kind}"] = key
    if unknown_owners:
        log.warning(
            "%s has state for %s, which no .pdparams beside it names, so they keep those names.",
            file,
            listed(unknown_owners),
        )


def _not_an_accumulator(file: StoragePath, key: object) -> CheckpointError:
    return CheckpointError(
        f"{file} has {key!r}, which is not one accumulator of one parameter. Move the file "
        "away to convert the model alone."
    )


def _parse_key(key: object, known_owners: Container[str]) -> tuple[str, str] | None:
    """Splits a .pdopt's key into its owner and its kind of accumulator."""
    if not isinstance(key, str) or len(key) > _MAX_KEY_LENGTH:
        return None
    # The longest known name, then one of the usual form, then what precedes a known accumulator.
    prefixes = [key[: underscore.start()] for underscore in re.finditer("_", key)]
    candidates = [prefix for prefix in reversed(prefixes) if prefix in known_owners]
    usual = _USUAL_OWNER.match(key)
    if usual:
        candidates.append(usual[0])
    for kind in OUR_KEYS:
        before_kind, _, _ = key.rpartition(f"_{kind.removesuffix('0')}")
        candidates.append(before_kind.partition(_OF_MASTER)[0])
    for owner in filter(None, candidates):
        match = _ACCUMULATOR.fullmatch(key, len(owner))
        if match:
            return owner, f"{match[1] or match[2]}_0"
    return None


def _usual_key(owner: str, kind: str, *, has_master: bool) -> str:
    return f"{owner}{_OF_MASTER}_0_{kind}" if has_master else f"{owner}_{kind}"


def partner_of(model_file: StoragePath) -> StoragePath:
    """Returns the file beside a model's that its optimizer is written to."""
    stem = model_file.name.removesuffix(".pdparams")
    return model_file.parent / (_OPTIMIZER if model_file.name == _MODEL else f"{stem}.pdopt")


def write(state: Any, destination: StoragePath, progress: Callable[[int], object]) -> list[Key]:
    """Writes the model, and any optimizer beside it. Returns what it leaves out."""
    paddle, left_out = conversion.paddle_state_of(state)
    optimizer_file = partner_of(destination)
    with explain_os_errors("write", optimizer_file):
        # An old one would pass for this model's.
        if optimizer_file.exists():
            raise CheckpointError(
                f"{optimizer_file} exists. Remove it, or choose another destination."
            )
    names = paddle.names | internal_names(paddle.model, paddle.names)
    model = {key: Named(names[key], tensor) for key, tensor in paddle.model.items()}
    serialization.save(model, destination, progress)
    if paddle.accumulators is None:
        return left_out

    serialization.save(_optimizer_state_dict(paddle, names), optimizer_file, progress)
    scheduler = paddle.settings.get(SCHEDULER)
    # PaddleNLP reads it from a file of its own.
    if destination.name == _MODEL and isinstance(scheduler, dict):
        serialization.save(scheduler, destination.parent / SCHEDULER_FILE, progress)
    if paddle.accumulators.keys() - paddle.names.keys():
        log.warning(
            "the keys in %s are guesses at Paddle's internal names. To be sure of them, after "
            "`saved = paddle.load(%r)` and before making the optimizer, run "
            "`for key, tensor in model.state_dict().items(): tensor.name = saved[key].name`.",
            optimizer_file.name,
            destination.name,
        )
    return left_out


def _optimizer_state_dict(paddle: PaddleState, names: dict[str, str]) -> dict[str, object]:
    """Undoes `_parse_optimizer`. `names` has every parameter's internal name."""
    state_dict: dict[str, object] = {}
    for name, accumulators in (paddle.accumulators or {}).items():
        for kind, tensor in accumulators.items():
            usual_key = _usual_key(names[name], kind, has_master=name in paddle.masters)
            key = paddle.odd_keys.get(f"{name}/{kind}", usual_key)
            state_dict[key] = Named(key, tensor)
    if paddle.masters:
        state_dict[_MASTERS] = {
            names[name]: Named(f"{names[name]}{_OF_MASTER}_0", tensor)
            for name, tensor in paddle.masters.items()
        }
    return state_dict | paddle.settings
