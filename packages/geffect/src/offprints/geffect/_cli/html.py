"""The HTML reports: a preview's layer map and token heat map, and an evaluation's answers."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared.cli.report import Table
from offprints.shared.io.html import write_page

from .._math.objective import REGULARISERS
from .._math.tofu import Scores
from .._method.rows import Row

if TYPE_CHECKING:
    from .commands import Preview

_SIDES = {"forget": "On the rows to forget", "retain": "On the kept rows"}

_PREVIEW = """{% extends "layout.html" %}
{% block style %}
  .text td, .text th { text-align: left; vertical-align: top; }
  .text span { white-space: pre-wrap; }
  .wide { overflow-x: auto; margin-bottom: 1rem; }
  .map td { padding: 0; min-width: 1.1rem; border: 1px solid #fff; }
  .map td:first-child { max-width: 20rem; padding-right: 0.6rem; overflow: hidden;
    text-overflow: ellipsis; white-space: nowrap; font-size: 13px; }
  .map th { padding: 0.3rem 0; border: 0; font: 11px system-ui; vertical-align: bottom; }
  .map th span { writing-mode: vertical-rl; rotate: 180deg; white-space: nowrap; }
  .map th:first-child { min-width: 12rem; font: bold 14px system-ui, sans-serif; }
  summary { cursor: pointer; font-weight: bold; margin-top: 0.5rem; }
{% endblock %}
{% block body %}
{{ table(overview.header, overview.rows) }}
<p class="quiet">{{ overview.footer }}</p>
<p>Below, <span style="{{ shade(-1, 1) }}">orange</span> raises an NLL, and
<span style="{{ shade(1, 1) }}">blue</span> lowers it. Each map has its own scale, and a cell or
token shows its value when pointed at.</p>

<h2>{{ focus.objective }}, by example and layer</h2>
{% for side, heading in sides.items() %}
{% set all = largest(focus.layers.values(), side) %}
{% set one = largest(cells, side) %}
<div class="wide"><table class="map">
  <tr><th>{{ heading }}</th>
    {% for name in focus.layers %}<th><span>{{ name }}</span></th>{% endfor %}</tr>
  {% for part in (focus,) + focus.examples %}
  <tr><td>{% if loop.first %}<b>All the examples</b>{% else %}{{ part.question }}{% endif %}</td>
    {% set scale = all if loop.first else one %}
    {% for pair in part.layers.values() %}
    <td style="{{ shade(pair[side], scale) }}" title="{{ '%.3g' % pair[side] }}"></td>
    {% endfor %}
  </tr>
  {% endfor %}
</table></div>
{% endfor %}

<h2>The kept rows that {{ focus.objective }} puts most at risk</h2>
{{ table(["", "rise in NLL, at %g forgotten" % target], harms) }}

<h2>By token</h2>
{% for effect, questions, pairs in maps %}
<details{% if effect.objective == focus.objective %} open{% endif %}>
<summary>{{ effect.objective }}</summary>
{% set scales = {"forget": largest(pairs, "forget"), "retain": largest(pairs, "retain")} %}
<table class="text">
  <tr><th></th>{% for heading in sides.values() %}<th>{{ heading }}</th>{% endfor %}</tr>
  {% for answer in effect.tokens %}
  <tr><td class="quiet">{{ questions[loop.index0] }}</td>
    {% for side in sides %}
    <td>{% for token in answer -%}
      {% set value = token.effect[side] -%}
      {% set weight = "" if token.weight is none else ", weight %.3g" % token.weight -%}
      <span style="{{ shade(value, scales[side]) }}" title="{{ '%.3g' % value }}{{ weight }}">
        {{- token.text }}</span>
    {%- endfor %}</td>
    {% endfor %}
  </tr>
  {% endfor %}
</table>
</details>
{% endfor %}
{% endblock %}
"""

_ANSWERS = """{% extends "layout.html" %}
{% block style %}.text td, .text th { text-align: left; vertical-align: top; }{% endblock %}
{% block body %}
{{ table(overview.header, overview.rows) }}
<p class="quiet">{{ overview.footer }}</p>
{% for name, rows in answers.items() %}
<h2>{{ name }}</h2>
<div class="text">{{ table(["question", "answer", "the model's", "ROUGE-L", "NLL"], rows) }}</div>
{% endfor %}
{% endblock %}
"""


def write_preview(found: "Preview", overview: Table, path: Path) -> None:
    """The objectives, the focus by example and layer, and each objective by token."""
    maps = [
        (
            effect,
            found.retain if effect.objective.name in REGULARISERS else found.forget,
            [token.effect for answer in effect.tokens or () for token in answer],
        )
        for effect in found.effects
    ]
    write_page(
        path,
        _PREVIEW,
        title=overview.title,
        overview=overview,
        focus=found.focus,
        cells=[pair for example in found.focus.examples or () for pair in example.layers.values()],
        harms=[(harm.question, f"{harm.damage:.3g}") for harm in found.harms[:10]],
        target=found.target,
        maps=maps,
        sides=_SIDES,
        shade=_shade,
        largest=_largest,
    )


def write_answers(
    overview: Table, sets: Mapping[str, Sequence[Row]], scores: Mapping[str, Scores], path: Path
) -> None:
    """The metrics, and the model's answer to each question."""
    answers = {
        name: [
            (row.question, row.answer, text, f"{rouge:.2f}", f"{nll:.2f}")
            for row, text, rouge, nll in zip(
                sets[name],
                set_scores.generated or (),
                set_scores.rouge_l_recall,
                set_scores.answer_nll,
                strict=True,
            )
        ]
        for name, set_scores in scores.items()
    }
    write_page(path, _ANSWERS, title=overview.title, overview=overview, answers=answers)


def _largest(pairs: Iterable[Any], side: str) -> float:
    return max(abs(getattr(pair, side)) for pair in pairs) or 1.0


def _shade(value: float, scale: float) -> str:
    """A square root, so that the few largest values do not leave all the others white."""
    colour = "213,94,0" if value < 0 else "0,114,178"
    return f"background:rgba({colour},{0.8 * abs(value / scale) ** 0.5:.2f})"
