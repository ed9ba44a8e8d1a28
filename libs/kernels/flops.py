"""The one way in which Ladle counts a model's work. The `mfu` metric and the benchmarks both use it."""


def training_flops(
    trained: float, frozen: float = 0, *, forward_only: float = 0, attention_width: int = 0, seq_len: int = 0
) -> float:
    """The floating-point operations that training needs for one token, in the forward and backward passes.

    The first three arguments count the weights that a token is multiplied by. So they include the output head, but
    not an embedding lookup, nor the experts that the token does not visit.

    - `trained` weights cost 6 FLOPs each: 2 in forward, 2 for the input's gradient and 2 for their own gradient.
    - `frozen` weights cost 4, because they get no gradient of their own.
    - `forward_only` weights cost 2. They are in the layers below the lowest trained one, which backward skips.

    `attention_width` is heads × head size, summed over the layers. Attention is causal, so a query sees half of its
    `seq_len` tokens on average. (nanoGPT and PaLM count all of them, and so report a higher MFU for the same speed.)

    Elementwise operations are not counted, nor is anything that activation checkpointing computes a second time.
    """
    return 6 * trained + 4 * frozen + 2 * forward_only + 6 * attention_width * seq_len
