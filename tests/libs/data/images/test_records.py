"""Records with images, from their files to the steps."""

import base64
import json
import pickle
import threading
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from libs.data import Batching, Branch, ChatData, ChatOptions, Forest, read_text
from libs.data.chat import cache
from libs.data.images.processor import Images
from libs.errors import UserError
from tests.tiny_vision import answer, load_processor, plain_inputs, question, save_picture, save_vision_model

ASK, SAY = "What is it?", "a cat"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("base"))


@pytest.fixture
def read(base, tmp_path):
    save_picture(tmp_path / "cat.png", 1)
    save_picture(tmp_path / "dog.png", 2)

    def read(records, fetch=False, **options):
        if isinstance(records, list):
            (tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.images = Images(base, tokenizer.image_token_id, {}, False, fetch)
        path = tmp_path / "data.jsonl" if isinstance(records, list) else records
        return ChatData(ChatOptions(str(path), **options), tokenizer)

    return read


def asked(image, words=ASK):
    return {"image": image, "question": words, "answer": SAY}


def chat(content, **keys):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": SAY}], **keys}


def with_part(part):
    return chat([part, {"type": "text", "text": ASK}])


def keys_of(examples):
    return [set(ids[ids < 0].tolist()) for (ids, _, _), *_ in examples]


def test_every_layout_gives_the_ids_of_the_processor(read, base, tmp_path):
    text = base64.b64encode((tmp_path / "cat.png").read_bytes()).decode()
    turns = [{"from": "human", "value": f"<image>{ASK}"}, {"from": "gpt", "value": SAY}]
    layouts = [
        asked("cat.png"),
        {"image": "cat.png", "conversations": turns},  # LLaVA
        chat(f"<image>{ASK}", images=["cat.png"]),  # LLaMA-Factory
        with_part({"type": "image", "text": None}) | {"images": [str(tmp_path / "cat.png")]},  # TRL
        with_part({"type": "image", "path": "cat.png"}),  # Axolotl
        with_part({"type": "image", "base64": text}),
        with_part({"type": "image", "image": (tmp_path / "cat.png").as_uri()}),  # Qwen
        with_part({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}", "detail": "low"}}),
        with_part({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}}),
        {"messages": [{"role": "user", "content": ASK, "images": [text]}, {"role": "assistant", "content": SAY}]},
        {"instruction": ASK, "output": SAY, "photo": "cat.png"},
    ]
    data = read(layouts, columns={"image": "photo"})
    expected = plain_inputs(load_processor(base), [question(ASK, tmp_path / "cat.png"), answer(SAY)])["input_ids"][0]
    (first,), *others = data.train
    assert np.where(first.ids < 0, data.images.token_id, first.ids).tolist() == expected[:-1].tolist()
    assert [each.ids.tolist() for (each,) in others] == [first.ids.tolist()] * (len(layouts) - 1)
    assert "unused" not in data.summary() and "1 different images, of 20 to 20 tokens" in data.summary()


@pytest.mark.parametrize("form", ["parquet", "folder"])
def test_embedded_images_are_read_from_parquet_and_from_a_datasets_folder(read, tmp_path, form):
    import datasets

    records = [chat(f"<image>{ASK}<image>", images=["cat.png", "dog.png"]), chat(ASK, images=[])]
    rows = [
        each | {"images": [{"bytes": (tmp_path / name).read_bytes(), "path": "gone.png"} for name in each["images"]]}
        for each in records
    ]
    table = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    table.to_parquet(path := tmp_path / "a.parquet") if form == "parquet" else table.save_to_disk(
        path := tmp_path / "a"
    )
    embedded, from_files = read(path, keep_prompts=True), read(records)
    assert embedded.train.fingerprint == from_files.train.fingerprint
    assert list(map(len, keys_of(embedded.train))) == [2, 0]
    again = embedded.encode(embedded.prompts(embedded.train)[0].record)  # As `ladle generate` reads a held-out record.
    assert again[0].ids.tolist() == embedded.train[0][0].ids.tolist()


def test_equal_images_share_tokens_and_different_ones_never_do(read, tmp_path):
    (tmp_path / "copy.png").write_bytes((tmp_path / "cat.png").read_bytes())
    (cat,), (copy,), (dog,) = read([asked("cat.png"), asked("copy.png"), asked("dog.png")]).train
    assert len(Forest.of([cat, copy])) == len(cat.ids)
    assert len(Forest.of([cat, dog])) == 2 * len(cat.ids) - (cat.ids < 0).argmax()
    alike = Branch(np.where(cat.ids < 0, cat.ids - 2**32, cat.ids), cat.trained)  # Sorting sees only 32 bits.
    assert len(Forest.of([cat, alike])) == len(Forest.of([cat, dog]))


def test_a_tokenizer_that_has_seen_images_can_be_pickled(read):
    data = read([asked("cat.png")])
    assert pickle.loads(pickle.dumps(data.template.tokenizer)).images.known == data.images.known


def test_a_cut_never_goes_through_an_image(read, tmp_path):
    messages = [question("Hi", tmp_path / "cat.png"), answer("hi"), question(ASK, tmp_path / "dog.png"), answer(SAY)]
    (whole,) = read([{"messages": messages}]).train[0]
    second = np.flatnonzero(whole.ids < 0)[20:]
    for seq_len in (second[0] + 1, second[10], second[-1]):
        data = read(tmp_path / "data.jsonl", seq_len=int(seq_len), overlong="cut")
        forest = data.train.batches(Batching(1, 1, int(seq_len)))[1].micro_batches[0]["forest"]
        assert (forest.input_ids < 0).sum() == 20 and forest.input_ids.tolist() == data.train[0][0].ids.tolist()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (asked("gone.png"), "gone.png does not exist"),
        (asked("data.jsonl"), "is damaged"),
        (asked(["cat.png"] * 513), "over 512 images"),
        (asked("."), "does not exist"),
        (asked("a\0b"), "does not exist"),
        (asked("data:image/png;base64,x"), "not valid base64"),
        (asked({"width": 3}), "must be a path or the bytes"),
        (chat("<image><image>", images=["cat.png"]), "1 image.s., but its messages have places for 2"),
        (with_part({"type": "image"}), "0 image.s., but its messages have places for 1"),
        ({"text": "A cat.", "image": "cat.png"}, "only conversations can have images"),
        ({"input_ids": [5, 6, 7], "images": ["cat.png"]}, "only conversations can have images"),
        (asked("cat.png") | {"answer": [{"type": "image", "path": "dog.png"}]}, "can write only text"),
        (asked("cat.png") | {"answer": "an <image>"}, "<image> 2 time"),
        (asked("cat.png") | {"audio": "a.wav"}, '"audio"'),
        (asked("cat.png") | {"videos": ["a.mp4"]}, '"videos"'),
        (with_part({"type": "video", "path": "a.mp4"}), "--ignore_keys video"),
    ],
)
def test_a_bad_image_is_refused_with_its_line(read, record, message):
    with pytest.raises(UserError, match=f"data.jsonl:2: .*{message}"):
        read([asked("cat.png"), record])


def test_a_changed_or_missing_image_is_noticed_although_the_tokens_are_cached(read, tmp_path):
    (tmp_path / "copy.png").write_bytes((tmp_path / "cat.png").read_bytes())
    before = read([asked("copy.png"), asked("cat.png")])
    save_picture(tmp_path / "copy.png", 5)
    after = read(tmp_path / "data.jsonl")
    assert after.train.fingerprint != before.train.fingerprint and len(set().union(*keys_of(after.train))) == 2
    (tmp_path / "cat.png").unlink()
    with pytest.raises(UserError, match=r"data\.jsonl:2: the image .* does not exist"):
        read(tmp_path / "data.jsonl")
    assert len(read(tmp_path / "data.jsonl", skip_bad_records=True).train) == 1
    save_picture(tmp_path / "cat.png", 1)
    assert len(read(tmp_path / "data.jsonl", skip_bad_records=True).train) == 2


def test_an_image_that_changes_while_the_data_is_tokenized_costs_no_record(read, tmp_path, monkeypatch):
    write = cache._write

    def write_and_then_change(*arguments):
        write(*arguments)
        save_picture(tmp_path / "cat.png", 5, (9, 9))
        monkeypatch.setattr(cache, "_write", write)

    monkeypatch.setattr(cache, "_write", write_and_then_change)
    assert len(read([asked("cat.png"), asked("dog.png")]).train) == 2


def test_a_linked_data_file_gets_the_images_beside_the_link(read, tmp_path):
    first = read([asked("cat.png")])
    (other := tmp_path / "other").mkdir()
    (other / "data.jsonl").symlink_to(tmp_path / "data.jsonl")
    save_picture(other / "cat.png", 5)
    assert keys_of(read(other / "data.jsonl").train) != keys_of(first.train)


def test_the_number_of_images_is_not_bound_by_the_limit_for_small_files(read, album, monkeypatch):
    monkeypatch.setattr(read_text, "__defaults__", (8000,))
    assert len(read(album[:75]).images.known) == 75


def test_a_url_is_fetched_only_when_the_flag_allows_it(read, tmp_path, monkeypatch):
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/cat.png"
        records = [with_part({"type": "image", "url": url}), asked(url), asked("cat.png")]
        with pytest.raises(UserError, match=r"data\.jsonl:1: .* pass --fetch_images"):
            read(records)
        assert not requests
        assert len(set().union(*keys_of(read(records, fetch=True).train))) == 1 and requests == ["/cat.png"]
        with pytest.raises(UserError, match=r"data\.jsonl:1: .*could not be downloaded"):
            read([asked(url + "x")], fetch=True)
        server.shutdown()


@pytest.fixture
def album(tmp_path):
    """600 records, so that several workers read them: 75 images with 7 questions each, and 75 records with none."""
    names = [Path(save_picture(tmp_path / f"{seed}.png", seed, (8, 8))).name for seed in range(75)]
    return [asked(name, f"Question {number}") for number in range(7) for name in names] + [
        chat(f"Question {number}") for number in range(75)
    ]


def test_a_held_out_split_shares_no_image_with_training(read, album, tmp_path, caplog):
    album += [chat("<image><image>", images=[f"{at}.png", f"{at + 1}.png"]) for at in range(0, 60) if at % 4]
    read(album)
    for seed in range(5):
        data = read(tmp_path / "data.jsonl", val_set_size=0.2, seed=seed)
        assert not set().union(*keys_of(data.train)) & set().union(*keys_of(data.dev))
        assert 129 <= len(data.dev) < 129 + 31 and len(data.train) + len(data.dev) == len(album)
    (tmp_path / "dev.jsonl").write_text(json.dumps(asked("3.png", "A new question")))
    read(tmp_path / "data.jsonl", dev_path=str(tmp_path / "dev.jsonl"))
    assert "1 of the examples in --dev_path have an image that is also trained on" in caplog.text


@pytest.mark.slow
def test_an_epoch_has_every_example_once_and_keeps_those_of_an_image_together(read, album):
    data = read(album[:-1])
    batches, keys = data.train.batches(Batching(16, 16, 128)), keys_of(data.train)
    epochs = [[batches.indices(epoch * len(batches) + step + 1) for step in range(len(batches))] for epoch in (0, 1)]
    assert epochs[0] != epochs[1]
    for steps in epochs:
        assert Counter(index for step in steps for index in step) == Counter(range(599))
        assert sum(len(set().union(*(keys[index] for index in step))) for step in steps) <= 3 * 75  # At random, 480.
    assert data.train.batches(Batching(16, 16, 128, shuffle=False)).indices(2) == list(range(16, 32))
