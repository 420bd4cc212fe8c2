"""When an agent's buffers are used again."""

from elastic.snapshot.metadata import PartMetadata, SnapshotId, TrainingProgress
from elastic.snapshot.server.buffer_pool import BufferPool


def test_a_buffer_is_used_again_only_after_a_newer_commit_and_its_last_reader():
    pool = BufferPool()

    def take(*name):
        part = PartMetadata(
            SnapshotId(*name), 0, TrainingProgress("", 1, 1, 0, 0, None), 0, 0, 0, 0, 8, False
        )
        pool.abandon(name[0], 0)
        buffer = pool.acquire(8)
        pool.put(part, buffer)
        return buffer

    first = take(1, 1)
    pool.commit(SnapshotId(1, 1), 1)
    unfinished = take(1, 2)
    assert take(1, 3) is unfinished is not first
    pool.drop_unrestored(2, restored=SnapshotId(1, 3))
    assert take(2, 1) not in (first, unfinished)

    pool.open(SnapshotId(1, 3), 0)
    pool.commit(SnapshotId(2, 1), 4)
    assert take(2, 2) is first
    pool.commit(SnapshotId(2, 2), 5)
    assert unfinished not in (pool.acquire(8), pool.acquire(8))
    pool.close()
