import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from offprints.shared.errors import InputError
from offprints.shared.lm.classifier import Classifier
from offprints.shared.torch_utils import seeded
from testkit.families import byte_tokenizer
from testkit.tiny import tiny_config, tiny_tokenizer

TEXTS = ["abcdefghij", "abcdefgh<eos>", "zyxwvutsr", "a", "qrstuvwx<pad>"]


def model_of(config):
    with seeded(0):
        return AutoModelForSequenceClassification.from_config(config).eval()


def encoder(kind, **options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": 50, "intermediate_size": 16, "initializer_range": 0.5}
    return model_of(AutoConfig.for_model(kind, **sizes, **options))


def assert_scores_as_alone(model):
    tokenizer = tiny_tokenizer()
    classifier = Classifier(model, tokenizer)
    found = classifier.logits([classifier.encode(text).tokens for text in TEXTS])
    alone = [model(**tokenizer(text, return_tensors="pt").to(model.device)) for text in TEXTS]
    expected = torch.cat([output.logits for output in alone]).cpu().double()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("pad", [0, 1, 9, None])
def test_a_decoder_scores_as_alone_whatever_its_pad_id(pad, device):
    model = model_of(tiny_config(pad_token_id=pad)).to(device)
    assert_scores_as_alone(model)
    assert model.config.pad_token_id == pad


@pytest.mark.parametrize("kind", ["bert", "roberta", "fnet"])  # FNet sees its padding.
def test_an_encoder_scores_as_alone(kind):
    assert_scores_as_alone(encoder(kind))


@pytest.mark.parametrize(("kind", "limit"), [("bert", 10), ("roberta", 8)])
def test_a_long_text_keeps_its_end_and_fits_the_model(kind, limit):
    tokenizer = tiny_tokenizer()
    classifier = Classifier(encoder(kind, max_position_embeddings=10), tokenizer)
    text = "abcdefghijklmnop"
    encoded = classifier.encode(text)
    assert (tokenizer.decode(encoded.tokens["input_ids"]), encoded.is_truncated) == (
        text[-limit:],
        True,
    )
    assert classifier.logits([encoded.tokens]).isfinite().all()
    assert not classifier.encode(text[:limit]).is_truncated
    assert tokenizer.truncation_side == "right"
    with pytest.raises(InputError, match=f"at most {limit}"):
        Classifier(classifier.model, tokenizer, max_length=limit + 1)


@pytest.mark.parametrize(
    ("labels", "kind", "probability"),
    [("abc", None, 0.5), ("abc", "multi_label_classification", 0.8), ("c", None, 0.8)],
)
def test_probabilities_and_log_odds_agree(labels, kind, probability):
    model = encoder("bert", id2label=dict(enumerate(labels.upper())), problem_type=kind)
    classifier = Classifier(model, tiny_tokenizer())
    logits, index = torch.tensor([[1.0, 3.0, 4.0]]).log()[:, -len(labels) :], len(labels) - 1
    assert classifier.class_index("c") == index
    assert classifier.probabilities(logits)[0, index].item() == pytest.approx(probability)
    assert classifier.log_odds(logits, index).sigmoid().item() == pytest.approx(probability)
    with pytest.raises(InputError, match=r"c\. Give one of them as the label, not 'd'"):
        classifier.class_index("d")


def test_a_text_that_begins_with_bos_gets_no_second_one():
    tokenizer = byte_tokenizer("", bos="<s>")
    model = AutoModelForSequenceClassification.from_config(tiny_config(num_labels=1))
    classifier = Classifier(model, tokenizer)
    assert classifier.encode("<s>hi") == classifier.encode("hi")
