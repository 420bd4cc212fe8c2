"""What is known of a snapshot without opening it. All of it travels as JSON."""

from typing import Any, NamedTuple


class Name(NamedTuple):
    """A later snapshot has a greater one."""

    generation: int
    number: int


NONE = Name(0, 0)


class Progress(NamedTuple):
    """How far a state has been trained, and by whom."""

    run: str
    generation: int
    # The generation, counted on from earlier runs in the same checkpoint folder.
    era: int
    # Which of the script's loops, from 0.
    loop: int
    # How many steps are done.
    step: int
    # The fields of its `Order`, if it has data.
    order: dict[str, Any] | None
    # Seconds of training since the last checkpoint, so that restarts do not put the next off.
    unsaved: float = 0.0

    @property
    def place(self) -> tuple[int, int]:
        return self.loop, self.step


class Label(NamedTuple):
    """One rank's part of a snapshot: the plan, tensors, values and generators, end to end."""

    name: Name
    rank: int
    progress: Progress
    plan_size: int
    # From here on is what too few nodes hold, which is all that a peer's copy has.
    scarce_at: int
    values_at: int
    generators_at: int
    size: int
    # A checkpoint is to be written from it.
    to_save: bool
    is_copy: bool = False

    @classmethod
    def read(cls, fields: list[Any]) -> "Label":
        return cls(Name(*fields[0]), fields[1], Progress(*fields[2]), *fields[3:])

    @property
    def origin(self) -> int:
        """The offset of its first byte."""
        return self.scarce_at if self.is_copy else 0


class Contact(NamedTuple):
    """Where an agent keeps snapshots. Only who knows the id is let in."""

    id: str
    address: str
    port: int


class Inventory(NamedTuple):
    contact: Contact
    labels: list[Label]
    # The newest snapshot that it knows to have been whole, and how many steps that had done.
    committed: Name
    committed_step: int

    @classmethod
    def read(cls, fields: list[Any]) -> "Inventory":
        labels = [Label.read(label) for label in fields[1]]
        return cls(Contact(*fields[0]), labels, Name(*fields[2]), fields[3])
