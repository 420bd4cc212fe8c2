"""Room for the files and connections of a large job. Most systems allow only 1,024 by default."""

import contextlib
import resource


def make_room_for(count: int) -> None:
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > allowed // 2:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(allowed + count, most), most))
