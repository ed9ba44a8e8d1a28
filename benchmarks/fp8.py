"""--fp8 against bfloat16: picotron_tp's own step, compiled, on four layers of Llama-3.1-8B's shape.

The vocabulary is cut to the bytes', so that the head does not weigh more than it does in the whole model of 32 layers.
"""

import tempfile
from functools import partial
from typing import Any

from benchmarks.harness import Bench, Report
from benchmarks.recipes import report_each_loss, run_recipe

_SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
_TOY_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}


def fp8(bench: Bench) -> None:
    flags: dict[str, Any] = {"device": bench.device.type, "global_batch_size": 8, "micro_batch_size": 1}
    flags |= {"num_hidden_layers": 4, "learning_rate": 1e-5, "val_fraction": 0, "eval_interval": 0}
    if bench.toy:
        flags |= _TOY_SIZES | {"seq_len": 16, "dtype": "float32"}
    else:
        flags |= _SIZES | {"seq_len": 8192, "dtype": "bfloat16", "compile": True}
    bench.compare(
        "Four layers of Llama-3.1-8B's shape, 8 rows a step",
        {"fp8": partial(_train, flags | {"fp8": True}), "bfloat16": partial(_train, flags)},
        steps=6,
        warmup=2,
        tolerance=5e-2,
        tokens=8 * flags["seq_len"],
        target="1.25x",
    )


def _train(flags: dict[str, Any], report: Report) -> None:
    report_each_loss(report)
    with tempfile.TemporaryDirectory() as folder:
        run_recipe("picotron_tp", flags | {"output_dir": folder})


GPU_PARTS = {"fp8": fp8}
