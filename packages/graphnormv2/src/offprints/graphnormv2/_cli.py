"""The command `graphnormv2`. Torch is imported inside the commands, so that --help is quick."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter
from cyclopts.types import PositiveInt

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Seed, Switch
from offprints.shared.cli.report import check_out
from offprints.shared.errors import InputError
from offprints.shared.io.formats import Format
from offprints.shared.progress import tracker

from ._options import ARMS, Arm, Layer, Recipe

if TYPE_CHECKING:
    from ._files import Loaded

app = make_app("graphnormv2", "Measure oversmoothing in a GNN, and compare norms against it.")
Words = Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Untrained:
    """The new network that is probed unless there is a --model.

    Args:
        norm: none (the default), batch, pair, graph, graphnormv2, orthonormal or residual, or a
            norm with a residual, such as batch+residual.
        layer: gcn by default.
        depth: 32 layers by default.
        width: 32 by default.
        activation: relu by default.
        ignore_size: Start even if the network seems too large for this machine.
    """

    norm: str | None = None
    layer: Layer | None = None
    depth: PositiveInt | None = None
    width: PositiveInt | None = None
    activation: Literal["relu", "none"] | None = None
    ignore_size: Switch = False


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Own:
    """The user's model.

    Args:
        model: FILE.py:NAME, where NAME is your model, or a function that returns it and takes
            nothing or the number of features. The file is run.
        layers: With --model, the names of the modules to measure. By default all of PyG's
            message-passing layers.
        operator: With --model, its message passing: gcn by default.
        kind: With --model, the basis of its GraphNormV2 layers: anchored by default.
    """

    model: str | None = None
    layers: Words = ()
    operator: Literal["gcn", "adjacency", "mean"] | None = None
    kind: Literal["anchored", "orthonormal"] | None = None


_UNTRAINED, _OWN, _RECIPE = Untrained(), Own(), Recipe()


@app.command
def probe(
    data: Path,
    *,
    features: Path | None = None,
    ignore: Words = (),
    new: Untrained = _UNTRAINED,
    own: Own = _OWN,
    seed: Seed = 0,
    out: Path | None = None,
    json: Switch = False,
) -> None:
    """Measure oversmoothing layer by layer, in your model or in a new network.

    Args:
        data: A folder of TU-format text files, or a table of edges with the columns source, target
            and perhaps weight. It is only read.
        features: With a table of edges, one of nodes: the column node, and numbers.
        ignore: Columns of --features that are no features.
        seed: For weights that are drawn at random.
        out: A folder for the result and a figure.
        json: Print the result as JSON.
    """
    unused = new if own.model else own
    if given := [field.name for field in fields(unused) if getattr(unused, field.name)]:
        flag, word = given[0].replace("_", "-"), "with" if own.model else "without"
        raise InputError(f"--{flag} has no effect {word} --model. Leave it out.")
    norm, recipe = new.norm or "none", Recipe(layer=new.layer or "gcn", width=new.width or 32)
    Arm.named(norm)
    _check_out(out, "probe", data)
    loaded = _load(data, features, ignore, in_order=bool(own.model))

    from ._jobs import as_data, probe_own, probe_untrained
    from ._memory import check_memory
    from ._report import report_probe

    graph = as_data(loaded)
    if own.model:
        operator = own.operator or "gcn"
        with redirect_stdout(sys.stderr):  # What the model prints is no result.
            found = probe_own(graph, own.model, own.layers, operator, own.kind, seed)
        options = {"model": own.model, "operator": operator, "kind": own.kind}
    else:
        depth, activation = new.depth or 32, new.activation or "relu"
        if not new.ignore_size:
            check_memory(graph, depth, recipe, training=False)
        found = probe_untrained(graph, norm, depth, recipe, activation, seed)
        options = {"norm": norm, "layer": recipe.layer, "width": recipe.width}
        options["activation"] = activation
    graphs = 1 if loaded.owner is None else int(loaded.owner.max()) + 1
    about = {"data": data, "nodes": loaded.nodes, "features": graph["x"].shape[1], "graphs": graphs}
    report_probe(found, about | {"options": {**options, "seed": seed}}, out, as_json=json)


@app.command
def compare(
    data: Path,
    *,
    features: Path | None = None,
    ignore: Words = (),
    norms: Words = ARMS,
    depths: Annotated[tuple[int, ...], Parameter(consume_multiple=True)] = (2, 8),
    seeds: PositiveInt = 3,
    recipe: Recipe = _RECIPE,
    device: str = "cpu",
    ignore_size: Switch = False,
    out: Path | None = None,
    json: Switch = False,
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
        device: Where to train.
        ignore_size: Start even if the network seems too large for this machine.
        out: A folder for the result and a figure. The same command resumes in it.
        json: Print the result as JSON.
    """
    norms = tuple(" ".join(norms).replace(",", " ").split())
    arms = [Arm.named(norm) for norm in norms]
    if recipe.alpha != _RECIPE.alpha and not any(arm.residual for arm in arms):
        raise InputError("--alpha has no effect, as none of --norms has a residual. Leave it out.")
    if recipe.k != _RECIPE.k and not {"graphnormv2", "orthonormal"} & {arm.norm for arm in arms}:
        raise InputError("--k has no effect, as none of --norms has a basis. Leave it out.")
    _check_out(out, "compare", data)
    loaded = _load(data, features, ignore)
    if loaded.labels is None:
        place = "NAME_graph_labels.txt" if data.is_dir() else "--features with a column label"
        raise InputError(f"{data}: there are no labels to learn. Give {place}.")

    from . import _compare
    from ._jobs import as_data, on_device
    from ._report import report_comparison

    with tracker("Training") as progress:
        found = _compare.compare(
            on_device(as_data(loaded), device),
            norms=norms,
            depths=depths,
            seeds=range(seeds),
            recipe=recipe,
            cache=out / "cache" if out else None,
            progress=progress,
            ignore_size=ignore_size,
        )
    report_comparison(found, data, int(loaded.labels.max()) + 1, recipe, out, as_json=json)


@app.command
def demo(*, seed: Seed = 0, out: Path | None = None, json: Switch = False) -> None:
    """Follow features through 256 layers, with and without residuals and norms.

    Args:
        seed: For the features and weights.
        out: A folder for the result and a figure.
        json: Print the result as JSON.
    """
    _check_out(out, "demo")

    from ._demo import run_demo
    from ._report import report_demo

    with tracker("Probing") as progress:
        found = run_demo(seed, progress)
    report_demo(found, out, as_json=json)


def _load(
    data: Path, features: Path | None, ignore: Sequence[str], *, in_order: bool = False
) -> "Loaded":
    from ._tables import read_tables
    from ._tu import read_folder

    if not data.exists():
        raise InputError(f"{data}: there is no such file or folder. Check the path.")
    if not data.is_dir():
        return read_tables(data, features, ignore, in_order=in_order)
    if features or ignore:
        raise InputError(
            f"--features and --ignore go with a table of edges, and {data} is a folder."
        )
    return read_folder(data)


def _check_out(out: Path | None, name: str, data: Path | None = None) -> None:
    """Only this command's own earlier result may be replaced."""
    check_out(out, apart_from=data)
    if out is None:
        return
    if (result := out / f"{name}.json").exists():
        Format(f"graphnormv2/{name}", 1).read(result)
    elif (picture := out / f"{name}.png").exists():
        raise InputError(f"{picture} would be replaced. Move it, or choose another --out.")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    # PyG's import sets this off, and no user can act on it.
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
    run(app, arguments)
