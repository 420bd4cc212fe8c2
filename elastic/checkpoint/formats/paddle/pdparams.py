"""A model's `.pdparams`, and beside it its optimizer's `.pdopt`."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from elastic.checkpoint.background import log
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats.indexed import follow_index
from elastic.checkpoint.formats.paddle import serialization
from elastic.checkpoint.formats.paddle import state as paddle_state
from elastic.checkpoint.formats.paddle.serialization import Loader, Named
from elastic.checkpoint.formats.paddle.state import OUR_KEYS, SCHEDULER, Training, internal_names
from elastic.checkpoint.state import discovery, values
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors
from elastic.formatting import listed

# As PaddleNLP names them.
_MODEL = "model_state.pdparams"
_OPTIMIZER = "optimizer.pdopt"
_MODELS = (_MODEL, f"{_MODEL}.index.json", f"lora_{_MODEL}", f"prefix_{_MODEL}")
SCHEDULER_FILE = "scheduler.pdparams"
_OF_ONE_RANK = re.compile(r"model_state\.\w+\.pdparams|optimizer\.\w+\.pdopt")

_MASTERS = "master_weights"
_OF_MASTER = "_fp32_master"
# After the owner's name. An optimizer that was given a name puts that first.
_ACCUMULATOR = re.compile(
    rf"(?:{_OF_MASTER}_\d+)?_(?:(?:.*_)?({'|'.join(kind[:-2] for kind in OUR_KEYS)})|(\w+))_\d+"
)
_USUAL_OWNER = re.compile(r".+?\.[wb]_\d+(?=_)")


def matches(source: StoragePath) -> bool:
    if source.is_folder():
        return any(name in _MODELS or _OF_ONE_RANK.fullmatch(name) for name in source.names())
    return source.name.endswith((".pdparams", ".pdopt", ".pdparams.index.json"))


def read(source: StoragePath, opened: ExitStack) -> Any:
    with explain_os_errors("read", source):
        params, optimizer = files_of(source)
    loader = Loader(opened)
    saved = {} if params is None else _load_model(params, loader)
    if isinstance(saved, dict) and not any(map(_is_branch, saved.values())):
        state = {"model": saved} if params else {}
    else:
        state = saved if isinstance(saved, dict) else {"model": saved}
    # A script may have saved its optimizer in one dict with its model.
    found = {key: source for key, value in state.items() if _is_optimizer(value, loader)}
    if optimizer is not None and not found:
        state["optimizer"] = loader.load(optimizer)
        found = {"optimizer": optimizer}
    elif optimizer is not None:
        log.warning("%s is not read, since %s holds an optimizer.", optimizer, params)
    models = [
        model for _, model in discovery.models({k: v for k, v in state.items() if k not in found})
    ]
    training = Training(models[0] if len(models) == 1 else _all_of(models))
    training.names = {
        key: loader.names[t] for key, t in training.tensors.items() if t in loader.names
    }
    for key, file in found.items():
        _take_apart(state[key], file, training)
        state[key] = paddle_state.optimizer_of(training, file)
        if len(found) > 1:
            # The notes have room for one optimizer's.
            state[key] = training.settings | state[key]
            training.settings = {}
    return state | paddle_state.notes_of(training)


def files_of(source: StoragePath) -> tuple[StoragePath | None, StoragePath | None]:
    if source.is_folder():
        names = source.names()
        if of_ranks := [name for name in names if _OF_ONE_RANK.fullmatch(name)]:
            raise CheckpointError(
                f"{source} has files of single ranks ({listed(of_ranks)}), which do not say how "
                "the tensors were split. Save it again with PaddleNLP's --unified_checkpoint, or "
                "name one .pdparams file to convert it alone."
            )
        params = source / next((name for name in _MODELS if name in names), _MODEL)
    elif source.name.endswith(".pdopt"):
        stem = source.name.removesuffix(".pdopt")
        beside = [f"{stem}.pdparams", *(_MODELS if source.name == _OPTIMIZER else ())]
        return _first_in(source.parent, beside), source
    else:
        params = source
    stem = params.name.removesuffix(".index.json").removesuffix(".pdparams")
    beside = [f"{stem}.pdopt", *([_OPTIMIZER] if params.name in _MODELS else [])]
    return params, _first_in(params.parent, beside)


def _first_in(folder: StoragePath, names: list[str]) -> StoragePath | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


def _load_model(file: StoragePath, loader: Loader) -> Any:
    def load_shard(shard: StoragePath) -> dict[str, Any]:
        if not isinstance(saved := loader.load(shard), dict):
            raise DamagedError.of(shard, "it is not a state dict")
        return saved

    return follow_index(file, load_shard) if file.name.endswith(".json") else loader.load(file)


def _is_branch(value: object) -> bool:
    return isinstance(value, dict) and (not value or any(discovery.tensors(value)))


def _is_optimizer(value: object, loader: Loader) -> bool:
    """Its tensors are under their own internal names, which extend their parameters'."""
    if not isinstance(value, dict):
        return False
    named = [(k, loader.names.get(t)) for k, t in value.items() if isinstance(t, LazyTensor)]
    if not named:
        return SCHEDULER in value or _MASTERS in value
    return all(key == name and re.search(r"_\d+_\w+_\d+$", key) for key, name in named)


def _all_of(models: list[dict[str, Any]]) -> dict[str, Any]:
    """Nothing, if two have a name in common: their optimizers then keep the internal names."""
    merged = {name: tensor for model in models for name, tensor in model.items()}
    return merged if len(merged) == sum(map(len, models)) else {}


def _take_apart(saved: object, file: StoragePath, training: Training) -> None:
    if not isinstance(saved, dict) or not isinstance(masters := saved.get(_MASTERS, {}), dict):
        raise DamagedError.of(file, "it is not an optimizer's state dict")
    owners = {name: key for key, name in reversed(training.names.items())}
    strangers = []

    def parameter_of(owner: str) -> str:
        if owner not in owners:
            strangers.append(owner)
            owners[owner] = training.names[owner] = owner
        return owners[owner]

    training.accumulators = {}
    training.masters = {}
    for owner, master in masters.items():
        if not isinstance(owner, str) or not isinstance(master, LazyTensor):
            raise DamagedError.of(file, f"its master weight {owner!r} is not a named tensor")
        training.masters[parameter_of(owner)] = master
    for key, value in saved.items():
        if key == _MASTERS:
            continue
        if values.is_plain(value):
            training.settings[key] = value
            continue
        found = _parse(key, owners) if isinstance(value, LazyTensor) else None
        if found is None or found[1] in training.accumulators.get(owners.get(found[0], ""), ()):
            raise CheckpointError(
                f"{file} has {key!r}, which is not one accumulator of one parameter. Move the file "
                "away to convert the model alone."
            )
        name = parameter_of(found[0])
        kind = found[1]
        training.accumulators.setdefault(name, {})[kind] = value
        if key != _usual_key(found[0], kind, name in training.masters):
            training.odd_keys[f"{name}/{kind}"] = key
    if strangers:
        log.warning(
            "%s has state for %s, which no .pdparams beside it names, so they keep those names.",
            *(file, listed(strangers)),
        )


def _parse(key: object, owners: dict[str, str]) -> tuple[str, str] | None:
    """The internal name of the parameter, and the accumulator."""
    if not isinstance(key, str) or len(key) > 1000:
        return None
    prefixes = [key[: cut.start()] for cut in re.finditer("_", key)]
    candidates = [prefix for prefix in reversed(prefixes) if prefix in owners]
    if usual := _USUAL_OWNER.match(key):
        candidates.append(usual[0])
    candidates += [key.rpartition(f"_{kind[:-2]}_")[0].split(_OF_MASTER)[0] for kind in OUR_KEYS]
    for owner in filter(None, candidates):
        if found := _ACCUMULATOR.fullmatch(key, len(owner)):
            return owner, f"{found[1] or found[2]}_0"
    return None


def _usual_key(owner: str, kind: str, has_master: bool) -> str:
    return f"{owner}{_OF_MASTER}_0_{kind}" if has_master else f"{owner}_{kind}"


def partner_of(params: StoragePath) -> StoragePath:
    """Where its optimizer goes."""
    stem = params.name.removesuffix(".pdparams")
    return params.parent / (_OPTIMIZER if params.name == _MODEL else f"{stem}.pdopt")


def write(state: Any, destination: StoragePath, progress: Callable[[int], object]) -> list[Key]:
    training, taken = paddle_state.training_of(state)
    is_paddlenlps = destination.name == _MODEL
    optimizer = partner_of(destination)
    with explain_os_errors("write", optimizer):
        # An old one would pass for this model's.
        if optimizer.exists():
            raise CheckpointError(f"{optimizer} exists. Remove it, or choose another destination.")
    names = training.names | internal_names(training.model, training.names)
    model = {key: Named(names[key], tensor) for key, tensor in training.model.items()}
    serialization.save(model, destination, progress)
    if training.accumulators is not None:
        serialization.save(dict(_put_together(training, names)), optimizer, progress)
        if is_paddlenlps and isinstance(scheduler := training.settings.get(SCHEDULER), dict):
            serialization.save(scheduler, destination.parent / SCHEDULER_FILE, progress)
        if training.accumulators.keys() - training.names.keys():
            log.warning(
                "the keys in %s are guesses at Paddle's internal names. To be sure of them, after "
                "`saved = paddle.load(%r)` and before making the optimizer, run "
                "`for key, tensor in model.state_dict().items(): tensor.name = saved[key].name`.",
                *(optimizer.name, destination.name),
            )
    return paddle_state.left_out(state, taken)


def _put_together(training: Training, names: dict[str, str]) -> Iterator[tuple[str, object]]:
    for name, accumulators in (training.accumulators or {}).items():
        for kind, tensor in accumulators.items():
            key = _usual_key(names[name], kind, name in training.masters)
            key = training.odd_keys.get(f"{name}/{kind}", key)
            yield key, Named(key, tensor)
    if masters := {names[name]: tensor for name, tensor in training.masters.items()}:
        yield _MASTERS, {name: Named(f"{name}{_OF_MASTER}_0", t) for name, t in masters.items()}
    yield from training.settings.items()
