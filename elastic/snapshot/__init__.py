"""Copies of the training state in the agents' memory, and the checkpoints written from them.

A *snapshot* has one *part* for each rank: a buffer that the rank's agent owns, so that it outlives
the worker. It comes about in four steps:

1. Each worker acquires a buffer, copies its shards into it, and *seals* it (`client/writer.py`).
2. Its agent sends what too few nodes hold to other agents (`server/replicator.py`).
3. Once all ranks have seen that succeed, they *commit*, and the agents reuse the older buffers.
4. If a checkpoint is due, the agents write one from the parts (`persist/writer.py`).

After a restart, the workers find the newest whole snapshot (`client/catalog.py`), and read their
shards from wherever they are (`client/reader.py`). All of them speak `protocol/`. When to do any of
this is decided in `elastic.runtime.recovery`.
"""
