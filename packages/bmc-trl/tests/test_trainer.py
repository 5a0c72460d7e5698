import gc
import math
import weakref
from functools import partial

import pytest
import torch
from datasets import Dataset
from trl import TrlParser

from offprints.bmc_trl import BMCConfig, BMCTrainer, diff_masks
from testkit.parity import trained_adapter
from testkit.tiny import tiny_model, tiny_pairs, tiny_tokenizer
from testkit.training import assert_same, build, trained

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

DELTA = 60  # The tiny models have 44 tokens, so some 1/π are below this cap and some above.
PAIRS = [
    {"prompt": "what is it:", "chosen": "a red cat", "rejected": "a big red dog"},
    {"prompt": "who:", "chosen": "it is me", "rejected": "it is"},
    {"prompt": "say a number:", "chosen": "42", "rejected": "41 or 43"},
    {"prompt": "and then:", "chosen": "no more", "rejected": "so much more"},
]


@pytest.fixture
def bmc(tmp_path):
    def make(model=None, **options):
        return build(
            BMCTrainer, BMCConfig, tiny_model() if model is None else model, tmp_path, **options
        )

    return make


def answers_by_hand(row, policy, reference, *, keep=slice(None), aligner="levenshtein", never=""):
    """For each side, a list of (log π, log π_ref, marked), from one sequence's full logits."""
    encode = tiny_tokenizer().encode
    prompt, answers = (
        encode(row["prompt"]),
        [encode(f"{row[s]}<eos>") for s in ("chosen", "rejected")],
    )
    sides = []
    for answer, mask in zip(answers, diff_masks(*answers, aligner=aligner), strict=True):
        ids, marks = (prompt + answer)[keep], ([None] * len(prompt) + mask)[keep]
        logps = [
            m(torch.tensor([ids])).logits[0].double().log_softmax(-1) for m in (policy, reference)
        ]
        sides.append(
            [
                (
                    *(table[t - 1, ids[t]] for table in logps),
                    marks[t] and ids[t] not in encode(never),
                )
                for t in range(1, len(ids))
                if marks[t] is not None
            ]
        )
    return sides


def weight(logp, marked):
    return 1 + min(1 / math.exp(logp.item()), DELTA) if marked else 1


def score(side):
    return sum(weight(p, marked) * (p - q) for p, q, marked in side)


def damped(side, length):
    return score(side[:length]) + 0.3 * score(side[length:])


def mean(side):
    return sum(weight(p, marked) * p for p, _, marked in side) / len(side)


def own_weights(side):
    return sum(weight(p, marked) * p - weight(q, marked) * q for p, q, marked in side)


def constant(side):
    return sum((1 + DELTA * marked) * (p - q) for p, q, marked in side)


def logistic(margin):
    return -torch.sigmoid(margin).log()


def odds_loss(w, r):
    odds = [mean(side).exp() / (1 - mean(side).exp()) for side in (w, r)]
    return 0.002 * logistic((odds[0] / odds[1]).log())


def nll(sides):
    return -sum(p for side in sides for p, _, _ in side) / sum(map(len, sides))


def dpo(w, r, _):
    return logistic(0.002 * (score(w) - score(r)))


# Name -> (options, how the tokens are found, a pair's loss from both sides and all chosen sides).
CASES = {
    "sigmoid": ({}, {}, dpo),
    "slow path": ({"fast_path": False}, {}, dpo),
    "cached reference": ({"precompute_ref_log_probs": True}, {}, dpo),
    "cut at the end": ({"max_length": 15}, {"keep": slice(15)}, dpo),
    "cut at the start, cached": (
        {"max_length": 9, "truncation_mode": "keep_end", "precompute_ref_log_probs": True},
        {"keep": slice(-9, None)},
        dpo,
    ),
    "difflib": ({"aligner": "difflib"}, {"aligner": "difflib"}, dpo),
    "stop words": ({"stop_words": "skip"}, {"never": "adimosty"}, dpo),
    "the reference's own weights": (
        {"reference_weights": "reference"},
        {},
        lambda w, r, _: logistic(0.002 * (own_weights(w) - own_weights(r))),
    ),
    "constant": (
        {"weighting": "constant"},
        {},
        lambda w, r, _: logistic(0.002 * (constant(w) - constant(r))),
    ),
    "rdpo": (
        {"loss_type": "rdpo", "length_penalty": -0.3},
        {},
        lambda w, r, _: logistic(0.002 * (score(w) - score(r)) - 0.3 * (len(w) - len(r))),
    ),
    "ipo": (
        {"loss_type": "ipo", "beta": 1, "loss_weights": [1e-4]},
        {},
        lambda w, r, _: 1e-4 * (score(w) / len(w) - score(r) / len(r) - 0.5) ** 2,
    ),
    "simpo": (
        {"loss_type": "simpo", "simpo_gamma": 0.3},
        {},
        lambda w, r, _: logistic(0.002 * (mean(w) - mean(r)) - 0.3),
    ),
    "orpo": ({"loss_type": "orpo"}, {}, lambda w, r, chosen: nll(chosen) + odds_loss(w, r)),
    "orpo by pair": (
        {"loss_type": "orpo", "orpo_nll": "pair"},
        {},
        lambda w, r, _: nll([w]) + odds_loss(w, r),
    ),
    "sigmoid and sft": (
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [2, 0.3]},
        {},
        lambda w, r, chosen: 2 * dpo(w, r, chosen) + 0.3 * nll(chosen),
    ),
    "losses with and without a reference": (
        {"loss_type": ["simpo", "hinge", "bco_pair"], "loss_weights": [3, 0.5, 2]},
        {},
        lambda w, r, _: (
            3 * logistic(0.002 * (mean(w) - mean(r)) - 0.5)
            + 0.5 * torch.relu(1 - 0.002 * (score(w) - score(r)))
            + 2 * (logistic(0.002 * score(w)) + logistic(-0.002 * score(r)))
        ),
    ),
    "ld_alpha": (
        {"ld_alpha": 0.3},
        {},
        lambda w, r, _: logistic(0.002 * (damped(w, len(r)) - damped(r, len(w)))),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_follows_the_gradient_of_the_formula(bmc, case, device):
    options, finding, loss_of = CASES[case]
    rows = [*PAIRS, {"prompt": "order:", "chosen": "abefg", "rejected": "xyzab"}]
    policy, reference = tiny_model(), tiny_model(seed=1)
    pairs = [answers_by_hand(row, policy, reference, **finding) for row in rows]
    loss = sum(loss_of(*pair, [chosen for chosen, _ in pairs]) for pair in pairs) / len(pairs)
    loss.backward()
    expected = {name: (w - 0.2 * w.grad).detach() for name, w in policy.named_parameters()}
    gains = {weight(p, marked) for pair in pairs for side in pair for p, _, marked in side}
    assert {1, 1 + DELTA} < gains

    given = {} if options.get("loss_type") in ("orpo", "simpo") else {"ref_model": reference}
    settings = {"beta": 0.002, "delta": DELTA, "per_device_train_batch_size": 5, **options}
    trainer = bmc(data=rows, given=given, max_steps=1, use_cpu=device == "cpu", **settings)
    assert_same(trained(trainer), expected)
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"aligner": "difflib"},
        {"loss_type": "ipo"},
        {"loss_type": "rdpo"},
        {"loss_type": "simpo"},
        {"loss_type": "orpo", "orpo_nll": "pair"},
    ],
)
def test_a_pairs_marks_and_loss_ignore_padding_and_batch_mates(bmc, options):
    rows = [PAIRS[0], *tiny_pairs(2, answer=(250, 300))]
    given = (
        {}
        if "simpo" in options.values() or "orpo_nll" in options
        else {"ref_model": tiny_model(seed=1)}
    )

    def first_pair(count, **more):
        trainer = bmc(data=rows, given=given, **options, **more)
        batch = trainer.data_collator(trainer.train_dataset.to_list()[:count])
        losses = trainer.pair_loss(trainer.score_policy(trainer.model, batch), batch).losses
        return [batch["marks"][row].nonzero().tolist() for row in (0, count)], losses[0].item()

    marks, loss = first_pair(1)
    assert all(marks)
    assert first_pair(3, pad_to_multiple_of=512) == (marks, pytest.approx(loss, rel=1e-4))


def test_evaluation_logs_the_weighted_rewards_and_the_weights(bmc):
    reference = tiny_model(seed=1)
    pairs = [answers_by_hand(row, tiny_model(), reference) for row in PAIRS]
    weights = [weight(p, marked) for pair in pairs for side in pair for p, _, marked in side]
    marked = sum(value > 1 for value in weights)
    expected = {
        "rewards/chosen": 0.1 * sum(score(chosen) for chosen, _ in pairs).item() / 4,
        "weights/mean_weight": sum(weights) / len(weights),
        "weights/marked_share": marked / len(weights),
        "weights/capped_share": weights.count(1 + DELTA) / marked,
    }
    given = {"ref_model": reference, "eval_dataset": Dataset.from_list(PAIRS)}
    logs = bmc(given=given, delta=DELTA).evaluate()
    assert {name: logs[f"eval_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("make", [tiny_model, trained_adapter])
def test_the_cache_replaces_the_reference_and_changes_nothing(bmc, make, monkeypatch):
    expected = trained(bmc(make()))
    trainer = bmc(make(), precompute_ref_log_probs=True)
    monkeypatch.setattr(trainer, "score_reference", None)
    assert_same(trained(trainer), expected)
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_sums_cached_for_dpo_are_not_mistaken_for_that_cache(bmc):
    rows = [{**row, "ref_chosen_logps": -1.0, "ref_rejected_logps": -9.0} for row in tiny_pairs()]
    assert_same(trained(bmc(data=rows, precompute_ref_log_probs=True)), trained(bmc()))


@pytest.mark.parametrize(("seed", "options"), [(1, {}), (0, {"max_length": 16})])
def test_a_cache_of_another_reference_or_length_is_computed_anew(bmc, seed, options):
    cached = bmc(precompute_ref_log_probs=True).train_dataset
    reused = bmc(tiny_model(seed=seed), data=cached, precompute_ref_log_probs=True, **options)
    assert_same(trained(reused), trained(bmc(tiny_model(seed=seed), **options)))


def test_a_cache_of_the_same_reference_is_reused(bmc, monkeypatch):
    cached = bmc(data=tiny_pairs(40), precompute_ref_log_probs=True).train_dataset
    scored, score = [], BMCTrainer.score_reference

    def counted(trainer, batch):
        scored.append(len(batch["input_ids"]) // 2)
        return score(trainer, batch)

    monkeypatch.setattr(BMCTrainer, "score_reference", counted)
    bmc(data=cached, precompute_ref_log_probs=True)
    assert sum(scored) == 8


def test_a_stream_is_marked_as_a_table_is(bmc):
    options = {"per_device_train_batch_size": 12, "max_steps": 2}
    stream = Dataset.from_list(tiny_pairs()).to_iterable_dataset()
    assert_same(trained(bmc(data=stream, **options)), trained(bmc(**options)))


def test_a_data_set_of_tensors_trains_as_one_of_lists(bmc):
    tensors = Dataset.from_list(tiny_pairs()).with_format("torch")
    assert_same(trained(bmc(data=tensors, stop_words="skip")), trained(bmc(stop_words="skip")))


def test_the_diff_is_made_once_however_many_epochs(bmc, monkeypatch):
    trainer = bmc(max_steps=7)
    monkeypatch.setattr("offprints.bmc_trl._adapters.columns.diff_masks", None)
    trainer.train()
    assert trainer.state.epoch > 2


@pytest.mark.parametrize("precompute", [False, True])
@pytest.mark.parametrize("make", [tiny_model, partial(tiny_model, "mixtral"), trained_adapter])
def test_resuming_ends_with_the_same_weights(bmc, tmp_path, make, precompute):
    options = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 4}
    options["precompute_ref_log_probs"] = precompute
    whole = trained(bmc(make(), save_strategy="steps", save_steps=2, **options))
    checkpoint = str(tmp_path / "checkpoint-2")
    assert_same(trained(bmc(make(), **options), resume_from_checkpoint=checkpoint), whole)


@pytest.mark.parametrize("loss_type", ["orpo", "simpo"])
def test_a_loss_without_a_reference_keeps_none_and_takes_none(bmc, loss_type, monkeypatch):
    copies = []

    def watched_copy(_):
        model = tiny_model()
        copies.append(weakref.ref(model))
        return model

    monkeypatch.setattr("offprints.shared.trainer.pair_trainer.frozen_copy", watched_copy)
    trainer = bmc(loss_type=loss_type)
    trainer.train()
    gc.collect()
    assert [copy() for copy in copies] == [None]
    with pytest.raises(ValueError, match="no `ref_model`"):
        bmc(loss_type=loss_type, given={"ref_model": tiny_model()})


@pytest.mark.parametrize("loss_type", [["orpo"], ["sigmoid", "sft"]])
def test_an_update_is_the_same_for_any_split_of_its_batch(bmc, loss_type):
    rows = [tiny_pairs(1, seed=n, answer=(n, n))[0] for n in (2, 3, 30, 60)]

    def update(size):
        split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size}
        return trained(bmc(data=rows, loss_type=loss_type, max_steps=1, **split))

    whole = update(4)
    assert_same(update(2), whole)
    assert_same(update(1), whole)


@pytest.mark.parametrize("loss_type", ["orpo", "simpo"])
def test_a_loss_without_a_reference_stops_at_its_budget(bmc, loss_type):
    options = {"loss_type": loss_type, "learning_rate": 0.05, "beta": 1}
    watched = bmc(max_kl=math.inf, kl_steps=1, max_steps=6, **options)
    assert_same(trained(watched), trained(bmc(max_steps=6, **options)))
    kls = [log["kl"] for log in watched.state.log_history if "kl" in log]
    within = kls.index(max(kls))  # The steps before the highest KL.
    assert within > 0

    budget = (max(kls[:within]) + max(kls)) / 2
    stopped = bmc(max_kl=budget, kl_steps=1, max_steps=6, **options)
    assert_same(trained(stopped), trained(bmc(max_steps=within, **options)))
    assert stopped.state.global_step == within + 1


def test_the_model_card_cites_the_paper(bmc, tmp_path):
    bmc().create_model_card(model_name="mine")
    card = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert "trained with BMC" in card
    assert "2408.07471" in card


def test_trls_own_parser_reads_the_options():
    flags = "--output_dir x --use_cpu --bf16 false --delta 3 --loss_type rdpo --length_penalty -0.1"
    (config,) = TrlParser(BMCConfig).parse_args_and_config(flags.split())
    assert (config.delta, config.loss_type, config.length_penalty) == (3, ["rdpo"], -0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "aot"},
        {"loss_type": ["sigmoid", "cpo"]},
        {"loss_type": []},
        {"delta": -1},
        {"delta": math.inf},
        {"beta": 0},
        {"aligner": "myers"},
        {"stop_words": True},
        {"simpo_gamma": 1.0},
        {"length_penalty": 0.0},
        {"length_penalty": math.nan, "loss_type": "rdpo"},
        {"label_smoothing": 0.1, "loss_type": "ipo"},
        {"precompute_ref_log_probs": True, "loss_type": "simpo"},
        {"sync_ref_model": True, "loss_type": "orpo"},
        {"reference_weights": "reference", "loss_type": "orpo"},
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}"):
        BMCConfig("unused", use_cpu=True, bf16=False, **options)
