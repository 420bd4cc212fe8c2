"""Prints the kind and number of a plug-in's devices, for the launcher, which cannot load it."""

if __name__ == "__main__":
    import paddle

    kinds = paddle.device.get_all_custom_device_type()
    if kinds:
        kind = kinds[0]
        names = paddle.device.get_available_custom_device() or []
        count = sum(name.partition(":")[0] == kind for name in names)
        print(f"\ncustom device: {kind} {count}")
