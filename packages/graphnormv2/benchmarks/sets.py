"""Cora and MUTAG through PyG's own loaders."""

import shutil
import tempfile
from pathlib import Path

from torch_geometric.datasets import Planetoid, TUDataset


def load(folder):
    """From a temporary copy, as the loaders write beside the files. Cora's files are pickles."""
    with tempfile.TemporaryDirectory() as root:
        for name in ("Cora", "MUTAG"):
            (raw := Path(root, name, "raw")).mkdir(parents=True)
            for file in (folder / name / "raw").iterdir():
                shutil.copyfile(file, raw / file.name)
        return Planetoid(root, "Cora")[0], list(TUDataset(root, "MUTAG"))
