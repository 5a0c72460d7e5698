"""The command `adam-mini`. Torch is imported inside the commands, so that --help is quick."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Json, Seed, TrustRemoteCode
from offprints.shared.cli.output import saves
from offprints.shared.errors import InputError, require_extra

if TYPE_CHECKING:
    from .._method.overrides import Rule

app = make_app("adam-mini", "Train with half of AdamW's optimiser state.")


@app.command
@saves("plan.json", "plan.png")
def plan(
    model: str,
    *,
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    single_value_block: bool = False,
    override: tuple[str, ...] = (),
    trust_remote_code: TrustRemoteCode = False,
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Show a model's blocks and the bytes that they save, from its configuration alone.

    Args:
        model: A Hugging Face model name, a folder with config.json, or that file.
        dtype: The weights' dtype, which AdamW's state and our first moment share. Mixed precision
            keeps float32 weights.
        single_value_block: Give each layer's values one block.
        override: KEY=RULE, where KEY is a role or a pattern for names, and RULE is entry, row,
            column, tensor or the number of outputs in a block. It can be given many times.
        out: A folder for the result and its figure.
    """
    overrides = dict(map(_parse_override, override))
    require_extra("transformers", package="adam-mini", extra="hf")
    from .._adapters.load import meta_model
    from .._method.savings import savings
    from .report import report_plan

    options = {"single_value_block": single_value_block, "overrides": overrides}
    architecture = meta_model(model, trust_remote_code=trust_remote_code)
    full, int8 = (savings(model, architecture, dtype, kind, **options) for kind in ("full", "int8"))
    report_plan(full, int8.adam_mini_bytes, out, as_json=json)


@app.command
@saves("demo.json", "demo.png")
def demo(*, out: Path | None = None, seed: Seed = 0, json: Json = False) -> None:
    """Pre-train a small Llama with AdamW and with Adam-mini, and compare loss and memory.

    Args:
        out: A folder for the result and its figure.
        seed: For the first weights and the batches, which both runs share.
    """
    require_extra("transformers", package="adam-mini", extra="demo")
    from .demo import compare
    from .report import report_demo

    report_demo(compare(seed), out, as_json=json)


def _parse_override(text: str) -> tuple[str, "Rule"]:
    key, _, rule = (part.strip() for part in text.rpartition("="))
    if not key or not rule:
        raise InputError(f"--override is {text!r}. Write KEY=RULE, such as '*.mlp.*=tensor'.")
    return key, int(rule) if rule.isdecimal() else rule  # ty: ignore[invalid-explicit-return]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
