import pytest

from offprints.shared.io.plot import figure


@pytest.mark.parametrize(
    "scale, ends, label",
    [("log", (1e-12, 1e-9), "10⁻¹¹"), ("log", (2, 5), "3"), ("symlog", (-1e3, 1e3), "−10²")],
)
def test_logarithmic_axes_have_no_markup_in_their_labels(scale, ends, label, tmp_path):
    with figure(tmp_path / "figure.png") as (axes,):
        axes.set(yscale=scale, ylim=ends)
    labels = [text.get_text() for text in axes.get_yticklabels(which="both")]
    assert label in labels
    assert "$" not in "".join(labels)


def test_a_figure_is_saved_with_its_text_as_text(tmp_path):
    with figure(tmp_path / "a.png", panels=2) as (left, _):
        left.set_title(r"costs $\notmath$")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
