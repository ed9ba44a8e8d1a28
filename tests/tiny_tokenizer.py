"""A byte-level BPE chat tokenizer that is built offline in milliseconds.

It has the traits that make chat data hard: pad equals end-of-turn, the template has no generation markers and
adds a default system prompt, and some merges cross the end of a prompt.
"""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\nBe brief.<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
"""Like SmolLM2's, it ignores tools."""

VOCAB_SIZE = 320

_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_WORDS = [
    "system",
    "user",
    "assistant",
    "User",
    "Assistant",
    "ĊĊ",
    "Ġthe",
    "Ġand",
    "Ġis",
    "Ġof",
    "Ġto",
    "ing",
]


def tiny_tokenizer(chat_template=CHATML, eos_token="<|im_end|>", bos_token="<|endoftext|>"):
    """Has VOCAB_SIZE ids. For a base model's, pass chat_template=None and eos_token="<|endoftext|>"."""
    tokens = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = []
    pairs = [(word[:end], word[end]) for word in _WORDS for end in range(1, len(word))]
    for pair in pairs + [("Ġ", letter) for letter in "abcdefghijklmnopqrstuvwxyz"]:
        if "".join(pair) not in tokens and len(tokens) < VOCAB_SIZE:
            tokens.append("".join(pair))
            merges.append(pair)
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=bos_token,
        eos_token=eos_token,
        pad_token=eos_token,
        chat_template=chat_template,
    )
