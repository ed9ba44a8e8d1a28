"""Models that see images, at a tiny size, each with its family's structure, processor and chat template.

Also the plain way to compute their loss: transformers' processor and forward pass, on one example at a time.
"""

import copy
import json
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, ProcessorMixin

from tests import tiny_families as text
from tests.tiny_tokenizer import tiny_tokenizer

_LLAMA = {"model_type": "llama", "num_hidden_layers": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_SIGLIP = text._TOWER | text._IMAGE
_QWEN_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
_QWEN_IMAGES = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2, "min_pixels": 16, "max_pixels": 256}
_TILES = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}


def _family(template, end, language, whole, processor, images, tokens, **own):
    return {"template": template, "end": end, "language": language, "whole": whole, "tokens": tokens} | {
        "processor": {"processor_class": f"{processor}Processor"} | own,
        "images": images,
    }


def _idefics(name):
    whole, images = {"vision_config": _SIGLIP, "scale_factor": 2}, {"image_processor_type": f"{name}ImageProcessor"}
    tokens = {"image": "<image>", "fake_image": "<fake_token_around_image>", "global_image": "<global-img>"}
    return _family(name.lower(), "<end_of_utterance>", _LLAMA, whole, name, images | _TILES, tokens, image_seq_len=4)


def _qwen(template, language, tower, processor):
    whole = {"vision_config": tower, "tie_word_embeddings": True}
    return _family(template, "<|im_end|>", language, whole, processor, _QWEN_IMAGES, _QWEN_TOKENS)


def _gemma4(**changes):
    tokens = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>", "audio": "<|audio|>", "video": "<|video|>"}
    tokens |= {"boa": "<|audio>", "eoa": "<audio|>"}
    images = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 70}
    whole = copy.deepcopy(text._TOWERS["gemma4"])
    whole["vision_config"] |= {"position_embedding_size": 128}
    own = {"feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"}}
    return _family("gemma4", "<turn|>", text._TEXT["gemma4"] | changes, whole, "Gemma4", images, tokens, **own)


_FAMILIES = {
    "idefics3": _idefics("Idefics3"),
    "smolvlm": _idefics("SmolVLM"),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl",
        {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": _ROPE},
        {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "out_hidden_size": 32}
        | {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]},
        "Qwen2_5_VL",
    ),
    "qwen3_vl": _qwen(
        "qwen3_vl",
        {"num_hidden_layers": 3, "head_dim": 16, "rope_parameters": _ROPE | {"mrope_interleaved": True}},
        text._QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1]},
        "Qwen3VL",
    ),
    "qwen3_5": _qwen("qwen3_5_nothink", text._TEXT["qwen3_5"], text._QWEN_TOWER, "Qwen3VL"),
    "gemma3": _family(
        *("gemma3", "<end_of_turn>", text._TEXT["gemma3"] | {"sliding_window": 3}, text._TOWERS["gemma3"], "Gemma3"),
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 8, "width": 8}},
        {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        image_seq_length=4,
    ),
    "gemma4": _gemma4(),
    "gemma4-two_way": _gemma4(use_bidirectional_attention="vision"),  # Like the larger Gemma 4 models.
    "llava": _family(
        *("llava_next", "</s>", _LLAMA),
        {"vision_config": _SIGLIP | {"model_type": "clip_vision_model", "num_hidden_layers": 2}},
        "Llava",
        {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 8}, "crop_size": 8},
        {"image": "<image>"},
        patch_size=2,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
    ),
    "mistral3": _family(
        *("mistral_medium_3_5", "</s>", text._TEXT["mistral3"]),
        {"vision_config": _SIGLIP | {"image_size": 16}, "tie_word_embeddings": False},
        "Pixtral",
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 16}, "patch_size": 2},
        {"image": "[IMG]", "image_break": "[IMG_BREAK]", "image_end": "[IMG_END]"},
        patch_size=2,
        spatial_merge_size=2,
    ),
}
FAMILIES = tuple(_FAMILIES)


def _import_pixtral_without_torchvision():
    """Its processor needs torchvision only to import one function, which the image processor for PIL has too."""
    package = import_module("transformers.models.pixtral")
    sys.modules[f"{package.__name__}.image_processing_pixtral"] = import_module(
        f"{package.__name__}.image_processing_pil_pixtral"
    )
    package.PixtralProcessor = import_module(f"{package.__name__}.processing_pixtral").PixtralProcessor


def save_vision_model(folder, family="idefics3", seed=0):
    if family == "mistral3" and not find_spec("torchvision"):
        _import_pixtral_without_torchvision()
    spec, model_type = copy.deepcopy(_FAMILIES[family]), family.partition("-")[0]
    template = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{spec['template']}.jinja").read_text()
    template = template.replace("+ default_system_message", "")  # It is 1,200 tokens long.
    tokenizer = tiny_tokenizer(template)
    tags = re.findall(r"""<[\w/|]+>|<\|"\|>|\[/?[A-Z_]{4,}\]""", template)
    tokenizer.add_tokens(sorted({*tags, *spec["tokens"].values(), spec["end"]}), special_tokens=True)
    tokenizer.eos_token = spec["end"]
    tokenizer.save_pretrained(folder)
    names = {f"{name}_token": token for name, token in spec["tokens"].items()}
    file = Path(folder, "tokenizer_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | names))
    Path(folder, "processor_config.json").write_text(json.dumps(spec["processor"]))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(spec["images"]))

    language = text._COMMON | spec["language"] | {"eos_token_id": tokenizer.eos_token_id}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    config = AutoConfig.for_model(model_type, text_config=language, **spec["whole"], **ids)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(config)
        for name, tensor in model.named_parameters():  # Some start as zeros or ones, which would hide an error.
            tensor.add_(0.1 * torch.randn_like(tensor)).sub_(5 * name.endswith("linear_attn.dt_bias"))
    model.save_pretrained(folder)
    return folder


def load_processor(folder, **settings):
    with patch.object(ProcessorMixin, "check_argument_for_proper_class"):  # The part for video needs torchvision.
        return AutoProcessor.from_pretrained(folder, video_processor=False, **settings)


def save_picture(path, seed, size=(16, 12)):
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return path


def question(words, *images):
    return {"role": "user", "content": [*({"type": "image", "path": str(path)} for path in images), _part(words)]}


def answer(words):
    return {"role": "assistant", "content": [_part(words)]}


def _part(words):
    return {"type": "text", "text": words}


def picture_chats(folder):
    """Two questions on one image, another image of the same size, several images, an image in a later turn, none."""
    cat, dog = save_picture(folder / "cat.png", 1), save_picture(folder / "dog.png", 2)
    tall = save_picture(folder / "tall.png", 3, (8, 20))
    return [
        [question("What is it?", cat), answer("a cat")],
        [question("What colour?", cat), answer("grey and white")],
        [question("What is it?", dog), answer("a dog")],
        [question("Compare.", cat, tall), answer("one is tall")],
        [question("And these?", dog, dog), answer("the same")],
        [question("Hello"), answer("hi"), question("See this?", tall), answer("yes")],
        [question("Say one."), answer("one")],
        [question("Is it tall?", tall), answer("it is")],
    ]


def plain_inputs(processor, messages, prompt=False):
    paths = [part["path"] for message in messages for part in message["content"] if part["type"] == "image"]
    words = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    images = [[Image.open(path) for path in paths]] if paths else None
    return processor(images=images, text=[words], add_special_tokens=False, return_tensors="pt")


def plain_loss(model, processor, messages):
    """The summed loss of the last answer up to its end token, and its number of tokens."""
    inputs, start = (
        plain_inputs(processor, messages),
        plain_inputs(processor, messages[:-1], True)["input_ids"].shape[1],
    )
    ids = inputs["input_ids"][0]
    stop = int((ids == processor.tokenizer.eos_token_id).nonzero().max()) + 1
    logits = model(**inputs, use_cache=False).logits[0]
    return F.cross_entropy(logits[start - 1 : stop - 1], ids[start:stop], reduction="sum"), stop - start


def write_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path
