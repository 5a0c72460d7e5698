"""One invoice on SmolVLM-256M: the cached path beside a plain loop, after checking that they agree.

No package offers the method, so the peer is the loop that the paper describes: at each pass, the
whole model generates an answer and computes the loss. It is tuned: only the traced layer has a
gradient, generation uses its key-value cache, and the model is never copied.
"""

import argparse
import resource
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from offprints.docmia import Question, Settings, invoices
from offprints.docmia._adapters.load import load_processor, open_checkpoint
from offprints.docmia._adapters.local_model import DocQAModel
from offprints.docmia._cli.demo import MODEL
from offprints.docmia._method.prober import Prober
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables


def timed(prober, document):
    start = time.perf_counter()
    probes = prober(document)
    seconds = time.perf_counter() - start
    return probes, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def disagreement(cached, plain):
    """The largest gaps in a loss and in a distance. Steps and answers must be the same."""
    losses, distances = [], []
    for ours, theirs in zip(cached, plain, strict=True):
        assert (ours.trace.steps, ours.utilities) == (theirs.trace.steps, theirs.utilities)
        losses += [abs(x - y) for x, y in zip(ours.trace.losses, theirs.trace.losses, strict=True)]
        distances.append(abs(ours.trace.distance - theirs.trace.distance))
    assert max(losses) < 1e-3 and max(distances) < 1e-3, (losses, distances)
    return max(losses), max(distances)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tolerance", type=float, default=1e-4, help="the paper's, by default")
    arguments = parser.parse_args()
    lm.silence_logs()
    qa_model = DocQAModel(
        open_checkpoint(MODEL).load(), load_processor(MODEL, one_tile=True), None, 64
    )
    page, other = invoices(2)
    usual, fine = Settings(), Settings(tolerance=arguments.tolerance)
    Prober(qa_model, usual, None)(other)  # Warms up what both sides use.
    many = [Question(f"{n}. {x.text}", x.answers) for n in range(10) for x in page.questions]

    with TemporaryDirectory() as folder:
        cached = timed(Prober(qa_model, usual, Path(folder)), page)
        again = timed(Prober(qa_model, replace(usual, seed=1), Path(folder)), page)
    longer = timed(Prober(qa_model, fine, None), page)
    wide = timed(Prober(qa_model, usual, None), replace(page, questions=many))
    # The plain loop runs once. Its passes up to the usual tolerance are timed on the way.
    plain, clock, logits = Prober(qa_model, fine, None, plain=True), [], qa_model.logits
    qa_model.logits = lambda example: clock.append(time.perf_counter()) or logits(example)
    slow = timed(plain, page)
    passes = iter(y - x for x, y in zip(clock, [*clock[1:], time.perf_counter()], strict=True))
    cut, seconds = [probe.at_tolerance(usual.tolerance) for probe in slow[0]], 0.0
    for whole, part in zip(slow[0], cut, strict=True):
        seconds += sum([next(passes) for _ in whole.utilities][: len(part.utilities)])
    gaps = map(max, disagreement(cached[0], cut), disagreement(longer[0], slow[0]))

    def row(name, run, peer=None):
        probes, took, memory = run
        count = sum(len(probe.utilities) for probe in probes)
        return [name, count, f"{took:.1f}", f"{peer / took:.0f}" if peer else "", f"{memory:.1f}"]

    header = ("One document", "Passes", "Seconds", "Times as fast", "Peak GiB so far")
    rows = [
        row(f"cached, tolerance {usual.tolerance}", cached, seconds),
        row("  with its residuals on disk", again, seconds),
        row(f"cached, tolerance {fine.tolerance}", longer, slow[1]),
        row("cached, 40 questions", wide),
        row(f"plain, tolerance {usual.tolerance}", (cut, seconds, slow[2])),
        row(f"plain, tolerance {fine.tolerance}", slow),
    ]
    footer = "Steps and ANLS are equal. Losses agree within {:.0e}, distances {:.0e}.".format(*gaps)
    print_tables([Table(header, rows, footer=footer)])


if __name__ == "__main__":
    main()
