"""Finding a source's PEFT adapters, and their configs."""

from typing import Any

from elastic.checkpoint import index, parts, values
from elastic.checkpoint.entries import Record
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats import indexed, peft
from elastic.checkpoint.formats.peft import Adapted, Adapter
from elastic.checkpoint.storage import place
from elastic.checkpoint.tool.sources import Source
from elastic.checkpoint.values import Key
from elastic.phrases import listed


def find(
    source: Source, state: Any, selected: str | None, config_file: str | None
) -> tuple[list[Adapter], list[Key]]:
    """And what is left out. `state` is the selected part of the source."""
    models = {_name(selected, key): (key, model) for key, model in parts.models(state)}
    noted = [it for it in _noted(source) if it.key in models]
    if len(noted) > 1:
        names = listed([f"{it.key or 'the state'} at {it.prefix!r}" for it in noted])
        raise CheckpointError(f"the source has PEFT models in {names}. Choose one with --select.")
    key, model = models[noted[0].key] if noted else parts.the_model(state)
    if config_file is not None:
        adapted = _given(config_file, model, noted)
    elif noted:
        adapted = noted[0]
    else:
        raise CheckpointError(
            f"{source.place} has no PEFT config, which only job.steps and elastic.attach store. "
            f"If it is of a PEFT model, give --adapter-config with an {peft.CONFIG}, as "
            'model.peft_config["default"].save_pretrained writes.'
        )
    adapters = peft.adapters_of(model, adapted)
    taken = {name for adapter in adapters for name in adapter.names}
    lost = [(*key, name) for name in _trained(source, _name(selected, key)) if name not in taken]
    return adapters, lost + parts.beside(state, key)


def _name(selected: str | None, key: Key) -> str:
    return "/".join(filter(None, [selected, values.name_of(key)]))


def _noted(source: Source) -> list[Adapted]:
    job = (source.reader.index.job if source.reader else None) or {}
    try:
        return [
            Adapted(
                str(it["key"]),
                str(it["prefix"]),
                {name: dict(config) for name, config in it["configs"].items()},
                tuple(map(str, it["embeddings"])),
            )
            for it in job.get("peft") or ()
        ]
    except index.MALFORMED as error:
        raise index.invalid(source.place, error) from None


def _given(file: str, model: dict[Any, Any], noted: list[Adapted]) -> Adapted:
    if not (found := place(file)).exists():
        raise CheckpointError(f"--adapter-config {file} does not exist.")
    config = indexed.read_json(indexed.first_in(found, (), peft.CONFIG))
    if "peft_type" not in config:
        raise CheckpointError(f"{file} has no peft_type, so it is no {peft.CONFIG}.")
    configs = {"default": config | {"inference_mode": True}}
    if noted:
        return Adapted(noted[0].key, noted[0].prefix, configs, noted[0].embeddings)
    keys = (key for key in model if isinstance(key, str) and peft.BASE in key)
    return Adapted("", "".join(next(keys, "").partition(peft.BASE)[:2]), configs)


def _trained(source: Source, model: str) -> list[Any]:
    """The model's parameters that were not frozen, if the checkpoint tells."""
    if not (source.reader and source.reader.index.frozen):
        return []
    return [
        key[-1]
        for key, entry in source.reader.index.entries.items()
        if isinstance(entry, Record) and not entry.is_buffer and values.name_of(key[:-1]) == model
    ]
