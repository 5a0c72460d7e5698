"""The gate passes only where an attack could have failed it."""

import json
from pathlib import Path

from offprints.docmia._cli.app import app, main
from testkit.commands import invoke
from testkit.gates import gate_contract


def audit(case, request):
    """A black box that answers everything. Each member shares its answer with a non-member."""
    model, processor = request.getfixturevalue("tiny")()
    if case == "constant":
        model.lm_head.weight.data.zero_()
    for part in (model, processor):
        part.save_pretrained("model")
    rows = []
    for index, page in enumerate(request.getfixturevalue("pages")(12 if case == "tiny" else 60)):
        page.image.save(image := f"{page.name}.png")
        answer = str(7 ** (index // 2) % 1000)
        row = {"image": image, "question": "total?", "answer": answer, "prediction": answer}
        rows.append(json.dumps(row | {"member": page.member}))
    Path("pool.jsonl").write_text("" if case == "empty" else "\n".join(rows))
    if case == "unreadable":
        Path("page-3.png").write_text("damaged")
    proxy = "--black-box", "--proxy-train", "last", "--proxy-epochs", 1
    traces = "--learning-rate", 0.02, "--tolerance", 0.5, "--max-steps", 6, "--utility", "forced"
    return "model", "--data", "pool.jsonl", *proxy, *traces, "--max-auroc", 0.8


test_contract = gate_contract(app, main, {"audit": audit})


def test_too_few_documents_are_named(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = invoke(main, "audit", *audit("tiny", request))
    assert outcome.code == 3 and "even a perfect attack" in outcome.out
