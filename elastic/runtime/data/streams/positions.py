"""How far a stream has been read, and how that joins the script's state."""

from collections import ChainMap
from typing import Any

from elastic.errors import TrainingError
from elastic.formatting import count

KEY = "elastic.stream"


class Positions:
    """Where the shards stand after the steps that are done, however far the loaders have read."""

    def __init__(self) -> None:
        # The number of the next global batch.
        self.batch = 0
        # For every shard, how many samples it has given.
        self.given: list[int] = []
        # A rank holds those of its own shards, and the saved state has the union.
        self.of_shard: dict[int, str | None] = {}

    def state_dict(self) -> dict[str, Any] | None:
        # A plain value is replaced by whatever was saved, however the shards were assigned then.
        if not self.given:
            return None
        return {"batch": self.batch, "given": list(self.given), "positions": dict(self.of_shard)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state:
            self.batch = state["batch"]
            self.given = state["given"]
            self.of_shard = state["positions"]

    def keep_only(self, own: range, shards: int) -> None:
        """Drops the positions of the shards that this rank does not read."""
        saved = len(self.given)
        if not saved:
            self.given = [0] * shards
        elif saved != shards:
            raise TrainingError(
                f"the state has the positions of {count(saved, 'shard')}, which mean nothing "
                f"with shards={shards}. Go on with shards={saved}, which suits any number of "
                "ranks, or start a job with another --checkpoint-dir."
            )
        self.of_shard = {shard: self.of_shard.get(shard) for shard in own}


class WithPositions(ChainMap[Any, Any], dict[Any, Any]):  # type: ignore[misc]
    """The script's dict and one more key. No copy, since the script reads and writes its own."""

    def __init__(self, state: dict[Any, Any], positions: Positions) -> None:
        if KEY in state:
            raise TrainingError(f"a stream's positions are kept as {KEY!r}. Rename that key.")
        super().__init__(state, {KEY: positions})

    def __setitem__(self, key: Any, value: Any) -> None:
        scripts, ours = self.maps
        target = ours if key == KEY else scripts
        target[key] = value
