"""The pair log-probability engine, the trainer base over it, and what a `train` command needs."""

from ._abilities import find_abilities
from ._config import PairConfig
from ._data import has_splits, is_file, load_split, sound_rows
from ._hardware import check_memory, machine_settings
from ._head import Squash
from ._job import train_resumably
from ._models import RestoringTrainer, bare_model, drop_stale_forward, keep_trainable
from ._policy import PolicySource
from ._recipe import Recipe, Sources, convert_option, read_recipe, read_yaml, refuse_pointless
from ._router import RouterLoss
from ._rows import ORIGIN, check_columns
from ._run import Training, print_training, run_training
from ._scorer import TokenScores
from ._setup import Setup, set_up
from ._support import refuse_inputs, refuse_parallelism
from ._trainer import DIVERGED, REFERENCE_COLUMNS, Batch, PairLoss, PairTrainer

__all__ = [
    "DIVERGED",
    "ORIGIN",
    "REFERENCE_COLUMNS",
    "Batch",
    "PairConfig",
    "PairLoss",
    "PairTrainer",
    "PolicySource",
    "Recipe",
    "RestoringTrainer",
    "RouterLoss",
    "Setup",
    "Sources",
    "Squash",
    "TokenScores",
    "Training",
    "bare_model",
    "check_columns",
    "check_memory",
    "convert_option",
    "drop_stale_forward",
    "find_abilities",
    "has_splits",
    "is_file",
    "keep_trainable",
    "load_split",
    "machine_settings",
    "print_training",
    "read_recipe",
    "read_yaml",
    "refuse_inputs",
    "refuse_parallelism",
    "refuse_pointless",
    "run_training",
    "set_up",
    "sound_rows",
    "train_resumably",
]
