"""What the commands print and save."""

from dataclasses import fields
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from offprints.shared.cli.report import Table, draw_figures, finish

from .._method.certificate import PLOT_MODULES, Certificate, claims
from .formats import DEMO, EXPLANATIONS, EXPLANATIONS_FILE, MODEL, VERDICT
from .options import ExplainOptions
from .plot import plot_training

if TYPE_CHECKING:
    from .demo import Demo
    from .load import TrainedModel

_FIGURES = 10  # Only so many graphs are drawn.
_ATTACKERS = {
    "any": "any attacker",
    "keeps-explanation": "an attacker who deletes no edge of the explanation",
}
_WITHOUT_EDGES = {
    True: " The label survives deleting all edges, so it rests on the nodes alone.",
    False: " The label does not survive deleting all edges.",
    None: "",
}


def certificate_path(out: Path, number: int) -> Path:
    """Where a graph's certificate is saved."""
    return out / f"graph-{number}.json"


def report_training(trained: "TrainedModel", out: Path, *, as_json: bool) -> None:
    """Show the test on held-out graphs, and draw the loss. The model is already saved."""
    training, test = trained.training, trained.training["test"]
    rows, footer = [["last epoch's loss", f"{training['losses'][-1]:.3f}"]], f"Saved in {out}."
    if test:
        rows += [
            ["accuracy", f"{test['accuracy']:.3f}"],
            ["accuracy of the commonest class", f"{test['commonest_class']:.3f}"],
            ["balanced accuracy", f"{test['balanced_accuracy']:.3f}"],
            ["flips that a label survives, mean", f"{test['label_radius']:.1f}"],
            ["labels that stay with all edges withheld", f"{test['same_without_edges']:.1%}"],
        ]
        if test["accuracy"] <= test["commonest_class"]:
            footer += " It does no better than naming the commonest class."
    title = (
        f"{training['data']}: trained on {training['graphs']} graphs, and tested on "
        f"{len(training['held_out'])}."
    )
    table = Table(["Voting classifier", ""], rows, title, footer)
    figures = {"train.png": partial(plot_training, training["losses"])}
    stored = trained.stored()
    finish(MODEL, stored, [table], out=out, as_json=as_json, figures=figures, is_saved=True)


def save_explanations(
    name: str, options: ExplainOptions, rows: list[dict[str, Any]], out: Path
) -> None:
    """Save the result, and draw the first few of the certificates that are in `out`."""
    EXPLANATIONS.write(out / EXPLANATIONS_FILE, _explain_result(name, options, rows))
    files = [certificate_path(out, row["graph"]) for row in rows[:_FIGURES]]
    figures = {f"{file.stem}.png": _draw_saved_certificate for file in files}
    draw_figures(out, figures, package="xgnncert", plot_modules=PLOT_MODULES)


def _draw_saved_certificate(figure: Path) -> None:
    Certificate.load(figure.with_suffix(".json")).draw(figure)


def report_explanations(
    name: str, options: ExplainOptions, rows: list[dict[str, Any]], *, as_json: bool
) -> None:
    """Show a row for each graph, and a summary. `save_explanations` has done any saving."""
    cells = [_table_row(row, options) for row in rows]
    title = (
        f"{name}. A radius is the number of edge flips that the label, or 1, 2, ... edges of the "
        f"explanation, survive against {_ATTACKERS[options.attacker]}."
    )
    footer = " ".join(_findings(rows, options))
    table = Table(list(cells[0]), [[*row.values()] for row in cells], title, footer)
    finish(EXPLANATIONS, _explain_result(name, options, rows), [table], out=None, as_json=as_json)


def _explain_result(
    name: str, options: ExplainOptions, rows: list[dict[str, Any]]
) -> dict[str, Any]:
    return {"data": name, "options": options, "graphs": rows}


def _table_row(row: dict[str, Any], options: ExplainOptions) -> dict[str, object]:
    stated = row["certificate"]
    cells = {
        "Graph": row["graph"],
        "True": "" if row["true_label"] is None else row["true_label"],
        "Voted": row["voted_label"],
        "Label radius": stated["label_radius"],
        "Same without edges": "yes" if row["same_label_without_edges"] else "no",
        "Explanation": _format_edges(stated["edges"]),
        "Radii": " ".join(map(str, stated["radii"])),
    }
    if options.truth:
        cells["Precision"] = "" if row["precision"] is None else f"{row['precision']:.2f}"
    if options.attack:
        cells["Kept in attack"] = min(row["attack"]["kept"], default=len(stated["edges"]))
    return cells


def _findings(rows: list[dict[str, Any]], options: ExplainOptions) -> list[str]:
    labels = sum(row["same_label_without_edges"] for row in rows)
    edges = sum(row["same_edges_without_edges"] for row in rows)
    total = sum(len(row["certificate"]["edges"]) for row in rows)
    findings = [
        f"With all edges withheld from the hybrids, {labels} of {len(rows)} labels and {edges} of "
        f"{total} explanation edges stay: so much is owed to node features and numbers alone."
    ]
    if precisions := [row["precision"] for row in rows if row["precision"] is not None]:
        findings.append(f"The mean precision is {fmean(precisions):.3f}.")
    if options.attack:
        broken = [str(row["graph"]) for row in rows if row["attack"]["violation"]]
        tried = sum(row["attack"]["tried"] for row in rows)
        if broken:
            findings.append(f"An attack BROKE the certificate of graph {', '.join(broken)}.")
        elif all(reasons := [row["attack"]["undecided"] for row in rows]):
            findings.append(f"Undecided: no attack could have broken a certificate. {reasons[0]}")
        else:
            findings.append(f"None of {tried:,} attacks broke a certificate.")
    return findings


def report_verdict(certificate: Certificate, faults: list[str], *, as_json: bool) -> None:
    """Show what a certificate's votes prove, and whether its file claims the same."""
    terms = {"attacker": certificate.attacker, "bound": certificate.bound}
    verdict = {"holds": not faults, "faults": faults, **terms, **claims(certificate)}
    verdict["undecided"] = None if faults else certificate.undecided
    verdict["survives_without_edges"] = certificate.survives_without_edges
    rows = [[f"class {certificate.label}", certificate.label_radius]]
    rows += [[f"{kept} of the edges", radius] for kept, radius in enumerate(certificate.radii, 1)]
    title = (
        f"By its votes, the explanation is {_format_edges(certificate.edges)}. Against "
        f"{_ATTACKERS[certificate.attacker]}, by the {certificate.bound} bound:"
    )
    if faults:
        footer = f"The certificate does NOT hold. {' '.join(faults)}"
    elif certificate.undecided:
        footer = f"Undecided: the claims follow from the votes. {certificate.undecided}"
    else:
        footer = (
            "The certificate holds, provided that these votes are the model's, and that the "
            "features stay the same when edges change."
        )
    if not faults:
        footer += _WITHOUT_EDGES[certificate.survives_without_edges]
    table = Table(["What stays", "Flips survived"], rows, title, footer)
    finish(VERDICT, verdict, [table], out=None, as_json=as_json)


def report_demo(demo: "Demo", out: Path | None, *, as_json: bool) -> None:
    """Show the results with and without voting, and the conclusion."""
    result = {field.name: getattr(demo, field.name) for field in fields(demo)}
    result |= {"example": claims(demo.example), "conclusion": _conclusion(demo)}
    rows = [
        [
            arm.method,
            *(f"{value:.2f}" for value in (arm.accuracy, arm.precision, arm.kept)),
            "none" if arm.certified is None else f"{arm.certified:.2f}",
        ]
        for arm in (demo.plain, demo.voting)
    ]
    header = ["", "Accuracy", "Precision", f"Edges kept after {demo.flips} flips", "Certified"]
    finish(
        DEMO,
        result,
        [Table(header, rows, demo.task, result["conclusion"])],
        out=out,
        as_json=as_json,
        figures={"certificate.png": demo.example.draw},
        files={"certificate.json": demo.example.save},
        plot_modules=PLOT_MODULES,
    )


def _conclusion(demo: "Demo") -> str:
    gain = demo.voting.kept - demo.plain.kept
    return (
        f"Under attack, voting kept {abs(gain):.2f} {'more' if gain >= 0 else 'fewer'} of the "
        f"{demo.k} edges, and {demo.violations} certificates broke in {demo.tried:,} tries. With "
        f"all edges withheld from the hybrids, {demo.same_label_without_edges:.0%} of the labels "
        f"and {demo.same_edges_without_edges:.2f} of the {demo.k} edges stayed: so much is owed to "
        "the nodes' colours and numbers, not to the ring's shape."
    )


def _format_edges(edges: Any) -> str:
    return " ".join(f"{u}-{v}" for u, v in edges) or "empty"
