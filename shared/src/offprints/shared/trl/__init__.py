"""The pair log-probability engine, the trainer base over it, and what a `train` command needs."""

from ._config import PairConfig
from ._data import has_splits, is_file, load_split, sound_rows
from ._hardware import machine_settings
from ._job import train_resumably
from ._recipe import Recipe, read_recipe
from ._rows import ORIGIN, check_columns
from ._run import Training, print_training, run_training
from ._scorer import TokenScores
from ._setup import Setup, set_up
from ._trainer import REFERENCE_COLUMNS, Batch, PairLoss, PairTrainer

__all__ = [
    "ORIGIN",
    "REFERENCE_COLUMNS",
    "Batch",
    "PairConfig",
    "PairLoss",
    "PairTrainer",
    "Recipe",
    "Setup",
    "TokenScores",
    "Training",
    "check_columns",
    "has_splits",
    "is_file",
    "load_split",
    "machine_settings",
    "print_training",
    "read_recipe",
    "run_training",
    "set_up",
    "sound_rows",
    "train_resumably",
]
