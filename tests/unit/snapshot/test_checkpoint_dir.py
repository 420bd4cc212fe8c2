"""Which checkpoints of a folder count, and which are pruned."""

from elastic.checkpoint.saving import Extras, SaveOperation
from elastic.checkpoint.state.tensors import ranks_of_call
from elastic.snapshot.checkpoint_id import CheckpointId
from elastic.snapshot.metadata import TrainingProgress
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir, job_field


def test_a_generation_that_was_cut_off_neither_outranks_nor_prunes_a_later_one(tmp_path):
    folder = CheckpointDir(str(tmp_path))

    def save(era, step):
        progress = TrainingProgress("run", era, era, 0, step, None)
        checkpoint = CheckpointId.of(progress)
        extras = Extras(job_field(progress))
        is_lacking = folder.lacks(progress)
        SaveOperation(
            {"step": step}, folder.path_of(checkpoint), ranks_of_call(True), extras=extras
        ).finish()
        folder.prune(checkpoint, keep=1)
        return is_lacking

    assert save(era=1, step=10) and save(era=2, step=20)
    # As if it had looked a moment before the later one wrote.
    assert not save(era=1, step=20) and not save(era=1, step=30)

    assert folder.checkpoints() == [CheckpointId(2, 0, 20), CheckpointId(1, 0, 30)]
    assert save(era=2, step=25)
    assert [path.name for path in tmp_path.iterdir()] == ["step-000025-gen-2"]
