"""The command `graphnormv2`. Torch is imported inside the commands, so that --help is quick."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Device, Json, Seed, Switch, up_to
from offprints.shared.cli.output import check_outside, saves
from offprints.shared.errors import InputError
from offprints.shared.progress import tracker

from .._method.config import ARMS, MOST_DEPTH, MOST_SEEDS, Arm, Recipe
from .options import Untrained, UserModel, Words

app = make_app("graphnormv2", "Measure oversmoothing in a GNN, and compare norms against it.")


Dtype = Literal["float32", "float64"]
_UNTRAINED, _USER_MODEL, _RECIPE = Untrained(), UserModel(), Recipe()


@app.command
@saves("probe.json", "probe.png")
def probe(
    data: Path,
    *,
    features: Path | None = None,
    ignore: Words = (),
    new: Untrained = _UNTRAINED,
    user: UserModel = _USER_MODEL,
    device: Device = None,
    dtype: Dtype | None = None,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Measure oversmoothing layer by layer, in your model or in a new network.

    Args:
        data: A folder of TU-format text files, or a table of edges with the columns source, target
            and perhaps weight. It is only read.
        features: With a table of edges, one of nodes: the column node, and numbers.
        ignore: Columns of --features that are no features.
        dtype: By default your model's own. A new network has float64, so that a collapse can be
            followed far.
        seed: The seed of weights that are drawn at random.
        out: A folder for the result and a figure.
    """
    unused = new if user.model else user
    if given := [field.name for field in fields(unused) if getattr(unused, field.name)]:
        flag, word = given[0].replace("_", "-"), "with" if user.model else "without"
        raise InputError(f"--{flag} has no effect {word} --model. Leave it out.")
    norm, recipe = new.norm or "none", Recipe(layer=new.layer or "gcn", width=new.width or 32)
    Arm.named(norm)
    check_outside(out, data)

    from .inputs import read_graph

    arrays = read_graph(data, features, ignore, in_order=bool(user.model))

    from .._adapters.memory import check_memory
    from .commands import as_data, on_device, probe_untrained, probe_user_model
    from .report import report_probe

    graph = as_data(arrays)
    if user.model:
        operator = user.operator or "gcn"
        with redirect_stdout(sys.stderr):  # What the model prints is no result.
            found = probe_user_model(
                graph,
                user.model,
                user.layers,
                operator,
                user.kind,
                seed,
                device=device,
                dtype=dtype,
            )
        options = {"model": user.model, "operator": operator, "kind": user.kind}
    else:
        depth, activation = new.depth or 32, new.activation or "relu"
        graph = on_device(graph, device, dtype or "float64")
        if not new.ignore_size:
            check_memory(graph, depth, recipe, training=False)
        found = probe_untrained(graph, norm, depth, recipe, activation, seed)
        options = {"norm": norm, "layer": recipe.layer, "width": recipe.width}
        options["activation"] = activation
    graphs = 1 if arrays.graph_ids is None else int(arrays.graph_ids.max()) + 1
    about = {"data": data, "nodes": arrays.nodes, "features": graph["x"].shape[1], "graphs": graphs}
    report_probe(found, about | {"options": {**options, "seed": seed}}, out, as_json=json)


@app.command
@saves("compare.json", "compare.png", ignore=("seeds",))
def compare(
    data: Path,
    *,
    features: Path | None = None,
    ignore: Words = (),
    norms: Words = ARMS,
    depths: Annotated[tuple[int, ...], Parameter(consume_multiple=True), up_to(MOST_DEPTH)] = (
        2,
        8,
    ),
    seeds: Annotated[int, up_to(MOST_SEEDS)] = 3,
    recipe: Recipe = _RECIPE,
    device: Device = None,
    dtype: Dtype = "float32",
    ignore_size: Switch = False,
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Train one network with each norm at each depth, and compare their test accuracy.

    Args:
        data: A folder of TU-format text files with graph labels, or a table of edges with the
            columns source, target and perhaps weight. It is only read.
        features: With a table of edges, one of nodes: the columns node and label, numbers, and
            perhaps split, with train, val or test.
        ignore: Columns of --features that are no features.
        norms: By default none, batch, pair, graph, graphnormv2 and residual. Also orthonormal, for
            the paper's basis, and a norm with a residual, such as batch+residual.
        depths: Numbers of layers.
        seeds: Runs of each norm and depth.
        dtype: The precision of the features and the weights.
        ignore_size: Start even if the network seems too large for this machine.
        out: A folder for the result and a figure. The same command resumes in it.
    """
    norms = tuple(" ".join(norms).replace(",", " ").split())
    arms = [Arm.named(norm) for norm in norms]
    if recipe.alpha != _RECIPE.alpha and not any(arm.residual for arm in arms):
        raise InputError("--alpha has no effect, as none of --norms has a residual. Leave it out.")
    if recipe.k != _RECIPE.k and not {"graphnormv2", "orthonormal"} & {arm.norm for arm in arms}:
        raise InputError("--k has no effect, as none of --norms has a basis. Leave it out.")
    check_outside(out, data)

    from .inputs import read_graph

    arrays = read_graph(data, features, ignore)
    if arrays.labels is None:
        place = "NAME_graph_labels.txt" if data.is_dir() else "--features with a column label"
        raise InputError(f"{data}: there are no labels to learn. Give {place}.")

    from .._adapters.compare import compare as compare_norms
    from .commands import as_data, on_device
    from .report import report_comparison

    with tracker("Training") as progress:
        found = compare_norms(
            on_device(as_data(arrays), device, dtype),
            norms=norms,
            depths=depths,
            seeds=range(seeds),
            recipe=recipe,
            cache=out / "cache" if out else None,
            progress=progress,
            ignore_size=ignore_size,
        )
    report_comparison(found, data, int(arrays.labels.max()) + 1, recipe, out, as_json=json)


@app.command
@saves("demo.json", "demo.png")
def demo(*, seed: Seed = 0, out: Path | None = None, json: Json = False) -> None:
    """Follow features through 256 layers, with and without residuals and norms.

    Args:
        seed: The seed of the features and weights.
        out: A folder for the result and a figure.
    """
    from .demo import run_demo
    from .report import report_demo

    with tracker("Probing") as progress:
        found = run_demo(seed, progress)
    report_demo(found, out, as_json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    # PyG's import sets this off, and no user can act on it.
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
    run(app, arguments)
