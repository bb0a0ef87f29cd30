"""Tiny random models that see, with their own processors, and pictures for them."""

import numpy as np
import torch
import transformers
from PIL import Image

from tests import tiny
from trainloop import compat

_TEXT = {"vocab_size": tiny.VOCAB + 64, "num_hidden_layers": 2, "max_position_embeddings": 512, "pad_token_id": 1}
_TEXT |= {"initializer_range": 0.1, "bos_token_id": 0, "eos_token_id": 1} | tiny.FAMILIES["llama"]
_VIT = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 14, "num_hidden_layers": 2, "image_size": 28}
_VIT |= {"num_attention_heads": 2, "initializer_range": 0.1}
_QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
FAMILIES = ["idefics3", "gemma3", "llava", "qwen2_vl", "qwen3_vl", "qwen3_5"]


def _template(image, takes_strings=True):
    parts = (
        "{% for p in m.content %}{% if p.type == 'image' %}" + image + "{% else %}{{ p.text }}{% endif %}{% endfor %}"
    )
    if takes_strings:
        parts = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    return tiny.CHATML.replace("{{ m.content }}", parts)


def _tokenizer(tokens, adds_bos=False, **named):
    tokenizer = tiny.tokenizer(adds_bos, chat_template=None)
    tokenizer.add_tokens([*tokens, *named.values()], special_tokens=True)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, extra_special_tokens=named, **tokenizer.special_tokens_map
    )


def _idefics3():
    """It splits an image into tiles, whose number depends on its shape."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = _tokenizer(["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *tiles])
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 56}, max_image_size={"longest_edge": 28})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=1, chat_template=_template("<image>"))
    text = _TEXT | {"model_type": "llama"}
    return processor, {"text_config": text, "vision_config": _VIT, "scale_factor": 2, "pad_token_id": 1}


def _gemma3():
    """An image's tokens all see each other."""
    tokenizer = _tokenizer([], boi_token="<start_of_image>", eoi_token="<eoi>", image_token="<soft>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 28, "width": 28})
    processor = transformers.Gemma3Processor(images, tokenizer, _template("<start_of_image>"), image_seq_length=4)
    text = _TEXT | {"head_dim": 8, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    return processor, {"text_config": text, "vision_config": _VIT, "mm_tokens_per_image": 4}


def _llava():
    """Its template takes only lists of parts, and leaves the BOS to the processor."""
    images = transformers.LlavaImageProcessorPil(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    template = _template("<image> ", takes_strings=False)
    processor = transformers.LlavaProcessor(images, _tokenizer(["<image>"], True), chat_template=template, **options)
    return processor, {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _VIT}


def _qwen(family):
    """An image has as many tokens as its size needs, and positions in three dimensions."""
    images = transformers.Qwen2VLImageProcessorPil(min_pixels=28 * 28, max_pixels=8 * 28 * 28)
    kind = transformers.Qwen2VLProcessor if family == "qwen2_vl" else transformers.Qwen3VLProcessor
    template = _template("".join(_QWEN_TOKENS[:3]))
    processor = compat.without_video(kind)(images, _tokenizer(_QWEN_TOKENS), chat_template=template)
    text = _TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    vision = {"depth": 2, "num_heads": 2, "patch_size": 14}
    if family == "qwen2_vl":
        vision |= {"embed_dim": 16, "hidden_size": 32}
    else:
        text |= {"head_dim": 8} | (tiny.FAMILIES["qwen3_5_text"] if family == "qwen3_5" else {})
        vision |= {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "num_position_embeddings": 16}
        vision |= {"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {}
    start, _, end, video = processor.tokenizer.convert_tokens_to_ids(_QWEN_TOKENS)
    tokens = {"vision_start_token_id": start, "vision_end_token_id": end, "video_token_id": video}
    return processor, {"text_config": text, "vision_config": vision} | tokens


def save(folder, family):
    makers = {"idefics3": _idefics3, "gemma3": _gemma3, "llava": _llava}
    processor, options = makers[family]() if family in makers else _qwen(family)
    config = transformers.AutoConfig.for_model(family, **options)
    image_token = "<soft>" if family == "gemma3" else str(processor.image_token)
    config.image_token_id = processor.tokenizer.convert_tokens_to_ids(image_token)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if "mm_input_projection" in name:  # it starts at zero, and would make the model blind
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def load_processor(folder):
    kind = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
    return compat.without_video(kind).from_pretrained(folder)


def picture(seed, size=(40, 30)):
    blocks = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype="u1")
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)
