"""`convert --to peft`: finds a source's PEFT adapters, and their configs."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats import indexed, peft
from elastic.checkpoint.formats.peft import Adapted, Adapter
from elastic.checkpoint.formats.source import Source
from elastic.checkpoint.state import discovery, values
from elastic.checkpoint.state.entries import TensorEntry
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage import index
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.formatting import listed


def find_adapters(
    source: Source, state: object, *, selected: str | None, config_file: str | None
) -> tuple[list[Adapter], list[Key]]:
    """Returns the adapters in `state`, the `selected` part of the source, and what is left out."""
    models = {_full_name(selected, key): (key, model) for key, model in discovery.models(state)}
    recorded = [adapted for adapted in _recorded_models(source) if adapted.key in models]
    if len(recorded) > 1:
        names = listed([f"{each.key or 'the state'} at {each.prefix!r}" for each in recorded])
        raise CheckpointError(f"the source has PEFT models in {names}. Choose one with --select.")
    key, model = models[recorded[0].key] if recorded else discovery.find_model(state)
    if config_file is not None:
        adapted = _from_config_file(config_file, model, recorded)
    elif recorded:
        adapted = recorded[0]
    else:
        raise CheckpointError(
            f"{source.path} has no PEFT config, which only job.steps and elastic.attach store. "
            f"If it is of a PEFT model, give --adapter-config with an {peft.CONFIG}, as "
            'model.peft_config["default"].save_pretrained writes.'
        )
    adapters = peft.adapters_of(model, adapted)
    in_adapters = {name for adapter in adapters for name in adapter.names}
    trained = _trained_parameters(source, _full_name(selected, key))
    lost = [(*key, name) for name in trained if name not in in_adapters]
    return adapters, lost + discovery.keys_outside(state, key)


def _full_name(selected: str | None, key: Key) -> str:
    return "/".join(filter(None, [selected, values.name_of(key)]))


def _recorded_models(source: Source) -> list[Adapted]:
    """Returns the PEFT models that `job.steps` has recorded in the index."""
    job = source.reader.index.job if source.reader else None
    if not job:
        return []
    try:
        return [
            Adapted(
                key=str(model["key"]),
                prefix=str(model["prefix"]),
                configs={name: dict(config) for name, config in model["configs"].items()},
                embeddings=tuple(map(str, model["embeddings"])),
            )
            for model in job.get("peft") or ()
        ]
    except index.MALFORMED as error:
        raise index.invalid(source.path, error) from None


def _from_config_file(file: str, model: dict[Any, Any], recorded: list[Adapted]) -> Adapted:
    path = storage_path(file)
    if not path.exists():
        raise CheckpointError(f"--adapter-config {file} does not exist.")
    config = indexed.read_json(indexed.first_in(path, (), peft.CONFIG))
    if "peft_type" not in config:
        raise CheckpointError(f"{file} has no peft_type, so it is no {peft.CONFIG}.")
    configs = {"default": config | {"inference_mode": True}}
    if recorded:
        return replace(recorded[0], configs=configs)
    first_key = next((key for key in model if isinstance(key, str) and peft.BASE in key), "")
    wrappers, base, _ = first_key.partition(peft.BASE)
    return Adapted(key="", prefix=wrappers + base, configs=configs)


def _trained_parameters(source: Source, model_name: str) -> list[Hashable]:
    """Returns the model's parameters that were not frozen, if the checkpoint tells."""
    if not (source.reader and source.reader.index.frozen):
        return []
    return [
        key[-1]
        for key, entry in source.reader.index.entries.items()
        if isinstance(entry, TensorEntry)
        and not entry.is_buffer
        and values.name_of(key[:-1]) == model_name
    ]
