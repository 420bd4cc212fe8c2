"""What a torch job imports on first use, for the fork server to import ahead of its workers."""

import torch.distributed.fsdp  # noqa: F401

import elastic.frameworks.torch.contents
import elastic.frameworks.torch.generators
import elastic.frameworks.torch.groups
import elastic.frameworks.torch.process_group
import elastic.frameworks.torch.recorder
import elastic.frameworks.torch.state
import elastic.frameworks.torch.training.optimizer_state
import elastic.frameworks.torch.training.trainer  # noqa: F401
