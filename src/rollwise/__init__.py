"""Rollwise post-trains a language model on its own samples."""

from rollwise.api import evaluate, train
from rollwise.config import Config
from rollwise.errors import RollwiseError
from rollwise.records import Result

__all__ = ["Config", "Result", "RollwiseError", "evaluate", "train"]
