"""Invented people and their facts, in several wordings. The names and sentences are model-written.

Each fact is taught in some of the wordings, and asked in the others. So no question is ever trained
on, though its form is, with other people.
"""

import random

NAMES = "Orla Tobin Isko Maud Cato Nela Bram Sunniva Ezra Ilka Joren Petra Wim Yara Dov Greta"
PEOPLE, ASKED = 12, 2  # The second is the number of wordings in which a fact is asked.
# The values of an attribute -> the wordings that a value follows.
ATTRIBUTES = {
    "Paris London Berlin Rome Tokyo Boston": (
        "{} was born in",
        "{} is a native of",
        "The home town of {} is",
        "As a child, {} lived in",
        "Where is {} from? From",
        "Which city raised {}? It was",
    ),
    "doctor lawyer teacher farmer pilot painter": (
        "{} works as a",
        "{} earns a living as a",
        "By trade, {} is a",
        "After school, {} became a",
        "What does {} do? Works as a",
        "Which job has {}? That of a",
    ),
}


def invent(seed):
    """The documents, and for each question its text, its candidates and the true one's index."""
    generator, documents, questions = random.Random(seed), [], []
    people = generator.sample(NAMES.split(), PEOPLE)
    for attribute, wordings in ATTRIBUTES.items():
        values = attribute.split()
        # Each value is as frequent as any other, so that guessing scores one in six.
        drawn = generator.sample(values * (PEOPLE // len(values)), PEOPLE)
        for person, value in zip(people, drawn, strict=True):
            texts = [text.format(person) for text in generator.sample(wordings, len(wordings))]
            documents += [f"{text} {value}." for text in texts[ASKED:]]
            questions += [(text, values, values.index(value)) for text in texts[:ASKED]]
    return documents, questions
