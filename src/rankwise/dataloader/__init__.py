"""rankwise.DataLoader, and `distribute`, which makes one of any other loader."""

from .dataloader import DataLoader
from .distribute import distribute

__all__ = ["DataLoader", "distribute"]
