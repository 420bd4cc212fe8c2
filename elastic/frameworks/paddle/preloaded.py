"""What a Paddle job imports on first use, for the fork server to import ahead of its workers."""

import numpy.random  # noqa: F401

import elastic.frameworks.paddle.backend
import elastic.frameworks.paddle.distributed.groups
import elastic.frameworks.paddle.optim.sharded
import elastic.frameworks.paddle.state.access
import elastic.frameworks.paddle.state.contents
import elastic.frameworks.paddle.state.metrics
import elastic.frameworks.paddle.state.rng  # noqa: F401
