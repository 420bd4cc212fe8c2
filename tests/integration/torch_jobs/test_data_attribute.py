"""Our replacement of `Tensor.data` passes for torch's own. It changes classes, so it runs apart."""

import subprocess
import sys

import pytest

SCRIPT = """
import torch
from elastic.frameworks.torch import data_attribute
from elastic.frameworks.torch.grad.calls import Call

class Watched(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        print(Call(function, arguments, {}).name)
        return super().__torch_function__(function, types, arguments, keywords)

data_attribute.count_changes(torch.zeros(2))
torch.zeros(2).as_subclass(Watched).data
"""


@pytest.mark.long
def test_a_subclass_still_hears_that_data_is_read():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120
    )

    assert "data" in done.stdout.split(), done.stderr
