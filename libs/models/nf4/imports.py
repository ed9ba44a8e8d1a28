"""Importing bitsandbytes and torchao without their side effects.

If they are installed, transformers and peft import both in every run, whether or not anything is quantized.
"""

import importlib.util
import logging
import sys
from functools import cache

from libs.errors import UserError

# By logger: warnings at import that say nothing about a run. Ladle calls none of the kernels that they mention.
_NOISE = {
    "torch.utils._pytree": ("%s is an Enum subclass",),
    "torchao": ("Failed to load", "Skipping import of cpp extensions"),
    "bitsandbytes.backends.cpu.ops": ("Failed to load CPU gemm_4bit_forward",),
}


def _is_not_noise(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_NOISE[record.name])


for _name in _NOISE:
    logging.getLogger(_name).addFilter(_is_not_noise)


def require_bitsandbytes() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError("--quantize nf4 needs bitsandbytes. Install it with: pip install bitsandbytes")


@cache
def import_bitsandbytes() -> None:
    """Import it, if it is installed. Call this before peft would.

    On some CPUs, the import downloads a compiled inference kernel from the Hub with the `kernels` package, and loads
    it. So that package is hidden meanwhile.
    """
    if importlib.util.find_spec("bitsandbytes") is None:
        return
    hidden, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": hidden} if hidden else {})
