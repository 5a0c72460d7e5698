"""The pair log-probability engine, the trainer base over it, and what a `train` command needs."""

from ._config import PairConfig
from ._hardware import machine_settings
from ._job import train_resumably
from ._recipe import Recipe, read_recipe
from ._run import Training, run_training
from ._scorer import TokenScores
from ._setup import Setup, set_up
from ._trainer import REFERENCE_COLUMNS, Batch, PairLoss, PairTrainer

__all__ = [
    "REFERENCE_COLUMNS",
    "Batch",
    "PairConfig",
    "PairLoss",
    "PairTrainer",
    "Recipe",
    "Setup",
    "TokenScores",
    "Training",
    "machine_settings",
    "read_recipe",
    "run_training",
    "set_up",
    "train_resumably",
]
