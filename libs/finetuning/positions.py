"""How long a sequence a model was built for."""

import logging

from libs.models import Pretrained

logger = logging.getLogger(__name__)


def max_positions(base: Pretrained) -> int | None:
    """The number of positions in the model's config, including any RoPE scaling. None if the config has no limit."""
    positions = getattr(base.config, "max_position_embeddings", None)
    rope = getattr(base.config, "rope_parameters", None) or {}
    if positions and rope.get("factor"):  # Some configs count the scaling in max_position_embeddings, and some do not.
        return max(positions, int(rope["factor"] * (rope.get("original_max_position_embeddings") or positions)))
    return positions


def too_long_to_answer(base: Pretrained, prompt_tokens: int) -> str | None:
    """Why the model cannot answer a prompt of this length, or None if it can."""
    positions, rope = max_positions(base), getattr(base.config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):  # The generator stops where these begin to rescale.
        positions = rope.get("original_max_position_embeddings", base.config.max_position_embeddings)
    if positions and 0 < positions < prompt_tokens:
        return f"its prompt has {prompt_tokens:,} tokens, and the model has only {positions:,} positions"
    return None


def warn_if_too_long(base: Pretrained, seq_len: int) -> None:
    """Log a warning if `seq_len` is more than the number of positions that the model was built for."""
    if (positions := max_positions(base)) and seq_len > positions:
        logger.warning(
            "--seq_len %d is more than the %d positions that %s was built for (max_position_embeddings). The model "
            "will do badly on longer examples. Unless you mean to extend its context, pass --seq_len %d.",
            *(seq_len, positions, base.name, positions),
        )
