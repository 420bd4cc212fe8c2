"""The agent's side of snapshots: holding, replicating and persisting them. It imports no NumPy.

Two kinds of thread run here:

- The agent's event loop calls `SnapshotServer`, which no other thread touches.
- Each connection has a thread that runs its `RequestHandler`, which no other thread touches
  either, but for `push`. Slow work, such as a checkpoint, gets a background thread.

All that they share is `NodeState` and the objects in it, each of which has its own lock.
Threads reach the loop only through `LoopBridge`.
"""
