"""The gate passes only where the search could have failed it."""

import json
import shutil
from pathlib import Path

import transformers

from offprints.gsbak._cli.app import app, main
from testkit.gates import gate_contract


def audit_arguments(case, request):
    request.getfixturevalue("audit")
    if case == "empty":
        shutil.rmtree("photos")
        Path("photos").mkdir()
    elif case == "constant":
        model = transformers.AutoModelForImageClassification.from_pretrained("model")
        model.classifier.weight.data.zero_()
        model.classifier.bias.data[0] = 1
        model.save_pretrained("model")
    elif case == "unreadable":
        Path("photos/a.png").write_text("damaged")
    budget = 2 if case == "tiny" else 200
    return "--model", "model", "--images", "photos", "--budget", budget, "--radius", 0.001


test_contract = gate_contract(app, main, {"audit": audit_arguments})


def test_a_short_search_does_not_pass_a_model_that_a_longer_one_fails(audit):
    def norms(budget):
        outcome = audit("--reduction", 1, "--json", budget=budget)
        return [row["norm"] for row in json.loads(outcome.out)["data"]["images"]]

    short, long = norms(150), norms(1500)
    radius = (min(short) + min(long)) / 2
    assert min(long) < radius < min(short)
    assert audit("--reduction", 1, "--radius", radius, budget=1500).code == 1
    outcome = audit("--reduction", 1, "--radius", radius, budget=150)
    assert outcome.code == 3 and "found for 3 of 3" in outcome.out
    assert "too few queries" in outcome.out
