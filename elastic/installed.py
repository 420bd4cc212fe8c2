"""Which releases are installed, found without importing them.

`--check` runs this file by its path with the workers' Python, which may be an older one that lacks
us. So it imports nothing of ours.
"""

from __future__ import annotations

import os
import re
import sys

# Patterns for the names of distributions, in lower case and with hyphens.
FRAMEWORKS = "torch|paddlepaddle.*|transformers"
# Those that `--check` compares between nodes.
COMPARED = (
    f"{FRAMEWORKS}|paddlenlp|nvidia-nccl.*|oneccl|triton|accelerate|peft|datasets"
    "|numpy|grpcio|protobuf"
)


def find_versions(pattern: str) -> dict[str, str]:
    """Returns the version of each distribution whose name matches: of the first on the path.

    Every command asks at its start, and importing `importlib.metadata` would take far longer.
    """
    found: dict[str, str] = {}
    for folder in sys.path:
        for name, record in _records_in(folder or ".", re.compile(pattern)):
            if name in found:
                continue
            version = _read_version(record)
            if version:
                found[name] = version
    return found


def describe_stack(pattern: str) -> dict[str, str]:
    """Returns Python's version, and then those of `find_versions`."""
    return {"Python": sys.version.split()[0], **dict(sorted(find_versions(pattern).items()))}


def _records_in(folder: str, wanted: re.Pattern[str]) -> list[tuple[str, str]]:
    """Returns the name and the metadata's path of each wanted distribution, the newest first."""
    records = []
    try:
        for entry in os.listdir(folder):
            stem, _, kind = entry.rpartition(".")
            if kind in ("dist-info", "egg-info"):
                name = stem.partition("-")[0].lower().replace("_", "-")
                if wanted.fullmatch(name):
                    records.append((name, os.path.join(folder, entry)))
        # Installing with pip over conda may leave an earlier record behind.
        return sorted(records, key=lambda record: os.lstat(record[1]).st_mtime, reverse=True)
    except OSError:
        # Python passes over such an entry of its path too.
        return []


def _read_version(record: str) -> str | None:
    # An `.egg-info` may be a folder or the file itself.
    for path in (os.path.join(record, "METADATA"), os.path.join(record, "PKG-INFO"), record):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, encoding="utf-8", errors="replace") as lines:
                headers = (line for line in lines if line.startswith("Version:"))
                return next(headers, "").partition(":")[2].strip()
    return None


if __name__ == "__main__":
    import json

    print(json.dumps(describe_stack(COMPARED)))
