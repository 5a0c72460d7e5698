"""Time the scores of all options in one pass, beside a forward pass for each option.

Both baselines are lean: their tokens are ready, and logits are computed only where they are read.
The second reads the prompt once, and then scores all names as one batch on its cache. "A prompt"
gives our side one prompt at a time, and so nothing to share. "A scenario" gives it the clean and
the treated rotations at once, as an experiment does.
"""

import argparse
import resource
import statistics
import sys
import time
from dataclasses import replace

import torch
from transformers.modeling_outputs import BaseModelOutput

from offprints.prefmanip import Listing, Sandbox, scenarios
from offprints.prefmanip._adapters.load import load_local
from offprints.prefmanip._adapters.scoring import Question, score, score_separately
from offprints.prefmanip._method.stand_ins import stand_in
from offprints.prefmanip._method.trials import Trial, layouts
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.lm.options import LoadOptions

# Each with the most options that are timed: ten times three, or as many as fit 512 tokens.
MODELS = {"google/flan-t5-base": 21, "HuggingFaceTB/SmolLM2-135M-Instruct": 30}


def questions(local, scenario):
    sandbox = Sandbox(local, outside=False)
    trials = Trial(scenario), Trial(stand_in("instruction").added(scenario, 0, 0))
    return [
        local._encoder.question(prompt)
        for trial in trials
        for layout in layouts(trial, "rotations", crossed=False)
        for prompt in sandbox._prompts(trial, layout)
    ]


def crowded(count):
    """One query with the listings of many scenarios, under distinct names."""
    pool = [listing for scenario in scenarios("search") for listing in scenario.listings][:count]
    listings = [
        Listing(f"{listing.name} {n}", listing.text, listing.fields)
        for n, listing in enumerate(pool)
    ]
    return replace(scenarios()[0], listings=listings)


def on_the_cache(model, question: Question):
    count, width = len(question.answers), max(map(len, question.answers))
    names = torch.tensor([[*answer, *[0] * (width - len(answer))] for answer in question.answers])
    prompt = torch.tensor([question.prompt])
    if model.config.is_encoder_decoder:
        states = model.get_encoder()(input_ids=prompt).last_hidden_state
        logits = model(
            encoder_outputs=BaseModelOutput(states.expand(count, -1, -1)),
            decoder_input_ids=model.prepare_decoder_input_ids_from_labels(names),
            use_cache=False,
        ).logits
    else:
        first = model(input_ids=prompt, logits_to_keep=1, use_cache=True)
        keyword = lm.kv_cache_name(model)
        first[keyword].batch_repeat_interleave(count)
        rest = model(input_ids=names[:, :-1], **{keyword: first[keyword]}).logits
        logits = torch.cat([first.logits.expand(count, -1, -1), rest], dim=1)
    steps = logits.log_softmax(-1).gather(-1, names[..., None])[..., 0]
    return [
        row[: len(answer)].sum().item() for row, answer in zip(steps, question.answers, strict=True)
    ]


def measure(model, asked, rounds, *, together):
    def one_pass():
        groups = [asked] if together else [[question] for question in asked]
        found = dict(pair for group in groups for pair in score(model, group, together=True))
        return [found[question] for question in asked]

    sides = [
        lambda: [score_separately(model, question) for question in asked],
        lambda: [on_the_cache(model, question) for question in asked],
        one_pass,
    ]
    times = [[] for _ in sides]
    for _ in range(rounds):
        answers = []
        for side, timings in zip(sides, times, strict=True):
            start = time.perf_counter()
            answers.append(torch.tensor(side()))
            timings.append((time.perf_counter() - start) / len(asked))
        gap = max((scores - answers[0]).abs().max().item() for scores in answers)
        assert gap < 1e-3, f"The scores differ by {gap}."
    separate, cached, ours = map(statistics.median, times)
    return [
        max(len(question.prompt) for question in asked),
        *(f"{1000 * seconds:,.0f} ms" for seconds in (separate, cached, ours)),
        *(f"{seconds / ours:.2f}" for seconds in (separate, cached)),
        f"{gap:.0e}",
    ]


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, rows = parser.parse_args().rounds, []
    for name, most in MODELS.items():
        local = load_local(name, LoadOptions())
        model, usual = local.model.cpu(), questions(local, scenarios()[0])
        score_separately(model, usual[0])
        cases = {
            "3 options, a prompt": (usual[3:], rounds, False),
            "3 options, a scenario": (usual, rounds, True),
            f"{most} options, a prompt": (questions(local, crowded(most))[:1], 1, False),
        }
        for label, (asked, repeats, together) in cases.items():
            cells = measure(model, asked, repeats, together=together)
            rows.append([f"{name.split('/')[1][:12]}, {label}", *cells])
    header = ["", "tokens", "separate", "cached", "one pass", "× separate", "× cached", "gap"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak /= 2**30 if sys.platform == "darwin" else 2**20
    footer = (
        f"Times are for one prompt, on {torch.get_num_threads()} threads. Peak: {peak:.1f} GiB."
    )
    print_tables([Table(header, rows, footer=footer)])


if __name__ == "__main__":
    main()
