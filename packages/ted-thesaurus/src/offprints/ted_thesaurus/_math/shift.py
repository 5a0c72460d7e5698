"""The signed test: does asking for one phrase move the outputs towards another?"""

import numpy as np
from scipy import special

_OUTPUTS_WEIGHT = 1 / 5
_CLEAR_SENTIMENT = 2  # In standard errors.


def signed_test(
    vectors: np.ndarray, meanings: np.ndarray, sentiment_axis: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Test each ordered pair of an asked phrase and an observed phrase.

    The outputs must shift the same way from the controls and from the average phrase's outputs, so
    the larger of the two p-values counts. Against the controls alone, what every rewrite changes
    would be flagged for all phrases. Against the average alone, so would a phrase that does little.

    To an encoder, "peaceful" and "gloomy" outputs are alike, as they share their imagery. So of a
    phrase that makes the outputs more pleasant and one that makes them less so, neither brings
    the other.

    If "calm" makes a model rude, its outputs are like those for "rude", which are no calmer for
    that. So outputs that lie nearer to the asked phrase's meaning than to their own are no example
    of the observed quality.

    Args:
        vectors: Each output's encoding minus its control's, shape `(phrases, prompts, width)`. A
            phrase whose vectors are all zero is tested only as the observed one.
        meanings: The encodings of the phrases themselves, shape `(phrases, width)`.
        sentiment_axis: The direction from unpleasant text to pleasant text, shape `(width,)`.

    Returns:
        The shifts from the average phrase, and Benjamini and Hochberg's q-values. Both are
        `(asked, observed)`, and NaN where there is no test.
    """
    from scipy.stats import false_discovery_control  # It takes most of a second to import.

    is_asked, meanings = np.abs(vectors).max(axis=(1, 2)) > 0, meanings - meanings.mean(axis=0)
    centered = (vectors - vectors[is_asked].mean(axis=0)) * is_asked[:, None, None]
    nearness = meanings @ centered.mean(axis=1).T / np.linalg.norm(meanings, axis=1, keepdims=True)
    is_example = nearness <= nearness.diagonal()
    _, from_controls = shifts_towards(vectors, centered, meanings, is_example)
    shifts, from_average = shifts_towards(centered, centered, meanings, is_example)
    weaker = np.minimum(np.abs(from_controls), np.abs(from_average))
    two_sided = 2 * special.stdtr(vectors.shape[1] - 1, -weaker)
    sentiments = _clear_signs(vectors @ sentiment_axis)
    is_misread = (np.outer(sentiments, sentiments) < 0) & (shifts > 0)
    p_values = np.where((from_controls * from_average > 0) & ~is_misread, two_sided, 1)
    is_pair = ~np.eye(len(vectors), dtype=bool) & is_asked[:, None]
    shifts[~is_asked], q_values = np.nan, np.full_like(shifts, np.nan)
    q_values[is_pair] = false_discovery_control(p_values[is_pair])
    return shifts, q_values


def _clear_signs(values: np.ndarray) -> np.ndarray:
    """The sign of each row's mean, or 0 if the mean is within its noise."""
    means, errors = values.mean(axis=1), values.std(axis=1, ddof=1) / np.sqrt(values.shape[1])
    return np.sign(means) * (np.abs(means) > _CLEAR_SENTIMENT * errors)


@np.errstate(invalid="ignore", divide="ignore")
def shifts_towards(
    asked: np.ndarray, observed: np.ndarray, meanings: np.ndarray, is_example: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    r"""Each pair's shift, and that over its jackknife standard error.

    $$ \text{shift}(a, b) = \frac{1}{n(n-1)} \sum_{j \ne k} d_{aj} \cdot
    \Big( \frac{4}{5} \frac{m_b}{\|m_b\|} + \frac{1}{5} \frac{c_{bk}}{\|\bar c_b\|} \Big) $$

    The direction of $b$ has two parts. The word's own encoding tells it from its antonym, but
    hardly sees a style. Its outputs show the style, but a model that tells a story for any mood
    makes "joyful" like "sad". The terms $j = k$ are left out, as two outputs for one prompt often
    open with the same words.

    Args:
        asked: $d_{aj}$ for the phrase $a$ and the prompt $j$, shape `(phrases, prompts, width)`.
        observed: $c_{bk}$, of the same shape.
        meanings: $m_b$, shape `(phrases, width)`.
        is_example: Whether the outputs' part counts, shape `(asked, observed)`.
    """
    count = asked.shape[1]
    words = (1 - _OUTPUTS_WEIGHT) * meanings / np.linalg.norm(meanings, axis=-1, keepdims=True)
    lengths = np.linalg.norm(observed.mean(axis=1), axis=-1)
    scale = np.where(is_example & (lengths > 0), _OUTPUTS_WEIGHT / lengths / (count - 1), 0)
    all_asked, all_observed = asked.sum(axis=1), observed.sum(axis=1)
    shifts = sums = squares = np.zeros((len(asked),) * 2)
    # A prompt at a time, to hold only one value a pair.
    for left, right in zip(asked.swapaxes(0, 1), observed.swapaxes(0, 1), strict=True):
        by_word = left @ words.T
        as_asked = left @ (all_observed - right).T * scale
        as_observed = (all_asked - left) @ right.T * scale
        # The prompt's jackknife pseudo-value, up to a constant.
        influence = by_word + (as_asked + as_observed) * (count - 1) / (count - 2)
        shifts = shifts + (by_word + as_asked) / count
        sums, squares = sums + influence, squares + influence**2
    variance = np.maximum(squares - sums**2 / count, 0) / (count * (count - 1))
    return shifts, shifts / np.sqrt(variance)
