"""English stop words, which the authors' runs never marked as differing."""

from typing import Any, Literal

StopWords = Literal["mark", "skip", "skip_bare"]

# The 179 words of NLTK's English list as it stood in 2024. It holds the negations.
_LIST = """
    a about above after again against ain all am an and any are aren aren't as at be because been
    before being below between both but by can couldn couldn't d did didn didn't do does doesn
    doesn't doing don don't down during each few for from further had hadn hadn't has hasn hasn't
    have haven haven't having he her here hers herself him himself his how i if in into is isn isn't
    it it's its itself just ll m ma me mightn mightn't more most mustn mustn't my myself needn
    needn't no nor not now o of off on once only or other our ours ourselves out over own re s same
    shan shan't she she's should should've shouldn shouldn't so some such t than that that'll the
    their theirs them themselves then there these they this those through to too under until up ve
    very was wasn wasn't we were weren weren't what when where which while who whom why will with
    won won't wouldn wouldn't y you you'd you'll you're you've your yours yourself yourselves
"""
WORDS = _LIST.split()


def skipped_tokens(tokenizer: Any, stop_words: StopWords) -> frozenset[int]:
    """The ids of the stop words, in lower case or capitalised, that are one token each.

    A byte-level tokenizer has another id for a word after a space. `"skip_bare"` misses those, as
    the authors' runs did.
    """
    spaces = {"mark": (), "skip_bare": ("",), "skip": ("", " ")}[stop_words]
    forms = (
        space + form for word in WORDS for form in (word, word.capitalize()) for space in spaces
    )
    encodings = (tokenizer.encode(form, add_special_tokens=False) for form in forms)
    singles = frozenset(ids[0] for ids in encodings if len(ids) == 1)
    return singles - set(tokenizer.all_special_ids)
