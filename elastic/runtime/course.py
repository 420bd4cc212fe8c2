"""What one loop of `job.steps` has yet to do, and how its steps reach those who keep the state."""

from dataclasses import dataclass


@dataclass
class Course:
    indices: range

    def batch_of(self, index: int) -> int:
        """The number of the global batch that a step trains on. It is greater after a skip."""
        return index

    def is_replay(self, index: int) -> bool:
        return False

    def save(self, keep: bool) -> None:
        pass
