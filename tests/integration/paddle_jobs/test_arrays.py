"""Paddle's tensors and NumPy's arrays as views of each other, and as a checkpoint holds them."""

import weakref

import ml_dtypes
import numpy as np
import paddle
import pytest

from elastic import dtypes
from elastic.checkpoint import load, save
from elastic.checkpoint.errors import CheckpointError
from elastic.frameworks.paddle.arrays import TO_PADDLE, from_numpy, to_numpy
from elastic.frameworks.paddle.distributed.host import PaddleStager

FLOAT32 = dtypes.BY_NAME["float32"]


@pytest.mark.parametrize("shape", [(), (2, 3), (1, 4, 1), (0, 3)], ids=str)
def test_every_dtype_goes_there_and_back_with_no_copy(shape):
    for dtype in TO_PADDLE:
        array = np.ones(shape, dtype.numpy)

        tensor = from_numpy(array)
        back = to_numpy(tensor, dtype)

        assert (tensor.dtype.name.lower(), tensor.shape) == (dtype.name, list(shape))
        assert tensor.is_contiguous() and (back.dtype, back.shape) == (array.dtype, shape)
        assert not array.size or back.ctypes.data == tensor.data_ptr() == array.ctypes.data


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_paddle_reads_the_numbers_that_numpy_has_written(name):
    array = np.array([0.5, -3, 12], getattr(ml_dtypes, name))

    assert from_numpy(array).astype("float32").tolist() == [0.5, -3, 12]


def test_an_array_that_cannot_be_shared_is_copied_or_refused():
    frozen = np.frombuffer(b"\1\2", np.uint8)
    from_numpy(frozen).zero_()

    assert frozen.tolist() == [1, 2]
    assert from_numpy(np.arange(4).reshape(2, 2).T).tolist() == [[0, 2], [1, 3]]
    with pytest.raises(TypeError, match="Paddle has no uint16"):
        from_numpy(np.ones(1, np.uint16))


def test_a_view_keeps_its_memory_after_paddle_has_let_go_and_no_longer():
    array = np.ones(3, np.float32)
    memory = weakref.ref(array)
    tensor = from_numpy(array)
    view = to_numpy(tensor, FLOAT32)

    del array
    tensor._clear_data()
    assert memory() is not None
    del view
    assert memory() is None


@pytest.mark.parametrize(
    "cut",
    [
        lambda array: array.T,
        lambda array: array[1:, ::2],
        lambda array: array[::-1],
        lambda array: array[2],
    ],
)
def test_a_view_is_saved_as_its_values_and_loaded_in_place(tmp_path, cut):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    expected = np.zeros((3, 4))
    cut(expected)[...] = cut(values)
    room = paddle.zeros([3, 4])

    save({"view": cut(paddle.to_tensor(values))}, tmp_path / "saved")
    load(tmp_path / "saved", into={"view": cut(room)})

    np.testing.assert_array_equal(load(tmp_path / "saved")["view"], cut(values))
    np.testing.assert_array_equal(room, expected)


def test_autograd_notices_a_load_between_forward_and_backward(tmp_path):
    weight = paddle.to_tensor([2.0], stop_gradient=False)
    save({"weight": weight}, tmp_path / "saved")
    square = weight * weight

    load(tmp_path / "saved", into={"weight": weight})

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.backward()


def lazy_weight():
    with paddle.LazyGuard():
        return paddle.nn.Linear(2, 3).weight


@pytest.mark.parametrize(
    ("make", "what"),
    [(lambda: paddle.ones([2]).to_sparse_coo(1), "sparse tensor"), (lazy_weight, "no memory")],
)
def test_a_tensor_without_plain_memory_is_refused_by_name(tmp_path, make, what):
    with pytest.raises(CheckpointError, match=f"odd.* is a .*{what}"):
        save({"odd": make()}, tmp_path / "saved")
    with pytest.raises(TypeError, match=f"a group cannot carry a .*{what}"):
        PaddleStager().dtype_of(make())
