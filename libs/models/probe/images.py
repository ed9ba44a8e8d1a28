"""Whether a packed row with images gives what transformers' own processor and forward pass give each sequence alone.

The language model is the twin. The tower has its real sizes and random weights, and its blocks are skipped: they are
transformers' code on both sides, and would take nearly all of the time.
"""

import copy
import re
from typing import Any, get_args

import numpy as np
import torch
from torch import nn

from libs.data.forest import common_prefix
from libs.data.images.processor import Images
from libs.errors import UserError, first_line
from libs.kernels import Kernels
from libs.models.images.placing import TwoWay
from libs.models.images.tower import build_tower, encode, made_whole, tower_blocks
from libs.models.images.vision import Sight, Verdict
from libs.models.probe.comparing import agree, differing_when_packed, forest_of, record_alone
from libs.models.probe.findings import Findings, probing
from libs.models.probe.head import logit_transform
from libs.models.probe.twin import build_twin, randomize
from libs.models.structure import body_name, children_of, layers_name

_OUTPUT_WIDTH = re.compile(r"(out|text)_hidden_size|(projection|output)_dim")
_SIZES = ((128, 32), (32, 96))  # Most processors give such thin images few tokens.


def probe_images(
    whole_config: Any, config: Any, findings: Findings, images: Images, trust_remote_code: bool
) -> Verdict:
    """`config` and `findings` are the language model's."""
    from PIL import Image

    mark, processor, images = images.placeholder, images.processor, copy.copy(images)
    images.processor, images.known = processor, {}  # The probe's own images are no part of the data.
    noise = (np.random.default_rng(0).integers(256, size=(*size, 3), dtype="u1") for size in _SIZES)
    keys = [images.add(Image.fromarray(pixels)) for pixels in noise]
    try:
        with probing():
            twin = build_twin(config, trust_remote_code)
            return _compare(twin, _tower_for(twin, whole_config, trust_remote_code), findings, images, keys, mark)
    except UserError:
        raise
    except Exception as error:  # An unknown architecture can fail in any way.
        return Verdict(obstacle=f"its images do not run in a packed row ({first_line(error)})")


def _tower_for(twin: Any, whole_config: Any, trust_remote_code: bool) -> Any:
    config, width = copy.deepcopy(whole_config), whole_config.text_config.hidden_size
    for fields in (vars(config), vars(config.vision_config)):
        names = (name for name, size in fields.items() if size == width and _OUTPUT_WIDTH.fullmatch(name))
        fields.update(dict.fromkeys(names, twin.config.hidden_size))
    config.text_config = copy.deepcopy(twin.config)
    tower = build_tower(config, trust_remote_code)
    for block in tower_blocks(tower):
        block._modules.clear()
        block.forward = lambda hidden_states, *_, **__: hidden_states  # type: ignore[method-assign]
    randomize(tower)
    for module in twin.modules():  # The twin's vocabulary is tiny, and the processor's ids are real ones.
        if isinstance(module, nn.Embedding):
            module.register_forward_pre_hook(lambda table, args: args[0] % table.num_embeddings)
    return tower.eval()


def _compare(twin: Any, tower: Any, findings: Findings, images: Images, keys: list[int], mark: str) -> Verdict:
    cpu, blocks = torch.device("cpu"), children_of(str(layers_name(twin)), twin)
    inputs = [images.inputs(keys, f"a b {mark} {mark} c d"), images.inputs(keys[:1], f"a b {mark} e f g")]
    sequences = [torch.from_numpy(images.keyed(each["input_ids"][0].numpy(), keys)) for each in inputs]
    logits = []

    def run_alone(index: int) -> None:
        with made_whole(tower, twin) as whole:
            logits.append(whole(**inputs[index], use_cache=False).logits[0])

    recorded = record_alone(twin, blocks, sequences, run_alone, common_prefix(*(each.numpy() for each in sequences)))
    scale, cap = logit_transform(twin, twin)  # The twin has a lower cap than the model.
    ours = twin.get_output_embeddings()(recorded[body_name(twin)][0][0]) * scale
    if not agree(cap * (ours / cap).tanh() if cap else ours, logits[0]):
        return Verdict(obstacle="with images, its logits are not those of its language model")

    forest, sight, kernels = forest_of(sequences), Sight(images), Kernels("torch", cpu)
    encoded = {key: encode(tower, images.inputs([key]), images.token_id, cpu, torch.float32) for key in keys}
    encoded = {key: sight.note(key, each) for key, each in encoded.items()}
    findings.apply(twin, kernels)
    for two_way in get_args(TwoWay):
        if not differing_when_packed(twin, recorded, forest, kernels, sight.in_forest(forest, encoded, two_way)):
            return Verdict(two_way)
    return Verdict(obstacle="its images enter the language model in a way that a packed row does not reproduce")
