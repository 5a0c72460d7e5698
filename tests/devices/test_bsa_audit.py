import torch
from transformers import AutoModelForSequenceClassification

from offprints.bsa_audit import classifier_scorer
from testkit.tiny import tiny_config, tiny_pairs, tiny_tokenizer


def test_a_classifiers_scores(assert_as_on_cpu):
    prompts, answers = ([row[name] for row in tiny_pairs()] for name in ("prompt", "chosen"))

    def scores(device, dtype):
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_config(tiny_config(num_labels=1))
        model = model.to(device, getattr(torch, dtype))
        return classifier_scorer(model, tiny_tokenizer(), with_prompt=True)(prompts, answers)

    assert_as_on_cpu(scores)
