import torch
import transformers as hf

from offprints.docmia import audit, invoices
from testkit.families import family_config, family_tokenizer


def test_the_traced_losses(assert_as_on_cpu):
    tokenizer = family_tokenizer("Mistral3")
    tokenizer.add_tokens(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], special_tokens=True)
    images = hf.PixtralImageProcessor(size={"longest_edge": 56}, patch_size=14)
    options = {"patch_size": 14, "spatial_merge_size": 2, "chat_template": tokenizer.chat_template}
    processor = hf.PixtralProcessor(images, tokenizer, **options)
    mark = {"image_token_index": tokenizer.convert_tokens_to_ids("[IMG]")}
    config = family_config("Mistral3", tokenizer, **mark)
    quick = {"max_steps": 4, "max_new_tokens": 32, "tolerance": 1e-6, "system": "Hi."}

    def losses(device, dtype):
        torch.manual_seed(0)
        model = hf.AutoModelForImageTextToText.from_config(config).to(device, getattr(torch, dtype))
        documents = audit(model, processor, invoices(2), **quick).documents
        return [document.probes[0].trace.losses for document in documents]

    assert_as_on_cpu(losses)
