"""What a torch job imports on first use, for the fork server to import ahead of its workers."""

import torch.distributed.fsdp  # noqa: F401

import elastic.frameworks.torch.backend
import elastic.frameworks.torch.distributed.flight_recorder
import elastic.frameworks.torch.distributed.groups
import elastic.frameworks.torch.distributed.process_group
import elastic.frameworks.torch.distributed.store
import elastic.frameworks.torch.optim.sharded_state
import elastic.frameworks.torch.state.access
import elastic.frameworks.torch.state.contents
import elastic.frameworks.torch.state.device_copy
import elastic.frameworks.torch.state.rng  # noqa: F401
