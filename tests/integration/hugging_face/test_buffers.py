"""What micro-batches on several ranks may do to a model's buffers."""

from types import SimpleNamespace

import pytest
import torch

import elastic
from elastic.frameworks.hugging_face.training.buffers import ModelBuffers


def test_a_changed_buffer_is_refused_by_name_unless_it_is_a_cache():
    model = torch.nn.Module()
    model.register_buffer("centre", torch.tensor([0.0, torch.nan]))
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    backend = SimpleNamespace(device=torch.device("cpu"))
    mesh = SimpleNamespace(sizes=SimpleNamespace(world_size=2), backend=backend)
    buffers = ModelBuffers(model, mesh)

    with buffers.unchanged():
        model.cache += 1
    with pytest.raises(elastic.TrainingError, match="buffer centre"), buffers.unchanged():
        model.centre += 1
