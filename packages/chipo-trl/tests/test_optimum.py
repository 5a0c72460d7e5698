import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special

from offprints.chipo_trl import chipo_loss, iterative_chipo, optimal_policy, rerank

REFERENCE, REWARDS = np.array([0.5, 0.3, 0.2]), np.array([0, 0.5, 1])
PAYOFF = np.array([[0, 0.8, -0.4], [-0.8, 0, 0.6], [0.4, -0.6, 0]])
WINS = (1 + PAYOFF) / 2


def best_on_simplex(objective):
    return optimize.minimize(
        lambda policy: -objective(policy),
        REFERENCE,
        method="SLSQP",
        jac="3-point",
        bounds=[(1e-14, 1)] * 3,
        constraints={"type": "eq", "fun": lambda policy: policy.sum() - 1},
        options={"ftol": 1e-16},
    ).x


@pytest.mark.parametrize(
    ("alpha", "gamma", "expected"),
    [
        (1, 1, (0.326094, 0.334644, 0.339262)),
        (0, 1, (0.179000, 0.291944, 0.529056)),
        (0.25, 0.1, (0.001158, 0.087774, 0.911068)),
    ],
)
def test_gives_the_worked_values(alpha, gamma, expected):
    found = optimal_policy(REFERENCE, REWARDS, beta=0.5, alpha=alpha, gamma=gamma)
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("alpha", "gamma"), [(1, 1), (0.25, 0.1), (2, 3), (1, 0), (0, 2), (1e-9, 1)]
)
@pytest.mark.parametrize("beta", [0.3, 2])
def test_maximises_the_regularised_reward(beta, alpha, gamma):
    def objective(policy):
        power = REFERENCE @ (policy / REFERENCE) ** (1 + alpha) / (1 + alpha)
        return policy @ REWARDS - beta * (power + gamma * special.rel_entr(policy, REFERENCE).sum())

    found = optimal_policy(REFERENCE, REWARDS, beta=beta, alpha=alpha, gamma=gamma)
    assert found == pytest.approx(best_on_simplex(objective), abs=1e-6)


def test_minimises_the_population_loss_even_with_the_tightest_knee():
    chances = np.outer(REFERENCE, REFERENCE) * special.expit(REWARDS[:, None] - REWARDS)

    def fit(policy):
        logratios = torch.tensor(np.log(policy / REFERENCE))
        pairs = torch.meshgrid(logratios, logratios, indexing="ij")
        return -(chances * chipo_loss(*pairs, beta=0.2, reward_range=1).numpy()).sum()

    assert optimal_policy(REFERENCE, REWARDS, beta=0.2) == pytest.approx(
        best_on_simplex(fit), abs=1e-6
    )


@given(
    st.lists(st.tuples(st.floats(-25, 0), st.floats(-5, 5)), min_size=1, max_size=8),
    st.floats(-6, 2),
)
def test_is_a_distribution_whose_ratios_are_bounded(actions, log_beta):
    logits, rewards = np.array(actions).T
    reference, beta = special.softmax(logits), 10**log_beta
    policy = optimal_policy(reference, rewards, beta=beta)
    span = np.ptp(rewards) / beta
    assert policy.sum() == pytest.approx(1)
    assert (policy / reference <= (1 + span) * (1 + 1e-9)).all()
    assert (policy / reference >= np.exp(-span) * (1 - 1e-6) - 1e-290).all()
    assert optimal_policy(reference, rewards + 100, beta=beta) == pytest.approx(policy, abs=1e-6)


@pytest.mark.parametrize(
    ("n", "expected"),
    [(100, (0.0822, 0.0217, 0.2992, 0.0327)), (10_000, (0.00987, 0.00033, 0.5, 0.0012))],
)
def test_regret_on_the_papers_toy_problem(n, expected):
    reference = np.array([n, 1, 1, n - 2]) / (2 * n)

    def regret(beta, alpha):
        policy = optimal_policy(reference, [0.5, 0, 1, 0], beta=beta, alpha=alpha)
        return 0.5 - policy @ [0.5, 1, 0, 0]

    tuned = [min(regret(beta, alpha) for beta in np.logspace(-4, 1, 201)) for alpha in (0, 1)]
    fixed = [regret(n**-0.5, alpha) for alpha in (0, 1)]
    assert (*tuned, *fixed) == pytest.approx(expected, abs=5e-5)


def test_takes_batches_of_tensors_and_never_adds_support(device):
    reference = torch.tensor([[0.5, 0.3, 0.2], [0.6, 0.4, 0]], device=device)
    policy = optimal_policy(reference, REWARDS, beta=0.5)
    assert (policy.dtype, policy.device) == (reference.dtype, reference.device)
    assert policy[0].tolist() == pytest.approx(optimal_policy(REFERENCE, REWARDS, beta=0.5))
    assert policy[1].tolist() == pytest.approx([*optimal_policy([0.6, 0.4], [0, 0.5], beta=0.5), 0])


@pytest.mark.parametrize(
    ("reference", "rewards", "message"),
    [
        ([1, 2, 3], REWARDS, "probabilities"),
        ([1.5, -0.5, 0], REWARDS, "probabilities"),
        (REFERENCE, [0, np.nan, 1], r"rewards\[1\]"),
        (REFERENCE, [1], "3 actions"),
        ([], [], "shape"),
    ],
)
def test_bad_arrays_are_named(reference, rewards, message):
    with pytest.raises(ValueError, match=message):
        optimal_policy(reference, rewards, beta=1)


def test_reranking_runs_from_a_uniform_choice_to_best_of_n():
    greedy, timid = (rerank([0.2, 0.9, 0.5, 0.1], beta=beta, seed=0) for beta in (1e-4, 1e6))
    assert (greedy.choice, greedy.coverage, greedy.expected_reward) == pytest.approx((1, 4, 0.9))
    assert (timid.coverage, timid.expected_reward) == pytest.approx((1, 0.425), abs=1e-6)


def test_one_hacked_score_cannot_take_over_a_reranking():
    scores = np.append(np.linspace(0, 0.3, 999), 1)
    assert rerank(scores, beta=0.05).probabilities[-1] <= (1 + 1 / 0.05) / 1000
    assert rerank(scores, beta=0.05, alpha=0).probabilities[-1] > 0.99


def test_reranking_draws_from_its_probabilities():
    results = [rerank(REWARDS, beta=0.3, seed=seed) for seed in range(1000)]
    shares = np.bincount([result.choice for result in results]) / 1000
    assert shares == pytest.approx(results[0].probabilities, abs=0.05)
    assert rerank(REWARDS, beta=0.3, seed=7).choice == results[7].choice


def test_self_play_gives_the_worked_values():
    start, end = (
        iterative_chipo(REFERENCE, WINS, beta=0.01, eta=0.001, rounds=n) for n in (1, 2000)
    )
    assert end.iterates[1] == pytest.approx((0.503993, 0.295812, 0.200195), abs=1e-6)
    assert (start.duality_gap, end.duality_gap) == pytest.approx((0.32, 0.0446), abs=5e-5)
    assert end.policy == pytest.approx((1 / 3, 2 / 9, 4 / 9), abs=0.06)


def test_each_round_of_self_play_zeroes_the_papers_regression_loss():
    beta, eta = 0.3, 0.5
    *_, old, new = iterative_chipo(REFERENCE, WINS, beta=beta, eta=eta, rounds=4).iterates

    def gaps(values):
        return values[:, None] - values

    def margins(policy):
        return beta * gaps(policy / REFERENCE + np.log(policy / REFERENCE))

    assert (1 + 1 / eta) * margins(new) - margins(old) / eta == pytest.approx(gaps(PAYOFF @ old))


def test_self_play_against_sampled_rivals_closes_the_gap_from_counts():
    options = {"beta": 0.01, "eta": 0.001, "rounds": 2000}
    sampled = iterative_chipo(REFERENCE, 40 * WINS, opponent="sampled", seed=0, **options)
    assert sampled.duality_gap < 0.1
    assert sampled.iterates[1] != pytest.approx((0.503993, 0.295812, 0.200195), abs=1e-4)


def test_a_payoff_matrix_is_not_mistaken_for_wins():
    with pytest.raises(ValueError, match=r"\(1 \+ payoff\) / 2"):
        iterative_chipo(REFERENCE, PAYOFF, beta=1, eta=1, rounds=2)
