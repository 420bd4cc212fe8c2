"""Runs the training, evaluation and saving of an attached `Trainer`. Start at `trainer.py`."""
