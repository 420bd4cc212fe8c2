"""What is wrong with a script or its settings, and would be wrong again after a restart."""


class TrainingError(RuntimeError):
    """The message is written for the user."""


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise TrainingError(f"{name} cannot be {value!r}. Use a whole number of {least} or more.")
