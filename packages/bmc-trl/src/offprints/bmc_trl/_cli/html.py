"""The HTML view of pairs, with their marked tokens and weights."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from offprints.shared.io.html import write_page
from offprints.shared.io.pair_reader import ORIGIN

from .._adapters.columns import SIDES, Row
from .._adapters.inspection import ScoredPair, Token

_BROKEN = "\N{REPLACEMENT CHARACTER}"


def write_pairs_page(
    pairs: Sequence[ScoredPair],
    rows: Sequence[Row],
    tokenizer: Any,
    path: Path,
    *,
    delta: float,
    **heading: object,
) -> None:
    """Save the page. `heading` holds its `title`, `statistics` and `advice`."""
    shown = []
    for pair in pairs:
        row, view = rows[pair.row], {}
        for side in SIDES:
            groups = _decode_tokens(getattr(pair, side), row["prompt_ids"], tokenizer)
            view[side] = [_token_view(text, tokens, delta) for text, tokens in groups]
        place = row.get(ORIGIN) or f"Row {pair.row}"
        prompt = _decode(tokenizer, row["prompt_ids"])
        shown.append({**view, "place": place, "prompt": prompt, "summary": _summary(pair, row)})
    template = (files("offprints.bmc_trl._cli") / "templates" / "pairs.html").read_text(
        encoding="utf-8"
    )
    write_page(path, template, pairs=shown, **heading)


def _decode_tokens(
    tokens: Sequence[Token], prompt: list[int], tokenizer: Any
) -> Iterator[tuple[str, list[Token]]]:
    """The text of each token, or of the few that spell one character between them.

    A token is decoded after its neighbours, without which some tokenizers drop its space.
    """
    context, group = prompt[-4:], []
    for position, token in enumerate(tokens, 1):
        group.append(token)
        ids = [member.id for member in group]
        text = _decode(tokenizer, context + ids)[len(_decode(tokenizer, context)) :]
        if not text.endswith(_BROKEN) or len(group) == 8 or position == len(tokens):
            yield text, group
            context, group = ids, []


def _decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _token_view(text: str, tokens: Sequence[Token], delta: float) -> dict[str, object]:
    """A piece of text with its tooltip and, if it is marked, an opacity for its weight."""
    numbers = "\n".join(
        f"λ {token.weight:.2f}, log π {token.logp:.2f}"
        + ("" if token.reward is None else f", reward {token.reward:+.3f}")
        for token in tokens
    )
    shade = None
    if gains := [token.weight - 1 for token in tokens if token.marked]:
        shade = round(0.08 + 0.32 * (max(gains) / delta if delta else 0), 2)
    return {"text": text, "numbers": numbers, "shade": shade}


def _summary(pair: ScoredPair, row: Row) -> str:
    tokens = pair.chosen + pair.rejected
    parts = [f"{sum(token.marked for token in tokens)} of {len(tokens)} tokens marked"]
    if cut := len(row["chosen_ids"]) + len(row["rejected_ids"]) - len(tokens):
        parts.append(f"{cut} more cut off by max_length")
    if tokens[0].reward is not None:
        chosen, rejected = (
            sum(t.reward or 0 for t in side) for side in (pair.chosen, pair.rejected)
        )
        parts.append(f"margin {chosen - rejected:+.3f}")
    return "; ".join(parts)
