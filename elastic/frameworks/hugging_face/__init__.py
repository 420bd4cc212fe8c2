"""Hugging Face's libraries under `job.steps`: an attached `Trainer`, and Accelerate's objects."""
