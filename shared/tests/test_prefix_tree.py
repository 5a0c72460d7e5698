"""A tree against plain passes, and the check that keeps it from models that would misread it."""

import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from offprints.shared.lm import prefix_tree
from offprints.shared.lm.prefix_tree import PrefixTree, is_exact, tree_limits, tree_obstacle
from testkit.tiny import ARCHITECTURES, tiny_model

NO_TREE = {"bloom": "ALiBi", "lfm2": "special layers"}
SEQUENCES = [[3, 4, 5, 6], [3, 4, 7, 8, 9], [3, 4], [10, 4, 5]]


def tree_error(model, sequences):
    tree = PrefixTree()
    paths = [tree.add(sequence) for sequence in sequences]
    logits = model(**tree.inputs(model.dtype, model.device), use_cache=False).logits[0]
    return max(
        (logits[path] - model(torch.tensor([sequence], device=model.device)).logits[0]).abs().max()
        for path, sequence in zip(paths, sequences, strict=True)
    )


@given(st.lists(st.lists(st.integers(0, 2), max_size=6), min_size=1, max_size=7), st.integers(0, 4))
def test_each_node_sees_its_own_prefix_and_each_prefix_stands_once(sequences, start):
    tree = PrefixTree()
    paths = [tree.add(sequence) for sequence in sequences]
    prefixes = {tuple(tokens[: n + 1]) for tokens in sequences for n in range(len(tokens))}
    assert len(tree) == len(prefixes)
    visible = tree.visibility()
    for sequence, path in zip(sequences, paths, strict=True):
        assert tree.find([*sequence, 9]) == path
        for position, node in enumerate(path):
            assert visible[node].nonzero()[:, 0].tolist() == path[: position + 1]
            assert (tree.tokens[node], tree.positions[node]) == (sequence[position], position)
    assert tree.visibility(start=start).equal(visible[start:])


def test_a_sequence_continues_after_a_node_and_roots_share_nothing():
    tree = PrefixTree()
    assert tree.add([5, 6]) == [0, 1]
    assert tree.add([6, 7], after=0) == [1, 2]
    assert tree.add([5], after=-2) == [3]
    assert tree.positions == [0, 1, 2, 0]
    assert tree.visibility()[3].tolist() == [False, False, False, True]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_tree_is_exact_or_the_obstacle_is_named(name, device):
    model = tiny_model(name).to(device)
    if name in NO_TREE:
        assert NO_TREE[name] in tree_obstacle(model)
    else:
        assert tree_obstacle(model) is None
        assert tree_error(model, SEQUENCES) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("ignored", [None, "attention_mask", "position_ids"])
def test_the_trial_catches_a_model_that_ignores_mask_or_positions(ignored, dtype):
    model = tiny_model().to(dtype)
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {k: v for k, v in kwargs.items() if k != ignored}),
        with_kwargs=True,
    )
    assert (tree_obstacle(model) is None) == (ignored is None)


@pytest.mark.parametrize("name", NO_TREE)
def test_the_trial_alone_catches_the_known_obstacles(name, monkeypatch):
    monkeypatch.setattr(prefix_tree, "_known_obstacle", lambda _: None)
    assert "does not follow" in tree_obstacle(tiny_model(name))


def test_an_error_that_half_precision_would_excuse_fails_if_a_wrong_layout_has_it_too():
    expected = torch.linspace(-20, 0, 100)
    assert is_exact(expected + 0.02, expected, torch.bfloat16, controls=lambda: [expected + 0.4])
    assert not is_exact(expected + 0.4, expected, torch.bfloat16, controls=lambda: [expected + 0.4])
    assert not is_exact(expected + 0.02, expected, torch.float32)
    assert not is_exact(expected * torch.nan, expected, torch.bfloat16)


def test_longrope_is_exact_up_to_its_limit_and_not_beyond():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    rope |= {"original_max_position_embeddings": 6, "rope_theta": 100.0, "factor": 4.0}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=24)
    assert (tree_limits(model).sequence, tree_limits(model).row) == (6, 24)
    assert tree_obstacle(model) is None
    assert tree_error(model, [[3, 4, 5], [6] * 6]) < 1e-4
    assert tree_error(model, [[3, 4, 5], [6] * 7]) > 1e-2


def test_a_window_limits_a_sequence_but_gpt_neos_limits_the_row():
    gemma = tiny_model("gemma-short-window")
    assert tree_limits(gemma).sequence == 6
    assert tree_error(gemma, [[3] * 6, [4, 5, 6, 7, 8, 9]]) < 1e-4
    assert tree_error(gemma, [[3], [4, 5, 6, 7, 8, 9, 10]]) > 1e-3
    assert tree_limits(tiny_model("gpt-neo")).row == 40
    assert tree_limits(tiny_model()).rotary == sys.maxsize
