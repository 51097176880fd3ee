"""A Hugging Face Trainer that accepts any sampler or iterable dataset, and resumes it exactly."""

from .trainer import Trainer

__all__ = ["Trainer"]
