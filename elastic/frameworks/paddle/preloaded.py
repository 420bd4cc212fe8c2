"""What a Paddle job imports on first use, for the fork server to import ahead of its workers."""

import numpy.random  # noqa: F401

import elastic.frameworks.paddle.contents
import elastic.frameworks.paddle.generators
import elastic.frameworks.paddle.groups
import elastic.frameworks.paddle.state
import elastic.frameworks.paddle.training.optimizer
import elastic.frameworks.paddle.training.trainer  # noqa: F401
