"""What the server that forks the tests' processes has imported, so that they need not."""

import gc
import importlib
import inspect
import sys

MODULES = """
    torch._dynamo torch.distributed.checkpoint torch.distributed.fsdp torch.distributed.pipelining
    torch.distributed.tensor.parallel transformers.models.auto.modeling_auto transformers.models.auto.tokenization_auto
    transformers.models.llama.modeling_llama peft pytest libs.training libs.models libs.kernels
    transformers.models.deepseek_v2.modeling_deepseek_v2 matplotlib.figure matplotlib.backends.backend_agg
"""

sys.dont_write_bytecode = False  # Else each of hundreds of processes would compile the same files anew.
for name in MODULES.split():
    importlib.import_module(name)
importlib.import_module("libs.training.run.file").library_versions()
inspect.getmodule(inspect.currentframe())  # Fills a cache that pydantic and torch.library both use.
gc.freeze()  # A child's collector would otherwise touch, and so copy, every page.
