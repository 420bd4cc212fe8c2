"""Entry points that torch and Lightning call wherever we are installed, so they must be tiny."""

import os
import sys


def register() -> None:
    """Registers the `torch.distributed` back end `grpc`, and confines the store, in a worker."""
    if "ELASTIC_LAUNCHER" not in os.environ:
        return
    try:
        import elastic.frameworks.torch  # noqa: F401

        vars(sys.modules["torch.distributed.rendezvous"])["TCPStore"] = _open_store
    except Exception:
        # Whatever is wrong, a script that does not ask for that back end must still run.
        import logging

        logging.getLogger(__name__).debug("cannot prepare torch.distributed", exc_info=True)


def _open_store(*arguments: object, **options: object) -> object:
    # Late, to keep this module tiny.
    from elastic.frameworks.torch.distributed import store

    return store.open_store(*arguments, **options)  # type: ignore[arg-type]


def patch_lightning() -> list[object]:
    """Patches Lightning in a worker of our launcher. Each new `Trainer` calls it for callbacks."""
    if "ELASTIC_LAUNCHER" not in os.environ:
        return []
    for package in {"lightning.pytorch", "pytorch_lightning"} & sys.modules.keys():
        try:
            from elastic.frameworks.lightning import hooks

            hooks.install(package)
        except Exception:
            # A release that we do not know must still train.
            import logging

            logging.getLogger(__name__).debug("cannot patch %s", package, exc_info=True)
    return []
