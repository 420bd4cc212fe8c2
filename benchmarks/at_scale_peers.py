"""What the other ranks and the agents of a large job would say to the one rank that runs here."""

import json
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from at_scale_model import WORKERS, Setting, Trainee, as_dtensor, stream_of
from at_scale_network import Round, count
from xxhash import xxh3_128_hexdigest

from elastic.checkpoint.load_plan import LoadPlan
from elastic.checkpoint.save_plan import Sections
from elastic.checkpoint.state import entries
from elastic.checkpoint.state.entries import Entries, TensorEntry, Value
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.tensors import Frameworks
from elastic.net.rpc import AgentAddress
from elastic.runtime.data.streams.positions import KEY as STREAM
from elastic.snapshot.client.placement import PlacementPlan
from elastic.snapshot.metadata import Inventory, PartMetadata, SnapshotId, TrainingProgress
from elastic.snapshot.protocol import codec, messages

SNAPSHOT = SnapshotId(1, 2)
_ORDER = {"shards": 1024, "global_batch": 4096, "micro_batch": 1, "seed": 0, "shuffle": True}
PROGRESS = TrainingProgress("5f3a9c015f3a9c01", 1, 1, 0, 1000, _ORDER, 123.456789, exempt=[])
# A part is taken to have this much room for tensors, then for values, and then for generators.
_TENSORS = 10**11
_VALUES = 16 << 10
_GENERATORS = 10 << 10


def contact_of(node: int) -> AgentAddress:
    return AgentAddress(f"{node:032}", "127.0.0.1", 40_000)


class Ranks:
    """One rank of each pipeline stage is worked out in full, and the others from it."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._size = setting.mesh.world_size
        self._stages = [Trainee(setting, rank) for rank in setting.mesh.group("pp", 0)]

    def describing(self) -> list[Round]:
        """The rounds of `SnapshotWriter.make_plan`."""
        pieces: dict[str, Any] = {}

        def names_in(table: Entries) -> list[list[str]]:
            pieces.update((sections := Sections(table)).pieces)
            return sections.names

        @cache
        def of_stage(stage: int) -> tuple[list[list[str]], list[Any]]:
            state = self._stages[stage].state()
            spreads = self._stages[stage].spreads.values()
            del state[STREAM]
            cut = {it.sharded_axes: it for it in spreads if it.sharded_axes}
            return names_in(FlatState(state).describe().shared), list(cut.values())

        @cache
        def of_stream(first_rank: int) -> list[list[str]]:
            table = FlatState({STREAM: stream_of(self._setting, first_rank)}).describe().shared
            return names_in({key: entry for key, entry in table.items() if key})

        @cache
        def of_grid(grid: Any) -> str:
            pieces[name := _digest(grid.ranks)] = grid.ranks
            return name

        def names_of(rank: int) -> list[list[str]]:
            (root, model, *optimizer), spreads = of_stage(self._setting.stage_of(rank))
            grids = [
                of_grid(it.grid) for it in filter(None, (as_dtensor(s, rank) for s in spreads))
            ]
            return [root, [model[0], *grids], *optimizer, *of_stream(rank - rank % WORKERS)]

        names = list(map(names_of, range(self._size)))
        rounds, firsts = _distinct(names)
        holders: dict[str, list[int]] = {}
        for rank in firsts:
            for name in {name for section in names[rank] for name in section}:
                holders.setdefault(name, []).append(rank)
        owed: dict[int, dict[str, Any]] = {}
        for name, ranks in holders.items():
            if len(ranks) < len(firsts):
                owed.setdefault(ranks[0], {})[name] = pieces[name]
        # Under other names than ours, so that they are compared only with each other.
        hashes = [{f"9/{rank % WORKERS}": "0" * 16} for rank in range(self._size)]
        return [*rounds, lambda rank: owed.get(rank, {}), None, hashes.__getitem__]

    def loading(self, table: Entries, saved_at: float | None) -> list[Round]:
        """The rounds of `load_state`."""

        def hollow(_: object, record: TensorEntry) -> LazyTensor:
            return LazyTensor(record.dtype, record.shape, lambda *_: None)

        saved = entries.nest(table, hollow, {})
        found: list[dict[str, Any]] = []
        for it in self._stages:
            matching = LoadPlan(it.blank_state(), saved, Frameworks(), it.rank, self._size, False)
            lists = ("missing", "misshapen", "skipped", "adoptable")
            own = {name: getattr(matching, name) for name in lists}
            found.append(own | {"saved": saved_at, "numbered": {}})
        rounds, _ = _distinct([found[self._setting.stage_of(rank)] for rank in range(self._size)])
        return [*rounds, None]


class Agents:
    """Each has its ranks' parts of two snapshots, and copies of those of the node before it."""

    def __init__(self, plan: PlacementPlan, setting: Setting) -> None:
        self.plan = plan
        self._setting = setting
        self.inventories = list(map(self._inventory_of, range(setting.nodes)))
        self.listed = [codec.encode(it) for it in self.inventories]
        self.last_share: messages.WriteShare | None = None

    def values_of(self, rank: int) -> list[tuple[int, Any]]:
        own = STREAM, "positions", self._setting.data_rank(rank)
        return [*self._common_values, self._positions[own]]

    def sharing(self, size: int) -> list[Round]:
        """The rounds of `Snapshot.share`."""
        first, *others = (team[0] for team in self.plan.value_groups)
        read: dict[int, list[object]] = {}
        for team, speaker in enumerate(others):
            read.setdefault(speaker % size, []).append((team, self.values_of(speaker)[-1:]))
        values = self.values_of(first), None
        return [lambda rank: values if rank == 0 else None, lambda rank: read.get(rank, [])]

    def dialler(self, own: int, lost: int | None) -> Callable[..., "_Channel"]:
        def dial(contact: AgentAddress | str, *_: object) -> _Channel:
            node = own if isinstance(contact, str) else int(contact.id)
            if node == lost:
                raise ConnectionRefusedError
            count("connections", node != own)
            return _Channel(self, node, node == own)

        return dial

    @cached_property
    def _common_values(self) -> list[tuple[int, Any]]:
        return [pair for key, pair in self._values.items() if key not in self._positions]

    @cached_property
    def _positions(self) -> dict[Any, tuple[int, Any]]:
        return {k: pair for k, pair in self._values.items() if k[:2] == (STREAM, "positions")}

    @cached_property
    def _values(self) -> dict[Any, tuple[int, Any]]:
        return {
            key: (number, it.encoded)
            for number, (key, it) in enumerate(self.plan.entries.items())
            if isinstance(it, Value) and key[-1] != "params"
        }

    def _inventory_of(self, node: int) -> Inventory:
        head = len(self.plan.text)
        labels = []
        places = head, head, _TENSORS, _TENSORS + _VALUES, _TENSORS + _VALUES + _GENERATORS
        for name in (SnapshotId(1, 1), SNAPSHOT):
            for owner in (node, (node - 1) % self._setting.nodes):
                for rank in range(owner * WORKERS, (owner + 1) * WORKERS):
                    labels.append(PartMetadata(name, rank, PROGRESS, *places, False, owner != node))
        return Inventory(contact_of(node), labels, SnapshotId(1, 1), 999)


class _Channel:
    """To an agent. It gives plans and values, and leaves a tensor's buffer as it is."""

    is_local = False

    def __init__(self, agents: Agents, node: int, is_own: bool) -> None:
        self._agents = agents
        self._node = node
        self._is_own = is_own
        self._read = messages.ReadPart(SNAPSHOT, rank=0, start=0, size=0)
        self.connection = self

    def call(self, request: messages.Message, *_: object, **__: object) -> messages.Message:
        if isinstance(request, messages.GetInventory):
            count("agreed bytes", len(self._agents.listed[self._node]))
            return codec.decode(self._agents.listed[self._node])
        if isinstance(request, messages.WriteShare):
            count("agreed bytes", len(codec.encode(request)))
            if self._node == 1:
                self._agents.last_share = request
            files = [messages.RankFile(rank, _TENSORS, "0" * 16) for rank in request.ranks]
            return messages.WriterResult(files=files)
        if isinstance(request, messages.ReadPart):
            count("remote reads", not self._is_own)
            self._read = request
            return messages.Done()
        return messages.PartOpened(is_here=True)

    def read_into(self, out: memoryview) -> None:
        count("own bytes" if self._is_own else "remote bytes", len(out))
        rank = self._read.rank
        start = self._read.start
        text = self._agents.plan.text
        if rank // WORKERS != self._node:
            start += len(text)
        if start == 0:
            out[: len(text)] = text[: len(out)]
        elif start == _TENSORS:
            out[:_VALUES] = json.dumps(self._agents.values_of(rank)).encode().ljust(_VALUES)
        if start >= _TENSORS and len(out) >= _GENERATORS:
            out[-_GENERATORS:] = b"none %d " % _GENERATORS + bytes(_GENERATORS - 11)

    def close(self) -> None:
        pass


def _digest(result: object) -> str:
    return xxh3_128_hexdigest(json.dumps(result, separators=(",", ":")).encode())


def _distinct(results: list[Any]) -> tuple[list[Round], list[int]]:
    """The rounds of `gather_distinct`, and the first rank that has each result."""
    once = {key: _digest(result) for key, result in {id(it): it for it in results}.items()}
    digests = [once[id(result)] for result in results]
    firsts = dict[str, int]()
    for rank, digest in enumerate(digests):
        firsts.setdefault(digest, rank)

    def text_of(rank: int) -> str:
        is_first = firsts[digests[rank]] == rank
        return json.dumps(results[rank], separators=(",", ":")) if is_first else ""

    return [digests.__getitem__, text_of] if len(firsts) > 1 else [None], list(firsts.values())
