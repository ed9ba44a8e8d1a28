import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from libs.data import builtin_text, corpora_of, load_tokenizer, saved_tokenizer, train_bpe
from libs.data.tokens import vocabularies
from libs.data.tokens.tokenizer import TiktokenTokenizer, format_ranks
from libs.errors import UserError
from tests.tiny_tokenizer import tiny_tokenizer

TEXT = "It's 1234567 o'clock.  \n\n\tdef naïve(x):   \n    return '你好 🙂'  "
KINDS = ["bytes", "bpe", "file", "transformers", *vocabularies.ENCODINGS]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    (folder / "text.txt").write_text(builtin_text()[:60_000] + " 1234567 123 4567" * 50, "utf-8")
    bpe = train_bpe(corpora_of(folder / "text.txt"), 600)
    (folder / "own.tiktoken").write_text(format_ranks(bpe._ranks))
    tiny_tokenizer().save_pretrained(folder / "tiny")
    found = {"bytes": load_tokenizer("bytes"), "bpe": bpe}
    found |= {
        "file": load_tokenizer(str(folder / "own.tiktoken")),
        "transformers": load_tokenizer(str(folder / "tiny")),
    }
    # Each encoding's own way of splitting words, and a gap before its special tokens, on a small vocabulary.
    for name in vocabularies.ENCODINGS:
        special = {"<|endoftext|>": 601, "<|endofprompt|>": 604}
        ranks = bpe._ranks | {b"34": 599} if b"34" not in bpe._ranks else bpe._ranks | {b"\xff\xff": 599}
        found[name] = TiktokenTokenizer(name, ranks, vocabularies._encoding(name).pattern, special)
    return found


@pytest.fixture
def no_network(monkeypatch, tmp_path):
    def unreachable(*args, **kwargs):
        raise ConnectionError("unreachable")

    monkeypatch.setenv("LADLE_CACHE", str(tmp_path))
    monkeypatch.setattr("tiktoken.load.load_tiktoken_bpe", unreachable)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)


@given(st.sampled_from(KINDS), st.text(st.characters(codec="utf-8")))
def test_any_text_comes_back_as_it_went_in(tokenizers, kind, text):
    assert tokenizers[kind].decode(tokenizers[kind].encode(text)) == text


@pytest.mark.parametrize("kind", KINDS)
def test_text_that_spells_the_end_of_text_stays_text(tokenizers, kind):
    tokenizer = tokenizers[kind]
    assert tokenizer.eot_id not in tokenizer.encode(f"a{tokenizer.decode([tokenizer.eot_id])}b")


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_tokenizer_is_the_same_one(tokenizers, kind, tmp_path):
    tokenizers[kind].save(tmp_path)
    for loaded in (saved_tokenizer(tmp_path), load_tokenizer(str(tmp_path))):
        assert (loaded.name, loaded.fingerprint) == (tokenizers[kind].name, tokenizers[kind].fingerprint)
        assert loaded.encode(TEXT) == tokenizers[kind].encode(TEXT)


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_gives_the_same_ids_in_plain_transformers(tokenizers, kind, tmp_path):
    from transformers import AutoTokenizer

    tokenizer, text = tokenizers[kind], TEXT + builtin_text()[:5000] + TEXT
    tokenizer.to_transformers().save_pretrained(tmp_path)
    exported = AutoTokenizer.from_pretrained(tmp_path)
    assert exported.encode(text, add_special_tokens=False) == tokenizer.encode(text)
    assert (exported.eos_token_id, len(exported)) == (tokenizer.eot_id, tokenizer.vocab_size)
    assert exported.decode(tokenizer.encode(text)) == text


def test_ids_that_stand_for_nothing_are_known_and_not_decoded(tokenizers):
    tokenizer = tokenizers["cl100k_base"]
    assert tokenizer.unassigned_ids == (600, 602, 603)
    assert tokenizer.decode([*tokenizer.encode("a"), 600, 9999]) == "a"


def test_a_trained_bpe_has_the_size_asked_for_and_compresses(tokenizers):
    text = builtin_text()[:5000]
    assert tokenizers["bpe"].vocab_size == 600 and len(tokenizers["bpe"].encode(text)) < 0.6 * len(text)


def test_a_newer_saved_tokenizer_is_refused_by_name(tokenizers, tmp_path):
    tokenizers["bytes"].save(tmp_path)
    (tmp_path / "tokenizer" / "ladle_tokenizer.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(UserError, match="format version 2"):
        saved_tokenizer(tmp_path)


@pytest.mark.parametrize(("name", "size"), [("r50k_base", 50257), ("cl100k_base", 100277), ("o200k_base", 200019)])
def test_an_encoding_is_downloaded_once_and_has_tiktokens_special_ids(no_network, monkeypatch, name, size):
    with monkeypatch.context() as patch:
        patch.setattr("tiktoken.load.load_tiktoken_bpe", lambda *_: {bytes([i]): i for i in range(256)})
        load_tokenizer(name)
    assert load_tokenizer(name).vocab_size == size


@pytest.mark.parametrize("name", vocabularies.ENCODINGS)
def test_an_encoding_that_cannot_be_downloaded_says_what_to_fetch(no_network, name):
    with pytest.raises(UserError, match=rf"Fetch https://\S+/{name}\.tiktoken"):
        load_tokenizer(name)


def test_a_mistaken_name_or_file_is_refused(tmp_path):
    whole = "".join(f"{base64.b64encode(bytes([i])).decode()} {i}\n" for i in range(256))
    files = {"cut.tiktoken": whole[:80], "r50k_base.tiktoken": whole, "page.tiktoken": "<html>"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    causes = {"cut": "cut.tiktoken", "r50k_base": "whole vocabulary", "page": ":1: expected", "absent": "no such file"}
    for stem, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            load_tokenizer(str(tmp_path / f"{stem}.tiktoken"))
    with pytest.raises(UserError, match="Did you mean cl100k_base"):
        load_tokenizer("cl100k")
    with pytest.raises(UserError, match="--vocab_size over 257"):
        train_bpe(corpora_of(None), 100)


@pytest.mark.slow
def test_r50k_is_built_from_gpt2_when_tiktokens_host_is_unreachable(monkeypatch, tmp_path):
    def unreachable(*args):
        raise ConnectionError("unreachable")

    monkeypatch.setenv("LADLE_CACHE", str(tmp_path))
    monkeypatch.setattr("tiktoken.load.load_tiktoken_bpe", unreachable)
    r50k, text = load_tokenizer("r50k_base"), TEXT + builtin_text()[:200_000]
    gpt2 = load_tokenizer("openai-community/gpt2")
    assert r50k.encode(text) == gpt2.encode(text) == r50k.to_transformers().encode(text)
    assert r50k.signature == gpt2.signature
    (tmp_path / "copy.tiktoken").write_text(format_ranks(r50k._ranks))
    assert load_tokenizer(str(tmp_path / "copy.tiktoken")).fingerprint == r50k.fingerprint
