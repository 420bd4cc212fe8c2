"""What micro-batches on several ranks may do to a model's buffers."""

import pytest
import torch

import elastic
from elastic.frameworks.hugging_face.buffers import ModelBuffers


def test_a_changed_buffer_is_refused_by_name_unless_it_is_a_cache():
    model = torch.nn.Module()
    model.register_buffer("centre", torch.tensor([0.0, torch.nan]))
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    buffers = ModelBuffers(model, world_size=2)

    with buffers.recording():
        model.cache += 1
    with pytest.raises(elastic.TrainingError, match="buffer centre"), buffers.recording():
        model.centre += 1
