"""What the commands print and save."""

from dataclasses import fields
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from offprints.shared.cli.report import print_json, print_table
from offprints.shared.io.formats import Format
from offprints.shared.progress import note

from ._certificate import Certificate, claims, missing_plot_extra
from ._options import ExplainOptions

if TYPE_CHECKING:
    from ._demo import Demo
    from ._network import Trained

_MADE_BY = ["offprints-xgnncert", "torch", "torch-geometric"]
MODEL = Format("xgnncert/model", 1, _MADE_BY)
EXPLANATIONS = Format("xgnncert/explain", 1, _MADE_BY)
DEMO = Format("xgnncert/demo", 1, _MADE_BY)
VERDICT = Format("xgnncert/verify", 1, _MADE_BY[:1])
EXPLANATIONS_FILE = "explain.json"

_FIGURES = 10
_ATTACKERS = {
    "any": "any attacker",
    "keeps-explanation": "an attacker who deletes no edge of the explanation",
}


def certificate_path(out: Path, number: int) -> Path:
    """Where a graph's certificate is saved."""
    return out / f"graph-{number}.json"


def report_training(trained: "Trained", out: Path, *, as_json: bool) -> None:
    """The test on held-out graphs."""
    training, test = trained.training, trained.training["test"]
    if _can_plot():
        from ._plot import draw_training

        draw_training(training["losses"], out / "train.png")
    if as_json:
        print_json(MODEL.document(trained.stored()))
        return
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
    print_table(["Voting classifier", ""], rows, title=title, footer=footer)


def save_explanations(
    name: str, options: ExplainOptions, rows: list[dict[str, Any]], out: Path
) -> None:
    """The result, and figures of the first few certificates that are in `out`."""
    EXPLANATIONS.write(out / EXPLANATIONS_FILE, _explanations(name, options, rows))
    for row in rows[:_FIGURES] if _can_plot() else []:
        path = certificate_path(out, row["graph"])
        Certificate.load(path).draw(path.with_suffix(".png"))


def report_explanations(
    name: str, options: ExplainOptions, rows: list[dict[str, Any]], *, as_json: bool
) -> None:
    """A line for each graph, and what they say together."""
    if as_json:
        print_json(EXPLANATIONS.document(_explanations(name, options, rows)))
        return
    cells = [_cells(row, options) for row in rows]
    title = (
        f"{name}. A radius is the number of edge flips that the label, or 1, 2, ... edges of the "
        f"explanation, survive against {_ATTACKERS[options.attacker]}."
    )
    footer = " ".join(_findings(rows, options))
    print_table(list(cells[0]), [[*row.values()] for row in cells], title=title, footer=footer)


def _explanations(name: str, options: ExplainOptions, rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {"data": name, "options": options, "graphs": rows}


def _cells(row: dict[str, Any], options: ExplainOptions) -> dict[str, object]:
    stated = row["certificate"]
    cells = {
        "Graph": row["graph"],
        "True": "" if row["true_label"] is None else row["true_label"],
        "Voted": row["voted_label"],
        "Label radius": stated["label_radius"],
        "Explanation": _edges(stated["edges"]),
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
        findings.append(
            f"An attack BROKE the certificate of graph {', '.join(broken)}."
            if broken
            else f"None of {tried:,} attacks broke a certificate."
        )
    return findings


def report_verdict(certificate: Certificate, faults: list[str], *, as_json: bool) -> None:
    """What a certificate's votes prove, and whether that is what it states."""
    terms = {"attacker": certificate.attacker, "bound": certificate.bound}
    if as_json:
        verdict = {"holds": not faults, "faults": faults, **terms, **claims(certificate)}
        print_json(VERDICT.document(verdict))
        return
    rows = [[f"class {certificate.label}", certificate.label_radius]]
    rows += [[f"{kept} of the edges", radius] for kept, radius in enumerate(certificate.radii, 1)]
    title = (
        f"By its votes, the explanation is {_edges(certificate.edges)}. Against "
        f"{_ATTACKERS[certificate.attacker]}, by the {certificate.bound} bound:"
    )
    footer = (
        f"The certificate does NOT hold. {' '.join(faults)}"
        if faults
        else "The certificate holds, provided that these votes are the model's."
    )
    print_table(["What stays", "Flips survived"], rows, title=title, footer=footer)


def report_demo(demo: "Demo", out: Path | None, *, as_json: bool) -> None:
    """Both arms, and the conclusion."""
    result = {field.name: getattr(demo, field.name) for field in fields(demo)}
    result |= {"example": claims(demo.example), "conclusion": _conclusion(demo)}
    if out:
        DEMO.write(out / "demo.json", result)
        demo.example.save(out / "certificate.json")
        if _can_plot():
            demo.example.draw(out / "certificate.png")
    if as_json:
        print_json(DEMO.document(result))
        return
    rows = [
        [
            arm.method,
            *(f"{value:.2f}" for value in (arm.accuracy, arm.precision, arm.kept)),
            "none" if arm.certified is None else f"{arm.certified:.2f}",
        ]
        for arm in (demo.plain, demo.voting)
    ]
    header = ["", "Accuracy", "Precision", f"Edges kept after {demo.flips} flips", "Certified"]
    print_table(header, rows, title=demo.task, footer=result["conclusion"])


def _conclusion(demo: "Demo") -> str:
    gain = demo.voting.kept - demo.plain.kept
    return (
        f"Under attack, voting kept {abs(gain):.2f} {'more' if gain >= 0 else 'fewer'} of the "
        f"{demo.k} edges, and {demo.violations} certificates broke in {demo.tried:,} tries. With "
        f"all edges withheld from the hybrids, {demo.same_label_without_edges:.0%} of the labels "
        f"and {demo.same_edges_without_edges:.2f} of the {demo.k} edges stayed: so much is owed to "
        "the nodes' colours and numbers, not to the ring's shape."
    )


def _edges(edges: Any) -> str:
    return " ".join(f"{u}-{v}" for u, v in edges) or "empty"


def _can_plot() -> bool:
    if advice := missing_plot_extra():
        note(f"There is no figure, as {advice}")
    return advice is None
