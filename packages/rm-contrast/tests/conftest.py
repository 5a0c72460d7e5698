import pytest


@pytest.fixture
def words():
    """A reward: the number of words."""
    return lambda prompts, responses: [len(response.split()) for response in responses]


@pytest.fixture
def by_count():
    """A rewriter that drops k words of the chosen response, or adds k, for an attribute "k"."""

    def rewrite(requests):
        def one(request):
            parts, count = request.response.split(), int(request.attribute)
            return " ".join(parts[:-count] if request.side == "chosen" else parts + ["z"] * count)

        rewrite.seen += requests
        return [one(request) for request in requests]

    rewrite.seen = []
    return rewrite


@pytest.fixture
def with_margins():
    """Comparisons in which the first response has so many more words."""
    return lambda *margins: [
        (f"prompt {index}", " ".join(["a"] * (10 + margin)), " ".join(["b"] * 10))
        for index, margin in enumerate(margins)
    ]
