"""The command `xgnncert`. Torch is imported inside the commands, so that --help is quick."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Device, Json, Seed, Switch, up_to
from offprints.shared.cli.output import check_outside, saves

from .._method.limits import MOST_NODES
from .options import ExplainOptions, MotifOptions, Precision, TrainOptions, select_graphs

app = make_app("xgnncert", "Explain a graph classifier, with a certificate against edge flips.")
_DEFAULTS = TrainOptions()


@app.command
@saves("model.json", "model.safetensors", "checkpoint.safetensors", "train.png", has_own_key=True)
def train(
    data: Path,
    *,
    out: Path,
    options: TrainOptions = _DEFAULTS,
    fixed_features: Switch = False,
    max_nodes: Annotated[int, up_to(MOST_NODES)] = 1000,
    device: Device = None,
    dtype: Precision = "float32",
    overwrite: Switch = False,
    json: Json = False,
) -> None:
    """Train a voting classifier on a data set's graphs and their hybrids.

    Args:
        data: A folder of TU-format text files. It is only read.
        out: The folder for the model. The same command resumes in it.
        fixed_features: Vouch that node labels and attributes stay the same when edges change.
            Otherwise those that look computed from the edges, such as degrees, are refused.
        max_nodes: A larger graph is refused.
        overwrite: Replace another model in --out.
    """
    from .inputs import read_dataset

    check_outside(out, data)
    options.check()
    dataset = read_dataset(data)

    from .device import repeatable_device
    from .report import report_training
    from .train_command import run_training

    with repeatable_device(device, dtype) as place:
        trained = run_training(
            dataset,
            options,
            out,
            place,
            dtype,
            fixed_features=fixed_features,
            max_nodes=max_nodes,
            overwrite=overwrite,
        )
    report_training(trained, out, as_json=json)


@app.command
@saves("explain.json", "graph-[0-9]*.json", "graph-[0-9]*.png", has_own_key=True)
def explain(
    data: Path,
    *,
    model: Path,
    options: ExplainOptions,
    graphs: Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)] = (),
    out: Path | None = None,
    max_nodes: Annotated[int, up_to(MOST_NODES)] = 1000,
    device: Device = None,
    dtype: Precision = "float32",
    overwrite: Switch = False,
    json: Json = False,
) -> int:
    """Explain and certify some graphs of a data set.

    Args:
        data: A folder of TU-format text files. It is only read.
        model: The folder that `train` wrote.
        graphs: Numbers from 0, and ranges, such as 3 10-19, or "all". By default the first ten.
        out: A folder for the result, the certificates and figures. The same command resumes in it.
        max_nodes: A larger graph is refused.
        overwrite: Replace the results of another model, data set or options in --out.
    """
    from .inputs import read_dataset, read_truth

    check_outside(out, data)
    dataset = read_dataset(data)
    numbers = select_graphs(graphs, len(dataset))
    truth = read_truth(data, dataset) if options.truth else None

    from .device import repeatable_device
    from .explain_command import ExplainJob
    from .load import TrainedModel
    from .report import report_explanations

    with repeatable_device(device, dtype) as place:
        trained = TrainedModel.load(model, max_nodes=max_nodes, device=place, dtype=dtype)
        rows = ExplainJob(dataset, trained, options, truth).run(numbers, out, overwrite=overwrite)
    report_explanations(dataset.name, options, rows, as_json=json)
    attacks = [row["attack"] for row in rows if row["attack"]]
    if any(attack["violation"] for attack in attacks):
        return 1
    return 3 if attacks and all(attack["undecided"] for attack in attacks) else 0


@app.command
def verify(certificate: Path, *, json: Json = False) -> int:
    """Check that a certificate's claims follow from its votes. Exit code 1: they do not.

    The exit code is 3 if they do, but certify nothing.

    Args:
        certificate: A file from `explain --out` or `Certificate.save`. No model is needed.
    """
    from .._method.certificate import recheck
    from .report import report_verdict

    reissued, faults = recheck(certificate)
    report_verdict(reissued, faults, as_json=json)
    return 1 if faults else 3 if reissued.undecided else 0


@app.command
@saves("motif-report.json", "motifs.json")
def motifs(
    data: Path,
    *,
    options: MotifOptions = MotifOptions(),
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Find the paths and rings that mark a class, and certify each graph's explanation.

    Args:
        data: A folder of TU-format text files with two classes. Node attributes are not used.
        out: A folder for the classifier, and for every graph's label and explanation.
    """
    from .inputs import read_dataset, read_edge_labels

    check_outside(out, data)
    dataset, edge_labels = read_dataset(data, with_attributes=False), None
    if options.edge_labels is not False:
        edge_labels = read_edge_labels(data, dataset, is_required=bool(options.edge_labels))

    from .motifs_command import run_motifs

    run_motifs(dataset, edge_labels, options, out, as_json=json)


@app.command
@saves("demo.json", "certificate.json", "certificate.png")
def demo(*, out: Path | None = None, seed: Seed = 0, json: Json = False) -> None:
    """Attack the explanations of a small GNN, with and without voting.

    Args:
        out: A folder for the result, a certificate and its figure.
        seed: For the graphs, the training and the attack.
    """
    from .demo import run_demo
    from .report import report_demo

    report_demo(run_demo(seed), out, as_json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    # PyG's import sets this off, and no user can act on it.
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
    run(app, arguments)
