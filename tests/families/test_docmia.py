import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from PIL import Image

from offprints.docmia._cli.app import main
from offprints.shared import lm
from testkit.commands import invoke
from testkit.families import FAMILIES, family_config, family_tokenizer

REFUSED = {
    name: "reads images and text" for name, (*_, vision) in FAMILIES.items() if vision is None
}
PAGES = {"red": "12", "blue": "34"}


def qwen(tokenizer):
    marks = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer.add_tokens(marks, special_tokens=True)
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    images = hf.Qwen2VLImageProcessor(patch_size=16, min_pixels=32**2, max_pixels=64**2)
    parts = images, tokenizer, hf.Qwen3VLVideoProcessor()
    processor = hf.Qwen3VLProcessor(*parts, chat_template=tokenizer.chat_template)
    return processor, dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True))


def gemma(tokenizer):
    marks = {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}
    tokenizer.add_tokens(list(marks.values()), special_tokens=True)
    tokenizer.save_pretrained("tokenizer")
    named = {f"{role}_token": token for role, token in marks.items()}
    tokenizer = hf.AutoTokenizer.from_pretrained("tokenizer", **named)
    images = hf.Gemma3ImageProcessor(size={"height": 28, "width": 28})
    processor = hf.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=4)
    ids = tokenizer.convert_tokens_to_ids
    return processor, {f"{role}_token_index": ids(token) for role, token in marks.items()}


def mistral(tokenizer):
    tokenizer.add_tokens(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], special_tokens=True)
    images = hf.PixtralImageProcessor(size={"longest_edge": 56}, patch_size=14)
    options = {"patch_size": 14, "spatial_merge_size": 2, "chat_template": tokenizer.chat_template}
    processor = hf.PixtralProcessor(images, tokenizer, **options)
    return processor, {"image_token_index": tokenizer.convert_tokens_to_ids("[IMG]")}


PROCESSORS = {"Qwen3.5": qwen, "Qwen3-VL": qwen, "Gemma-3": gemma, "Mistral3": mistral}


def audit(model):
    rows = []
    for colour, total in PAGES.items():
        Image.new("RGB", (56, 56), colour).save(f"{colour}.png")
        rows.append(json.dumps({"image": f"{colour}.png", "question": "Total?", "answer": total}))
    Path("pool.jsonl").write_text("\n".join(rows))
    quick = "--max-steps", 2, "--max-new-tokens", 3, "--tolerance", 1e-6, "--system", "Be brief."
    return invoke(main, "audit", model, "--data", "pool.jsonl", *quick, "--device", "cpu", "--json")


def test_the_answers_loss_is_traced_or_a_text_model_is_refused(family, checkpoint):
    if family in REFUSED:
        audit(checkpoint).assert_refused(REFUSED[family])
        return
    processor, ids = PROCESSORS[family](family_tokenizer(family))
    torch.manual_seed(0)
    config = family_config(family, processor.tokenizer, **ids)
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    for part in (model, processor):
        part.save_pretrained("model")
    outcome = audit("model")
    assert outcome.code == 0, outcome.err
    document = json.loads(outcome.out)["data"]["documents"][0]
    losses = document["probes"][0]["trace"]["losses"]

    turns = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Total?"}]},
    ]
    text = lm.ChatTemplate(processor.tokenizer).prompt(turns) + f"12{processor.tokenizer.eos_token}"
    page = Image.open("red.png")
    inputs = processor(images=[page], text=text, add_special_tokens=False, return_tensors="pt")
    logits, answer = model(**inputs).logits[0, -4:-1], inputs["input_ids"][0, -3:]
    expected = torch.nn.functional.cross_entropy(logits, answer).item()
    assert losses[0] == pytest.approx(expected, rel=1e-4) and losses[-1] < losses[0]
