"""`--rescue-dir`: where a job's rescue checkpoint may go."""

from collections.abc import Mapping

from elastic.launcher.errors import UsageError
from elastic.runtime.errors import TrainingError
from elastic.runtime.recovery import policy


def read_rescue_roots(flag: str | None, environ: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the folders in which a run may get one of its own, the best first."""
    try:
        return policy.read_rescue_roots(flag, environ)
    except TrainingError as error:
        raise UsageError(str(error)) from None
