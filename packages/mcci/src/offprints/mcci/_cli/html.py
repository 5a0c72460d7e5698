"""The contact sheet: the most suspect images, and what they have in common."""

from pathlib import Path

from PIL import Image
from torch import Tensor

from offprints.shared.io.html import write_page
from offprints.shared.io.images import data_uri

from .._adapters.images import LabelledImages
from .._method.suspects import Suspects

_SHOWN = 96
_TEMPLATE = """{% extends "layout.html" %}
{% block style %}
  .sheet { display: grid; grid-template-columns: repeat(auto-fill, 7rem); gap: 0.5rem; }
  figure { margin: 0; font-size: 0.75rem; line-height: 1.3; overflow-wrap: anywhere; }
  img { width: 7rem; image-rendering: pixelated; }
  .flagged b { color: #D55E00; }
{% endblock %}
{% block body %}
<p>{{ conclusion }}</p>
{% if patterns %}
<h2>The flagged images' mean <span class="quiet">minus the others', contrast raised</span></h2>
<div class="sheet">
{% for name, source in patterns %}
<figure><img src="{{ source }}" alt=""><figcaption>{{ name }}</figcaption></figure>
{% endfor %}
</div>
{% endif %}
<h2>The {{ images | length }} highest scores <span class="quiet">as the model sees them</span></h2>
<div class="sheet">
{% for name, score, flagged, source in images %}
<figure{% if flagged %} class="flagged"{% endif %}><img src="{{ source }}" alt="">
<figcaption><b>{{ "%.1f" % score }}{{ ", flagged" if flagged else "" }}</b>
<br>{{ name }}</figcaption>
</figure>
{% endfor %}
</div>
{% endblock %}"""


def write_contact_sheet(
    path: Path, suspects: Suspects, pictures: LabelledImages, conclusion: str
) -> None:
    """One HTML file, with the pictures inside."""
    pixels, labels, patterns = pictures.pixels, pictures.labels, []
    for label in labels[suspects.flagged].unique().tolist():
        group = suspects.flagged & (labels == label)
        pattern = _mean_image(pixels, group) - _mean_image(pixels, ~suspects.flagged)
        pattern = 127.5 + 127.5 * pattern / pattern.abs().max().clamp(min=1)
        patterns.append((pictures.classes[label], _thumbnail_uri(pattern.byte())))
    images = [
        (
            pictures.names[n],
            float(suspects.scores[n]),
            bool(suspects.flagged[n]),
            _thumbnail_uri(pixels[n]),
        )
        for n in suspects.ranking[:_SHOWN].tolist()
    ]
    context = {"conclusion": conclusion, "patterns": patterns, "images": images}
    write_page(path, _TEMPLATE, title="Suspect training images", **context)


def _mean_image(pixels: Tensor, chosen: Tensor) -> Tensor:
    """The mean of at most 512 of the chosen images, evenly spaced."""
    rows = chosen.nonzero()[:, 0]
    return pixels[rows[:: len(rows) // 512 + 1]].float().mean(dim=0)


def _thumbnail_uri(pixels: Tensor) -> str:
    image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    image.thumbnail((224, 224))
    return data_uri(image)
