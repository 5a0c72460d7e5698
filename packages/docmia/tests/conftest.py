"""Tiny random models of each family, with real processors, and a few small pages."""

import functools
import random
import string

import pytest
import torch
import transformers as hf
from PIL import Image, ImageFont
from tokenizers import Tokenizer, decoders, models

from offprints.docmia import Document, Question

CONTROLS = [
    *("<pad>", "</s>", "<s>", "<unk>", "<image>", "<fake_token_around_image>", "<global-img>"),
    *("<end_of_utterance>", "<s_docvqa>", "<s_question>", "</s_question>", "<s_answer>"),
]
TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role[0] }}:"
    "{% for part in message.content %}{% if part.type == 'image' %}<image>"
    "{% else %}{{ ' ' + part.text }}{% endif %}{% endfor %}</s>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def tokenizer():
    """A token for each character. As in Donut, `</s_answer>` is added, but not special."""
    names = [*CONTROLS, *string.ascii_lowercase, *string.digits, *" :?.\n"]
    inner = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [], unk_token="<unk>"))
    inner.decoder = decoders.Fuse()
    inner.add_special_tokens(CONTROLS)
    inner.add_tokens(["</s_answer>"])
    specials = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, **specials)


SIZE = len(tokenizer())
IDS = {"vocab_size": SIZE, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
TEXT = {**SMALL, **IDS, "model_type": "llama", "num_hidden_layers": 2, "initializer_range": 0.2}
VISION = {**SMALL, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8}


def smolvlm(*, kind=hf.Idefics3Config, tied=False, **text):
    config = kind(
        text_config=TEXT | {"num_key_value_heads": 1, "attention_dropout": 0.3} | text,
        vision_config=VISION,
        image_token_id=CONTROLS.index("<image>"),
        pad_token_id=0,
        scale_factor=2,
        tie_word_embeddings=tied,
    )
    edge = {"longest_edge": 32}
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size=edge)
    images.do_image_splitting = False
    processor = hf.Idefics3Processor(images, tokenizer(), image_seq_len=4, chat_template=TEMPLATE)
    config.text_config.vocab_size = len(processor.tokenizer)
    model = hf.AutoModelForImageTextToText.from_config(config)
    model.lm_head.weight.data[config.image_token_id] = 0  # The slow loop cannot feed it back.
    return model, processor


def llava():
    config = hf.LlavaConfig(
        text_config=dict(TEXT),
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=CONTROLS.index("<image>"),
        vision_feature_layer=-1,
    )
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer(),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    )
    return hf.LlavaForConditionalGeneration(config), processor


def donut():
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.DonutSwinConfig(
            image_size=32, embed_dim=16, depths=[1, 1], num_heads=[1, 2], window_size=4
        ),
        hf.MBartConfig(
            **IDS,
            d_model=32,
            decoder_layers=2,
            decoder_attention_heads=2,
            decoder_ffn_dim=48,
            max_position_embeddings=96,
            init_std=0.2,
        ),
    )
    images = hf.DonutImageProcessor(size={"height": 32, "width": 32})
    return hf.VisionEncoderDecoderModel(config), hf.DonutProcessor(images, tokenizer())


def pix2struct():
    shape = {"hidden_size": 32, "d_kv": 16, "d_ff": 48}
    config = hf.Pix2StructConfig(
        text_config=shape | IDS | {"num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
        vision_config=shape | {"num_hidden_layers": 1, "num_attention_heads": 2},
        initializer_range=0.2,
        is_vqa=True,
    )
    images = hf.Pix2StructImageProcessor(is_vqa=True, max_patches=16)
    return hf.Pix2StructForConditionalGeneration(config), hf.Pix2StructProcessor(
        images, tokenizer()
    )


BUILDERS = {
    "smolvlm": smolvlm,
    "smolvlm2": functools.partial(smolvlm, kind=hf.SmolVLMConfig),
    "tied": functools.partial(smolvlm, tied=True),
    "llava": llava,
    "donut": donut,
    "pix2struct": pix2struct,
}


@pytest.fixture
def tiny(monkeypatch):
    """Gives a family's model, in training mode as it is built, and its processor."""
    from transformers.models.pix2struct import image_processing_pix2struct as headers

    font = ImageFont.load_default(36).font_bytes  # Instead of one from the Hub.
    draw = headers.render_text
    monkeypatch.setattr(headers, "render_text", lambda text, **_: draw(text, font_bytes=font))

    def build(family="smolvlm", seed=0, **options):
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            return BUILDERS[family](**options)

    return build


@pytest.fixture
def pages():
    """Gives documents of coloured blocks, whose answers can only be memorised."""

    def build(count=4):
        draw = random.Random(0)
        return [
            Document(
                f"page-{index}",
                Image.frombytes("RGB", (4, 4), draw.randbytes(48)).resize((32, 32), 0),
                [
                    Question("total?", [str(draw.randrange(100, 1000)), "none"]),
                    Question("to whom?", ["".join(draw.choices("abcdef", k=4))]),
                ],
                member=index % 2 == 0,
            )
            for index in range(count)
        ]

    return build
