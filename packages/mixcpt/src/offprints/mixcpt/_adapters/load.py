"""Where a stage's model comes from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trl import ModelConfig

from offprints.shared.trainer.policy import PolicySource
from offprints.shared.trainer.recipe import Recipe, Sources


def model_source(name: str | Path, options: Mapping[str, Any], *, trust: bool) -> PolicySource:
    """A model or an adapter, whose weights are not loaded yet."""
    config = ModelConfig(model_name_or_path=str(name), **options)
    return PolicySource(Recipe(Sources(trust_remote_code=trust), config, {}), "mixcpt")
