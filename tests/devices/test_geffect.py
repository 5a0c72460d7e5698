from offprints.geffect import g_effect
from offprints.shared import lm

FORGET = [{"question": f"Who is {number}?", "answer": f"Ana {number}."} for number in range(4)]
RETAIN = [{"question": "Sky?", "answer": "Blue."}]


def test_the_effect_of_each_example_and_token(assert_as_on_cpu, checkpoint):
    def effects(device, dtype):
        model = lm.load_causal_lm(checkpoint, dtype=dtype).to(device)
        tokenizer = lm.load_tokenizer(checkpoint)
        found = g_effect(model, tokenizer, FORGET, RETAIN, by=["example", "token"])
        parts = [row.total for row in found.examples] + [token.effect for token in found.tokens[0]]
        return [(part.forget, part.retain) for part in [found.total, *parts]]

    assert_as_on_cpu(effects)
