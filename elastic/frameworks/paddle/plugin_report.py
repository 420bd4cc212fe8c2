"""A script for the launcher, which cannot load a plug-in: its kind of device, and how many."""

if __name__ == "__main__":
    from paddle.base import core

    for kind in core.get_all_custom_device_type()[:1]:
        print(f"\ncustom device: {kind} {core.get_custom_device_count(kind)}")
