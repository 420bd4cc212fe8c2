"""A group over a library whose calls all stand in one line, as BKCL's do.

Two ranks that sent to each other would each wait in their send. So messages go by way of the host.
"""

from collections.abc import Sequence
from typing import Any

from elastic.collectives.group import Message, Work
from elastic.collectives.library.group import LibraryGroup
from elastic.collectives.library.kit import Kit
from elastic.collectives.native.group import GrpcGroup
from elastic.frameworks.paddle.host import PaddleHost


class OneStreamGroup(LibraryGroup):
    def __init__(
        self, kit: Kit, name: str, ranks: Sequence[int], rank: int, store: Any, timeout: float
    ) -> None:
        super().__init__(kit, name, ranks, rank, store, timeout)
        self._messages = GrpcGroup(name, ranks, rank, store, timeout, PaddleHost())
        self._messages._recent = self._recent

    def abort(self, reason: str = "") -> None:
        super().abort(reason)
        self._messages.abort(reason)

    def close(self) -> None:
        super().close()
        self._messages.close()

    def _exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Work]:
        self._check_open()
        return self._messages._exchange(sends, receives)
