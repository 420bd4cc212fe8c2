"""On a torch that only the launcher supports, every other feature is refused in one line."""

from importlib import metadata

import pytest

from elastic import versions

INSTALLED = metadata.version("torch")
pytestmark = [
    pytest.mark.torch_stack,
    pytest.mark.skipif(
        versions.is_at_least(INSTALLED, versions.TORCH.oldest),
        reason="needs a stack with torch < 2.7",
    ),
]


@pytest.mark.parametrize(
    "feature, call",
    [
        ("elastic.init()", "elastic.init()"),
        ("elastic.init()", "elastic.ShardedOptimizer(model, torch.optim.SGD(model.parameters()))"),
        ("the grpc back end", "torch.distributed.init_process_group('grpc')"),
        ("a checkpoint of torch's objects", "elastic.checkpoint.save({'model': model}, 'saved')"),
    ],
)
def test_it_says_what_is_installed_and_what_is_needed(cluster, feature, call):
    script = f"""
        import elastic, torch
        model = torch.nn.Linear(2, 2)
        {call}
        print("trained")
    """

    node = cluster.run(cluster.write("train.py", script), code=1)

    assert f"{feature} needs torch 2.7 or later, and {INSTALLED[:3]}" in node.stderr
    assert "ImportError" not in node.stderr
    assert node.stdout == ""
    assert not (cluster.folder / "saved").exists()
