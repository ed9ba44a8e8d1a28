"""The device that a job is planned for: a GPU that the user names, or the device of this machine."""

import difflib
import re
from dataclasses import dataclass, replace

import torch

from libs.parallel.host import host_memory_bytes

GIB = 2**30


@dataclass(frozen=True)
class Device:
    name: str
    memory_gib: float | None = None
    """What the driver reports, which is a little less than the size on the box. None if it is not known."""
    tflops: float | None = None
    """The data sheet's dense 16-bit rate, with fp32 accumulation."""
    fp32_tflops: float | None = None
    link_gb_s: float = 25
    """How fast the GPU sends to another in its node. The default is PCIe 4."""
    bf16: bool = True
    is_gpu: bool = True


GPUS = (
    Device("T4", 14.6, 65, 8.1, 12, bf16=False),
    Device("V100-16GB", 15.8, 125, 15.7, 150, bf16=False),
    Device("V100-32GB", 31.7, 125, 15.7, 150, bf16=False),
    Device("RTX3060", 11.7, 25, 12.7),
    Device("RTX3090", 23.6, 71, 35.6),
    Device("RTX4080", 15.6, 97, 48.7),
    Device("RTX4090", 23.6, 165, 82.6),
    Device("RTX5090", 31.4, 209, 105, 50),
    Device("A10", 22.0, 125, 31.2),
    Device("A10G", 22.0, 70, 31.5),
    Device("L4", 22.0, 121, 30.3),
    Device("A40", 44.4, 150, 37.4),
    Device("L40S", 44.4, 362, 91.6),
    Device("A6000", 47.4, 155, 38.7),
    Device("A100-80GB", 79.2, 312, 19.5, 300),
    Device("A100-40GB", 39.4, 312, 19.5, 300),
    Device("H100", 79.2, 989, 67, 450),
    Device("H100-PCIe", 79.2, 756, 51, 50),
    Device("H100-NVL", 93.1, 835, 60, 50),
    Device("H200", 139.8, 989, 67, 450),
    Device("H200-NVL", 139.8, 835, 60, 50),
    Device("B200", 178.4, 2250, 75, 900),
    Device("MI300X", 192.0, 1307, 163, 448),
)
ANY_GPU = Device("GPU of unknown size")

# Words of a card's full name that do not tell it from another.
_FILLER = r"nvidia|geforce|tesla|amd|instinct|rtx|sxm\d?|hbm\d?e?|[^a-z0-9.]+"
_REPORTED_SHARE = 0.97


def find_gpu(name: str) -> Device:
    """The card that `--plan_gpu` names: H100, "RTX 4090", A100-40GB, or only a size such as 24GB."""
    model, size = _model_and_size(name)
    if size and not model:
        return Device(f"{size:g} GB GPU", size * _REPORTED_SHARE)
    # A card's PCIe version has an entry only where it is much slower.
    for wanted in (model, model.removesuffix("pcie")):
        if cards := [gpu for gpu in GPUS if _model_and_size(gpu.name)[0] == wanted]:
            sized = [gpu for gpu in cards if not size or abs((gpu.memory_gib or 0) / size - 1) < 0.1]
            card = sized[0] if sized else replace(cards[0], name=name, memory_gib=size * _REPORTED_SHARE)
            return card if wanted == model else replace(card, link_gb_s=min(card.link_gb_s, Device.link_gb_s))
    names = [gpu.name for gpu in GPUS]
    nearest = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name.upper(), names, 1))
    raise ValueError(f"this GPU is not known.{nearest} Give its memory, such as 24GB, or one of {', '.join(names)}")


def _model_and_size(name: str) -> tuple[str, float]:
    size = re.search(r"(?<![a-z\d.])(\d{1,4}(?:\.\d+)?) ?gi?b\b", name.lower())
    return re.sub(_FILLER, "", name.lower().replace(size[0] if size else "", "")), float(size[1]) if size else 0


def real_device(device: torch.device) -> Device:
    """A device of this machine, with the memory that this process could have now."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        try:
            card = find_gpu(name)
        except ValueError:
            card = ANY_GPU
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return replace(card, name=name, memory_gib=free / GIB, bf16=bf16)
    name = "CPU" if device.type == "cpu" else device.type.upper()
    return Device(name, host_memory_bytes() / GIB, is_gpu=False)
