"""Checkpoints of tensors on the strict device."""

SAVE = """
import elastic
whole = torch.arange(9 << 20, dtype=torch.float32).reshape(9, -1)
state = {"w": whole.to("strict")}
with strict_device.recording() as record:
    elastic.checkpoint.save(state, "replicated")
"""


def test_a_replica_fetches_only_the_rows_that_it_writes(ranks_for):
    job = ranks_for("dp=2")

    job.run(SAVE)

    rows = job.ask("round(record.bytes('to_host') / whole[0].nbytes)")
    assert rows == [5, 4]
    assert job.ask("bool((elastic.checkpoint.load('replicated')['w'] == whole.numpy()).all())")[0]


def test_replicas_on_different_kinds_of_device_are_equal(ranks_for):
    job = ranks_for("dp=2")
    job.run("import elastic; w = torch.ones(5, device=['strict', 'cpu'][int(os.environ['RANK'])])")

    job.run("elastic.checkpoint.save({'w': w}, 'mixed')")

    assert job.ask("elastic.checkpoint.load('mixed')['w'].tolist()") == [[1] * 5] * 2
