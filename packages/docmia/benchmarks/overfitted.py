"""Do the traces find an overfitted model's invoices, also through a black box's answers alone?

The pages stay the same, so that their residuals are computed once. Each seed splits them anew,
trains the last feed-forward block on one half, and audits it with the default settings.
"""

import argparse
import random
import statistics
from dataclasses import replace
from pathlib import Path

from offprints.docmia import Audit, BlackBox, audit, invoices
from offprints.docmia._adapters.final_layers import find_final_layers
from offprints.docmia._adapters.load import load_processor, open_checkpoint
from offprints.docmia._adapters.local_model import DocQAModel
from offprints.docmia._adapters.paths import ResidualStore, TracedQuestion
from offprints.docmia._cli.demo import MODEL, trained, with_reference
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.progress import note
from offprints.shared.torch_utils import eval_mode, frozen

TARGETS = {
    "overfitted": {"epochs": 10, "learning_rate": 2e-3},
    "lightly tuned": {"epochs": 6, "learning_rate": 3e-4},
}
PROXY = BlackBox(train="last", epochs=6, learning_rate=5e-4)
ARMS = ("untuned", "lightly tuned", "overfitted", "black box")


def split(documents, seed):
    members = set(random.Random(seed).sample(range(len(documents)), len(documents) // 2))
    return [replace(document, member=index in members) for index, document in enumerate(documents)]


def with_answers(model, processor, documents, cache):
    """What a deployed model would say: its whole greedy answer to each question."""
    qa_model = DocQAModel(model, processor, None, 16)
    store, answered = ResidualStore(qa_model, find_final_layers(model), cache), []
    for document in documents:
        examples = qa_model.encode(document)
        with frozen(model), eval_mode(model), store.open(examples) as path:
            questions = [TracedQuestion(example, []) for example in examples]
            guesses = [tuple(rows.argmax(dim=-1).tolist()) for rows in path.logits(questions)]
            said = path.answers(questions, guesses, whole=True)
        pairs = zip(document.questions, said, strict=True)
        answered.append(replace(document, questions=[replace(x, prediction=y) for x, y in pairs]))
    return answered


def run_arm(arm, model, processor, documents, options):
    if arm == "untuned":
        return audit(model, processor, documents, cache=options["cache"])
    with trained(model, processor, documents, **TARGETS.get(arm, TARGETS["overfitted"]), **options):
        if arm != "black box":
            return audit(model, processor, documents, **options)
        answered = with_answers(model, processor, documents, options["cache"])
    return audit(model, processor, answered, black_box=PROXY, **options)


def spread(values):
    values = list(values)
    return f"{statistics.fmean(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def report(results):
    def row(name, value):
        return [name, *(spread(map(value, results[arm])) for arm in ARMS)]

    def mean_over(member, value):
        return lambda result: statistics.fmean(
            value(x)
            for document in result.documents
            if document.member == member
            for x in document.probes
        )

    def cell(audits, name):
        has = name in audits[0].metrics
        return spread(result.metrics[name].auroc.value for result in audits) if has else "-"

    names = results["overfitted"][0].metrics
    rows = [[name, *(cell(results[arm], name) for arm in ARMS)] for name in names]
    print_tables([Table(("AUROC", *ARMS), rows, title="Mean (least-most) over the seeds")])
    rows = []
    for name in ("docmia", "docmia-signed", "loss-ta"):
        rows += [
            row(f"{name}: accuracy", lambda x, name=name: x.metrics[name].accuracy),
            row(
                "  TPR, FPR under 3%", lambda x, n=name: x.metrics[n].operating_points[1].tpr.value
            ),
        ]
    for member, group in ((True, "members"), (False, "non-members")):
        rows += [
            row(f"{group}: loss", mean_over(member, lambda x: x.trace.losses[0])),
            row("  exact answers", mean_over(member, lambda x: x.utilities[0] == 1)),
            row("  steps", mean_over(member, lambda x: x.trace.steps)),
        ]
    for tolerance in (0.03, 0.1, 0.3):
        rows.append(
            row(
                f"docmia-signed at tolerance {tolerance}",
                lambda x, t=tolerance: x.at_tolerance(t).metrics["docmia-signed"].auroc.value,
            )
        )
    print_tables([Table(("", *ARMS), rows)])
    shown = ("docmia", "docmia-signed", "loss-ta")
    rows = [
        [
            f"{arm}, seed {seed}",
            *(result.metrics[x].auroc for x in shown),
            f"{result.null.p_value:.2g}",
        ]
        for arm in ARMS
        for seed, result in enumerate(results[arm])
    ]
    print_tables([Table(("AUROC, with its 95% interval", *shown, "p of the best score"), rows)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/docmia-overfitted"), help="resumes")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="12 + 12 invoices, and one seed")
    arguments = parser.parse_args()
    lm.silence_logs()
    model, processor = open_checkpoint(MODEL).load(), load_processor(MODEL, one_tile=True)
    pages, results = invoices(24 if arguments.quick else 100), {arm: [] for arm in ARMS}
    for seed in range(1 if arguments.quick else arguments.seeds):
        options = {"seed": seed, "cache": arguments.out / "cache"}
        for arm in ARMS:
            path = arguments.out / f"{arm.replace(' ', '-')}-{len(pages)}-{seed}.json"
            if not path.exists():
                result = run_arm(arm, model, processor, split(pages, seed), options)
                (with_reference(result, results["untuned"][-1]) if arm in TARGETS else result).save(
                    path
                )
            results[arm].append(Audit.load(path))
            note(f"{arm}, seed {seed}: {results[arm][-1]}")
    report(results)


if __name__ == "__main__":
    main()
