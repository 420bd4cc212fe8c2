"""Paddle's and PaddleNLP's checkpoint formats."""
