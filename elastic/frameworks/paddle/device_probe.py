"""A script for the launcher, which cannot load a plug-in: its kind of device, and how many."""

if __name__ == "__main__":
    import paddle

    for kind in (paddle.device.get_all_custom_device_type() or [])[:1]:
        names = paddle.device.get_available_custom_device() or []
        count = sum(name.partition(":")[0] == kind for name in names)
        print(f"\ncustom device: {kind} {count}")
