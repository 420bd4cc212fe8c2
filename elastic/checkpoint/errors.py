"""What can go wrong with a checkpoint. Messages are written for the user."""


class CheckpointError(Exception):
    """A checkpoint cannot be saved or loaded."""


class DamagedError(CheckpointError):
    """A file is missing, cut short or altered."""

    @classmethod
    def of(cls, file: object, why: object) -> "DamagedError":
        """Builds the usual message for a damaged file."""
        return cls(f"{file} is damaged: {why}. Restore it, or use an earlier checkpoint.")
