"""Training on each axis, for any device: the strict one here, and a real one in `tests/gpu`."""

from tests.integration.torch_jobs.ranks import assert_agrees
from tests.integration.torch_jobs.training import Recipe

SHARDED = {"shard_parameters": True}
# The mesh, and the options of `on_mesh`.
CASES = {
    "dp=1": ("dp=1", {}),
    "dp=2": ("dp=2", {}),
    "sharding=2": ("sharding=2", {}),
    "fsdp=2": ("sharding=2", SHARDED),
    "tp=2": ("tp=2", {}),
    "sp=2": ("sp=2", {}),
    "pp=2": ("pp=2", {}),
    "ep=2": ("ep=2", {}),
    "pp=2,tp=2": ("pp=2,tp=2", {}),
    "pp=2,fsdp=2": ("pp=2,sharding=2", SHARDED),
}


def assert_trains_as_one_process(ranks, case, folder, *, oracle_device):
    mesh, options = CASES[case]
    recipe = Recipe("mixtral" if "ep" in mesh else "llama", steps=3, device=oracle_device)

    results = ranks.ask(f"on_mesh({mesh!r}, {recipe!r}, {str(folder / 'end')!r}, **{options})")

    assert_agrees(results, folder / "end", recipe)
