"""Time an audit beside a plain loop, and a second model's audit from the bank.

There is no reference code, so the peer makes one call of `generate`, and one of the reward model,
at a time. Models are loaded before the clock starts. --data is a file of comparisons.
"""

import argparse
import json
import resource
import tempfile
import time
import warnings
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification

from offprints.rm_contrast import Bank, LocalRewriter, RewardModel, Rules, explain
from offprints.rm_contrast._method.prompts import rewrite_message
from offprints.shared import lm

FIRST = "cross-encoder/ms-marco-MiniLM-L6-v2"
SECOND = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SIDES = ("chosen", "rejected")
MAX_TOKENS = 64


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def peak():
    return f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB"


def plain_reward(name):
    model = AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = lm.load_tokenizer(name)

    @torch.no_grad()
    def reward(prompts, responses):
        texts = (
            tokenizer(*text, return_tensors="pt") for text in zip(prompts, responses, strict=True)
        )
        return [model(**text).logits.item() for text in texts]

    return reward


def plain_rewriter(model, tokenizer):
    def rewrite(request):
        message = rewrite_message(request, "one-step", [], show_scores=False)
        turns = [{"role": "user", "content": message}]
        prompt = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=MAX_TOKENS, do_sample=False)[0]
        text = tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        return text if tokens[-1] == tokenizer.eos_token_id else None

    return lambda requests: [rewrite(request) for request in requests]


def check_same(ours, theirs):
    """The loop knows no echoes, so those are passed over."""
    for a, b in zip(ours.rewrites, theirs.rewrites, strict=True):
        assert a.valid == b.valid or a.status == "echo", (a, b)
        assert not a.valid or (a.text == b.text and abs(a.score - b.score) < 1e-3), (a, b)


def time_large(rows, folder):
    def words(prompts, responses):
        return [len(response) for response in responses]

    for count in (30, 300):
        many = [{**rows[n % len(rows)], "prompt": f"Question {n}"} for n in range(count)]
        path = folder / f"{count}.jsonl"
        explain(words, many, rewriter=Bank(path, Rules()))
        _, seconds = timed(
            lambda many=many, path=path: explain(words, many, rewriter=Bank(path)).effects
        )
        size = path.stat().st_size / 2**20
        print(f"{count} comparisons, a free reward: {seconds:.2f} s, bank {size:.1f} MiB, {peak()}")


def time_scoring(rows, ours, loop):
    (a, fast), (b, slow) = (timed(explain, x, rows, rewriter=Rules()) for x in (ours, loop))
    check_same(a, b)
    print(
        f"Rules, {len(rows)} comparisons: {fast:.1f} s, loop {slow:.1f} s: {slow / fast:.2f} times"
    )


def time_rewriting(rows, ours, loop, writer, folder):
    model, tokenizer = lm.load_causal_lm(writer), lm.load_tokenizer(writer)
    rewriter = LocalRewriter(model, tokenizer, mode="one-step", max_new_tokens=MAX_TOKENS)
    path, second = folder / "written.jsonl", RewardModel(SECOND, frame="response")
    one_way = Bank(path, rewriter, both_ways=False)
    a, fast = timed(explain, ours, rows, rewriter=one_way)
    b, slow = timed(explain, loop, rows, rewriter=plain_rewriter(model, tokenizer))
    check_same(a, b)
    print(f"{writer}, {len(a.rewrites)} rewrites ({sum(a.invalid.values())} invalid): ", end="")
    print(f"{fast:.1f} s, loop {slow:.1f} s: {slow / fast:.2f} times")

    path = folder / "both-ways.jsonl"  # A new one, as failed replies would be asked for twice.
    _, both = timed(explain, ours, rows, rewriter=Bank(path, rewriter))
    print(f"The first model, filling the bank both ways: {both:.1f} s")
    for reward in (RewardModel(FIRST), second):
        reward(["Warm"], ["up"])
        _, again = timed(lambda reward=reward: explain(reward, rows, rewriter=Bank(path)))
        ratios = f"{both / again:.0f} times as fast, or {fast / again:.0f} times one way"
        print(f"{reward.name} from the bank: {again:.2f} s: {ratios}")
    print(peak())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rewriter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scored", type=int, default=10, help="comparisons for the rules")
    parser.add_argument("--written", type=int, default=1, help="comparisons for the chat model")
    options = parser.parse_args()
    lm.silence_logs()
    warnings.simplefilter("ignore")

    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    short = [row for row in rows if all(10 <= len(row[side].split()) <= 25 for side in SIDES)]
    print(f"{torch.get_num_threads()} threads, {peak()} after imports")
    with tempfile.TemporaryDirectory() as folder:
        time_large(rows, Path(folder))
        ours, loop = RewardModel(FIRST), plain_reward(FIRST)
        for reward in (ours, loop):
            reward(["Warm"], ["up"])
        time_scoring(rows[: options.scored], ours, loop)
        time_rewriting(short[: options.written], ours, loop, options.rewriter, Path(folder))


if __name__ == "__main__":
    main()
