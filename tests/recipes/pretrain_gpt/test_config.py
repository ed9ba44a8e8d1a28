import pytest

from libs.errors import UserError
from libs.training.flags.parsing import parse_flags
from tests.launch import load_recipe

Settings = load_recipe("pretrain_gpt", "config").Settings


@pytest.mark.parametrize("flag", ["--d_model", "--depth", "--d_ff_ratio", "--vocab_size"])
def test_an_absurd_model_size_is_refused_with_the_largest_that_is_accepted(flag):
    with pytest.raises(UserError, match=f"{flag}.* is too large"):
        parse_flags(Settings, [flag, "1e12"])


@pytest.mark.parametrize(
    ("preset", "vocab_size", "tokenizer"),
    [("gpt2", 50304, "r50k_base"), ("gpt2", 512, "bytes"), ("modern", 50304, "bytes")],
)
def test_a_gpt2_with_a_padded_vocabulary_reads_text_with_gpt2s_tokenizer(preset, vocab_size, tokenizer):
    assert parse_flags(Settings, ["--config", preset, "--vocab_size", str(vocab_size)]).text_tokenizer == tokenizer
