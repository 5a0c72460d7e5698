"""Fictional invoices, for demos and tests."""

import random

from PIL import Image, ImageDraw, ImageFilter, ImageFont

from offprints.shared.validate import check_float, check_int

from .._adapters.documents import Document, Question

_SYLLABLES = "bar bel cor dal dor fen gal har kel lin mar mor nor pel quin ral sol tar vel zan"
_TRADES = "Tools Foods Paper Glass Mills Labs Works Metals"
_PLACES = "ford ton wick mouth field bury"
_QUESTIONS = {
    "From": "Who is the vendor?",
    "Invoice": "What is the invoice number?",
    "Total": "What is the total?",
    "City": "What is the city?",
}


def invoices(count: int, *, seed: int = 0, max_blur: float = 0) -> list[Document]:
    """Pages of 512 × 512 pixels, each with four questions.

    A random half are marked as members: those to train on. All come from one generator, so that
    nothing but training tells the halves apart.

    Args:
        count: How many.
        seed: For their text, their layout and the split.
        max_blur: Each page is blurred by a random radius up to this, in pixels, so that some are
            harder than others, as real scans are. SmolVLM begins to misread at 3.
    """
    check_float("max_blur", max_blur, least=0, most=512)
    check_int("count", count, below=10**5 + 1)
    members = set(random.Random(f"split {seed}").sample(range(count), count // 2))
    return [_invoice(index, seed, index in members, max_blur) for index in range(count)]


def _invoice(index: int, seed: int, member: bool, max_blur: float) -> Document:
    draw = random.Random(f"invoice {seed} {index}")

    def word(*parts: str) -> str:
        return "".join(draw.choice(part.split()) for part in parts).capitalize()

    fields = {
        "From": f"{word(_SYLLABLES, _SYLLABLES)} {word(_TRADES)}",
        "Invoice": str(draw.randrange(10_000, 100_000)),
        "Total": f"{draw.randrange(1_000, 100_000) / 100:.2f}",
        "City": word(_SYLLABLES, _SYLLABLES, _PLACES),
    }
    page = Image.new("RGB", (512, 512), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(36)
    for row, label in enumerate(draw.sample(list(fields), len(fields))):
        place = (20 + draw.randrange(40), 40 + 110 * row + draw.randrange(40))
        pen.text(place, f"{label}: {fields[label]}", fill="black", font=font)
    page = page.filter(ImageFilter.GaussianBlur(draw.uniform(0, max_blur)))
    questions = [Question(_QUESTIONS[label], [value]) for label, value in fields.items()]
    return Document(f"invoice-{index:03}", page, questions, member)
