"""Reports a change to FSDP2's gathered parameters, which are copies that it then throws away."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from elastic.frameworks.torch import _compat, data_attribute
from elastic.frameworks.torch.review import operations
from elastic.frameworks.torch.state.tensors import local_of


class GatheredParameterCheck:
    """Compares the parameters of one `fully_shard` module before and after its forward pass."""

    def __init__(
        self,
        unit: nn.Module,
        names: Mapping[Tensor, str],
        *,
        is_thorough: Callable[[], bool],
        report: Callable[[str], None],
    ) -> None:
        """`names` are those of the sharded parameters, and `report` gets a changed one's."""
        self._is_thorough = is_thorough
        self._report = report
        # FSDP2 puts the gathered parameters under the same keys of these tables.
        self._slots = [
            (table, key, names[parameter])
            for table in _parameter_tables(unit)
            for key, parameter in table.items()
            if parameter in names
        ]
        self._before: list[tuple[Tensor | None, tuple[int, int, int]]] = []
        self._uses_checksums = False
        # Both just inside FSDP2's own hooks, so that they enclose the script's.
        _compat.insert_second_pre_hook(unit, self._before_forward)
        unit.register_forward_hook(self._after_forward, prepend=True)

    @_compat.never_compiled
    def _before_forward(self, *_: object) -> None:
        self._uses_checksums = self._is_thorough()
        gathered: list[Any] = [table.get(key) for table, key, _ in self._slots]
        self._before = [(tensor, self._state(tensor)) for tensor in gathered]
        for tensor in gathered:
            if tensor is not None:
                data_attribute.count_changes(tensor)

    @_compat.never_compiled
    def _after_forward(self, *_: object) -> None:
        for (table, key, name), (tensor, state) in zip(self._slots, self._before, strict=False):
            if tensor is not None:
                data_attribute.stop_counting(tensor)
            if table.get(key) is tensor and self._state(tensor) != state:
                self._report(name)
        self._before = []

    def _state(self, tensor: Tensor | None) -> tuple[int, int, int]:
        """Returns the tensor's version, address and checksum, one of which shows any change."""
        # A parametrization that was added later has moved it to another module.
        if tensor is None:
            return 0, 0, 0
        checksum = operations.checksums([tensor])[0] if self._uses_checksums else 0
        version = 0 if tensor.is_inference() else _compat.version_of(tensor)
        return version, local_of(tensor).data_ptr(), checksum


def _parameter_tables(module: nn.Module) -> Iterator[dict[str, Any]]:
    """Yields those of the module and its descendants, down to other `fully_shard` modules."""
    yield _compat.own_parameters(module)
    for child in module.children():
        if not _compat.is_fully_sharded(child):
            yield from _parameter_tables(child)
