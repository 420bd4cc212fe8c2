"""What is wrong with a script or its settings, and would be wrong again after a restart."""


class TrainingError(RuntimeError):
    """A mistake in the script or its settings. The message is written for the user."""

    # By this name the launcher knows it, and spends no restart on it.
    __module__ = "elastic"


class StateLostError(TrainingError):
    """No state can be restored or stored. By this name the launcher tries no smaller size."""


class DeviceError(TrainingError):
    """This node lacks a device that works. By this name the launcher sets the node aside."""


class MismatchError(TrainingError):
    """This rank differs from the job's others. By this name the launcher sets its node aside."""


def check_count(name: str, value: object, least: int = 1) -> None:
    """Raises `TrainingError` unless an argument is a whole number of at least `least`."""
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise TrainingError(f"{name} cannot be {value!r}. Use a whole number of {least} or more.")
