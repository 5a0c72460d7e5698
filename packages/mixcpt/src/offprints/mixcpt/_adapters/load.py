"""Where a stage's model comes from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trl import ModelConfig

from offprints.shared.trainer.policy import PolicySource
from offprints.shared.trainer.recipe import Recipe, Sources


def model_source(
    name: str | Path, options: Mapping[str, Any], training: Mapping[str, Any], *, trust: bool
) -> PolicySource:
    """A model or an adapter, not loaded yet. `training` has the options of its stage."""
    given: dict[str, Any] = {"dtype": None, **options}  # Without one, it follows the device.
    config = ModelConfig(model_name_or_path=str(name), **given)
    return PolicySource(Recipe(Sources(trust_remote_code=trust), config, dict(training)), "mixcpt")
