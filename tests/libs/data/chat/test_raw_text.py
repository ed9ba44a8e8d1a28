import gzip
import random

import numpy as np
import pytest
from pytest import approx
from tokenizers import normalizers, processors

from libs.data import Batching, ChatData, ChatOptions
from libs.errors import UserError
from tests.recipes.sft_llama_fsdp.cases import conversations, write_records
from tests.tiny_tokenizer import tiny_tokenizer


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(["the", "cat", "is", "going", "to", "sea.\n\nÉté"], k=words))


def load(path, tokenizer=None, **options):
    return ChatData(ChatOptions(str(path), **{"seq_len": 64} | options), tokenizer or tiny_tokenizer())


def trained_ids(examples):
    return [token for at in range(len(examples)) for ids, trained, _ in examples[at] for token in ids[trained].tolist()]


@pytest.mark.parametrize("has_start", [False, True])
def test_every_token_of_a_long_text_is_trained_once_in_rows_that_fit(tmp_path, has_start):
    tokenizer, texts = tiny_tokenizer(), [prose(300), "the cat", prose(60_000, 1)]  # The last is tokenized in pieces.
    if has_start:  # As Llama 2's does, this one also puts a space before every text.
        start = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
        tokenizer.backend_tokenizer.post_processor = start
        tokenizer.backend_tokenizer.normalizer = normalizers.Prepend(" ")
    wanted = [token for text in texts for token in [*tokenizer.encode(text)[1:], tokenizer.eos_token_id]]
    (tmp_path / "book.txt.gz").write_bytes(gzip.compress("<|endoftext|>".join(texts).encode()))
    for path in (tmp_path / "book.txt.gz", write_records(tmp_path / "a.jsonl", [{"text": text} for text in texts])):
        data = load(path, tokenizer)
        assert trained_ids(data.train) == wanted and data.train.lengths.max() == 64
        assert all(data.train[at][0].ids[0] == 0 for at in range(20)) == has_start
        assert "are long texts, split into rows" in data.summary()
    batch = data.train.batches(Batching(7, 1, 64, shuffle=False))[1]
    assert batch.tokens == sum(each["forest"].target_counts.sum() for each in batch.micro_batches) == 7 * 63


def test_texts_and_chats_share_a_file_and_one_text_gives_validation_rows(tmp_path):
    chats = conversations(5)
    data = load(write_records(tmp_path / "both.jsonl", [*chats[:2], {"text": prose(200)}, *chats[2:]]), seq_len=128)
    alone = load(write_records(tmp_path / "chats.jsonl", chats), seq_len=128).train
    assert [data.train[at][0].ids.tolist() for at in (0, 1, -3, -2, -1)] == [each[0].ids.tolist() for each in alone]

    (tmp_path / "book.txt").write_text(prose(2000))
    whole, split = load(tmp_path / "book.txt"), load(tmp_path / "book.txt", val_set_size=5)
    assert len(split.dev) == 5
    assert sorted(trained_ids(split.train) + trained_ids(split.dev)) == sorted(trained_ids(whole.train))


def test_text_mixes_with_chats_by_trained_tokens(tmp_path):
    (tmp_path / "book.txt").write_text(prose(3000))
    chats = write_records(tmp_path / "chats.jsonl", conversations(40))
    examples = load(f"{tmp_path}/book.txt:0.3,{chats}:0.7", seq_len=128).train
    drawn = np.array(examples.batches(Batching(4000, 1, 128)).indices(1))
    tokens = np.array([examples[at][0].trained.sum() for at in range(len(examples))])[drawn]
    assert tokens[drawn < examples.sizes[0]].sum() / tokens.sum() == approx(0.3, abs=0.005)
    assert load(f"{chats}:0.3,{chats}:0.7", seq_len=128).train.weights == [0.3, 0.7]


def test_a_run_that_has_begun_keeps_its_texts_and_its_mix(tmp_path):
    texts = write_records(tmp_path / "texts.jsonl", [{"text": prose(300)}, {"text": "the cat"}])
    chats = write_records(tmp_path / "chats.jsonl", conversations(5))
    examples = load(f"{texts}:0.3,{chats}:0.7", seq_len=128, reader_version=1).train
    assert examples.mix == [(1, 0.3), (5, 0.7)]
    (tmp_path / "book.txt").write_text(prose(30))
    with pytest.raises(UserError, match="not valid JSON"):
        load(tmp_path / "book.txt", reader_version=1)


@pytest.mark.parametrize(("overlong", "lost"), [("drop", 100), ("cut", 36)])
def test_a_warning_counts_the_tokens_that_are_left_out(tmp_path, caplog, overlong, lost):
    load(write_records(tmp_path / "ids.jsonl", [{"input_ids": [5] * n} for n in (60, 100, 40)]), overlong=overlong)
    assert f"That leaves out {lost} of its 200 tokens, or {lost / 2:.1f}%." in caplog.text


def test_a_text_file_in_another_encoding_is_refused_with_its_line(tmp_path):
    (tmp_path / "book.txt").write_bytes("the cat\nis going\nété".encode("cp1252"))
    with pytest.raises(UserError, match=r"book\.txt:3: byte 0xe9 is not UTF-8"):
        load(tmp_path / "book.txt")
