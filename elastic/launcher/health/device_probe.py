"""The process that `DeviceCheck` runs. It raises `DeviceError` unless a framework is content."""

import argparse
import importlib.util

from elastic.errors import DeviceError
from elastic.framework import FRAMEWORKS, plugin_of


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("frameworks", nargs="*", help="by default, those that are installed")
    parser.add_argument("--device", type=int, action="append", default=[], help="one to try")
    parser.add_argument("--required", action="store_true", help="even if nothing suggests one")
    arguments = parser.parse_args()

    errors = []
    for name in filter(importlib.util.find_spec, arguments.frameworks or FRAMEWORKS):
        try:
            plugin_of(name).check_devices(arguments.device, arguments.required)
        except DeviceError as error:
            errors.append(error)
        else:
            return
    raise errors[0] if errors else SystemExit("no framework is installed")


if __name__ == "__main__":
    main()
