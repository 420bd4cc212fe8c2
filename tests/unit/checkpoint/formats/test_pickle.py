"""The unpickler that runs no code."""

import io
import pickle
import struct
from collections import Counter, OrderedDict
from contextlib import ExitStack
from fractions import Fraction

import numpy as np
import pytest

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats.pickle import reader
from elastic.checkpoint.formats.pickle.file_range import FileRange
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.dtypes import BY_NAME
from elastic.sharding.box import Box
from tests.unit.checkpoint.formats.foreign import Trap, flips, truncations
from tests.unit.checkpoint.thread_ranks import fingerprint

PROTOCOLS = (2, 3, 4, 5)
GRID = np.arange(6000, dtype=np.float32).reshape(20, 300)
PLAIN = {
    "numbers": [0, -1, 255, 256, 2**16, -(2**31), 2**64, -(2**3000), 0.1, float("nan"), 1 - 2j],
    "text": ("", "é\udc80", "x" * 300, b"", b"\xff" * 300),
    (1, ("key",)): [None, True, False, (), (1,), (1, 2), (1, 2, 3), {3, "a"}, [], {}],
    7: OrderedDict(b=Counter("aab"), a=np.float32(0.1), c=np.bool_(True)),
    "arrays": [GRID[:2, :3].copy(), GRID[:2, :3].copy().T, np.array(3), np.zeros((0, 2), np.int8)],
}


def load(data, allowed=None, **options):
    return reader.load(io.BytesIO(data), "the.pkl", allowed or {}, **options)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_plain_values_and_every_dtype_come_back(protocol):
    arrays = {name: np.arange(1, 5).astype(dtype.numpy) for name, dtype in BY_NAME.items()}
    value = PLAIN | arrays | {"scalars": [array[0] for array in arrays.values()]}

    assert fingerprint(load(pickle.dumps(value, protocol))) == fingerprint(value)


def test_one_array_under_two_keys_stays_one():
    first, second = load(pickle.dumps([GRID, GRID]))

    assert first is second


@pytest.mark.parametrize("protocol", (3, 4, 5))
@pytest.mark.parametrize("array", [GRID, GRID.T, GRID.astype(">i4")], ids=["c", "fortran", "big"])
def test_a_large_array_stays_in_its_file(tmp_path, protocol, array):
    (file := tmp_path / "f").write_bytes(pickle.dumps([array, b"x" * 9000], protocol))
    with ExitStack() as opened:
        span = FileRange.open(storage_path(file), opened)
        tensor, other = reader.load(span.stream(), file, {}, span=span)

        assert (tensor.array(Box((3, 5), (9, 11))) == array[3:12, 5:16]).all()
        assert other == b"x" * 9000
        file.write_bytes(b"")
        with pytest.raises(DamagedError, match="ends early"):
            tensor.array()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_code_is_refused_and_not_run(tmp_path, protocol):
    data = pickle.dumps({"w": Trap(tmp_path / "made")}, protocol)

    with pytest.raises(CheckpointError, match=r"the.pkl asks for '_?io.open'"):
        load(data)

    assert not (tmp_path / "made").exists()
    pickle.loads(data)["w"].close()
    assert (tmp_path / "made").exists()


def test_stand_ins_take_the_place_of_what_is_named():
    allowed = {("fractions", "Fraction"): reader.Class("ratio")}

    found = load(pickle.dumps(Fraction(1, 3)), allowed)

    assert (found.kind, found.arguments) == ("ratio", (1, 3))
    assert load(b"\x80\x02K\x07Q.", persistent_load=lambda key: key + 1) == 8


def test_a_stand_in_cannot_be_altered():
    def stand_in():
        pass

    with pytest.raises(DamagedError, match="sets attributes"):
        load(b"\x80\x02ca\nb\n}X\x01\0\0\0xK\x01sb.", {("a", "b"): stand_in})

    assert not vars(stand_in)


@pytest.mark.parametrize("dtype", [object, "U3", "i4,f4", "M8[s]"])
def test_arrays_of_anything_but_numbers_are_refused(dtype):
    with pytest.raises(CheckpointError, match=r"the.pkl.*only numbers"):
        load(pickle.dumps(np.zeros(2, dtype)))


def doubled(times):
    value = []
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**60) + b".", "declares 1,152,921,504,606,846,976"),
        (b"\x80\x04\x8d" + struct.pack("<Q", 2**40) + b".", "declares 1,099,511,627,776"),
        (b"\x80\x04\x95" + struct.pack("<Q", 2**40) + b"N.", "declares 1,099,511,627,776"),
        (b"\x80\x02c__builtin__\nbytearray\n\x8a\x06\0\0\0\0\0\x01\x85R.", "not valid"),
        (pickle.dumps(GRID, 4).replace(b"K\x14M,\x01", b"K\x14M\xff\xff"), r"shape \[20, 65535\]"),
        (b"\x80\x02]q\0h\0a.", "contains itself"),
        (pickle.dumps(doubled(60)), "repeats too often"),
        (b"\x80\x02)" + b"\x85" * 5000 + b".", "not valid"),
        (b"\x80\x02})" + b"\x85" * 5000 + b"Ns.", "key is too large"),
        (b"\x80\x06N.", "protocol 6"),
        (b"\x80\x02K\x07Q.", "unexpected instruction"),
        (b"\x80\x02\x82\x01.", "unexpected instruction"),
        (b"version https://git-lfs", "does not start as"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_no_checkpoint_holds_names_the_file(data, why):
    with pytest.raises(CheckpointError, match=f"the.pkl.*{why}"):
        load(data)


def test_a_huge_memo_index_costs_nothing():
    assert load(b"\x80\x02K\x07r\xff\xff\xff\xff.") == 7


def test_a_lack_of_memory_names_the_file():
    with pytest.raises(CheckpointError, match=r"the.pkl needs more memory"):
        load(b"\x80\x02ca\nb\n)R.", {("a", "b"): lambda: bytearray(2**60)})


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_damage_gives_nothing_but_an_error_that_names_the_file(protocol):
    data = pickle.dumps(PLAIN, protocol)
    for short in truncations(data, 100):
        with pytest.raises(DamagedError, match=r"the.pkl"):
            load(short)

    # A pickle has no checksum, so some of these are read.
    errors = []
    for flipped in flips(data, 500):
        try:
            load(flipped)
        except CheckpointError as error:
            errors.append(str(error))
    assert errors
    assert all("the.pkl" in error for error in errors)
