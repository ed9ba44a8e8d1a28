"""Object storage, through a file system that serves a local folder under the three protocols' names."""

import gzip
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from libs.data import (
    Batching,
    TokenData,
    corpora_of,
    load_tokenizer,
    parse_sources,
    prepare_folder,
    read_records,
    train_bpe,
)
from libs.data.files import remote
from libs.errors import UserError
from tests.damage import flip_byte
from tests.mock_storage import mock_storage

BATCHING = Batching(8, 8, 32)


@pytest.fixture
def storage(tmp_path, monkeypatch):
    monkeypatch.setenv("LADLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(remote.time, "sleep", lambda seconds: None)
    (tmp_path / "bucket").mkdir()
    with mock_storage(tmp_path) as storage:
        yield storage


@pytest.fixture
def bucket(tmp_path, storage):
    return tmp_path / "bucket"


def rows(path, steps=3, **options):
    batches = TokenData(path, **options).batches(BATCHING)[0]
    return [batches[step].micro_batches[0]["input_ids"].tolist() for step in range(1, steps + 1)]


def save(path, tokens):
    np.save(path, np.random.default_rng(0).integers(0, 999, tokens, np.uint16))


@pytest.mark.parametrize("protocol", ["s3", "gs", "hf"])
def test_a_mix_of_remote_shards_and_prepared_data_gives_the_local_batches(bucket, protocol):
    (bucket / "a.txt").write_text("one two three four five " * 9000)
    prepare_folder(
        corpora_of(bucket / "a.txt"), train_bpe(corpora_of(bucket / "a.txt"), 260), bucket / "text", val_fraction=0.1
    )
    (bucket / "shards").mkdir()
    for number in (1, 2, 10):
        np.save(bucket / "shards" / f"{number}.npy", np.arange(40_000 + number) % 260)
    (bucket / "shards" / "README.md").write_text("not data")
    mix = "{0}/text:2,{0}/shards:1,{0}/shards/1*.npy:1"
    assert rows(mix.format(f"{protocol}://bucket")) == rows(mix.format(bucket))
    assert TokenData(f"{protocol}://bucket/text").tokenizer.name == "bpe"


def test_remote_records_are_read_in_any_format_and_split(bucket):
    records = [{"text": f"record {number} " * 50} for number in range(2000)]
    (bucket / "train.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    pq.write_table(pa.Table.from_pylist(records[:9]), bucket / "test.parquet")
    prepare_folder(corpora_of(bucket / "test.parquet"), load_tokenizer("bytes"), bucket / "tokens")
    assert [record.data for record in read_records("s3://bucket")] == records
    assert [record.data for record in read_records("s3://bucket@test")] == records[:9]
    assert rows("s3://bucket/") == rows(bucket)


def test_a_stream_is_read_ahead_in_few_requests(bucket, storage):
    (bucket / "a.txt").write_bytes(content := np.random.default_rng(0).bytes(5_000_000))
    with remote.as_path("s3://bucket/a.txt").open("rb") as file:
        assert b"".join(iter(lambda: file.read(1000), b"")) == content
    assert len(storage.reads) < 9


def test_a_step_fetches_only_its_blocks_and_a_warm_cache_needs_no_read(bucket, storage, tmp_path):
    with open(bucket / "a.bin", "wb") as file:
        file.truncate(10**10)
    batches = TokenData("s3://bucket/a.bin", vocab_size=9).batches(BATCHING)[0]
    for most in (8 * 2**17, 0):
        storage.reads.clear()
        assert batches[1].tokens == 256 and most // 4 <= sum(storage.reads) <= most


def test_the_cache_stays_within_its_limit_and_a_damaged_block_is_fetched_again(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("LADLE_REMOTE_CACHE_GB", "0.017")
    save(bucket / "a.npy", 20_000_000)
    expected = rows(bucket / "a.npy", 50, vocab_size=999)
    assert rows("s3://bucket/a.npy", 50, vocab_size=999) == expected
    blocks = list((tmp_path / "cache" / "remote").glob("*/*"))
    assert 10e6 < sum(block.stat().st_size for block in blocks) <= 17e6
    for block in blocks:
        flip_byte(block)
    assert rows("s3://bucket/a.npy", 50, vocab_size=999) == expected


def test_a_replaced_file_is_never_served_from_the_cache(bucket):
    for word in ("first", "other"):
        (bucket / "a.txt").write_text(word * 99)
        assert rows("s3://bucket/a.txt") == rows(bucket / "a.txt")


def test_a_file_that_is_replaced_under_a_run_is_refused(bucket, monkeypatch):
    monkeypatch.setattr(remote, "_SECONDS_BETWEEN_CHECKS", 0)
    monkeypatch.setenv("LADLE_REMOTE_CACHE_GB", "0")
    save(bucket / "a.npy", 9999)
    batches = TokenData("s3://bucket/a.npy", vocab_size=999).batches(BATCHING)[0]
    flip_byte(bucket / "a.npy")
    with pytest.raises(UserError, match="changed while"):
        batches[1]


def test_a_read_is_tried_again_and_then_refused_by_name(bucket, storage, monkeypatch, caplog):
    save(bucket / "a.npy", 999)
    storage.errors += [ConnectionError("down"), FileNotFoundError("starting"), TimeoutError()]
    assert rows("s3://bucket/a.npy", vocab_size=999) == rows(bucket / "a.npy", vocab_size=999)
    assert caplog.text.count("Trying again") == 1
    shutil.copy(bucket / "a.npy", bucket / "b.npy")
    monkeypatch.setattr(remote, "_RETRY_SECONDS", 1e-9)
    storage.errors += [ConnectionError("down")]
    with pytest.raises(UserError, match=r"s3://bucket/b.npy: cannot be read \(ConnectionError: down"):
        rows("s3://bucket/b.npy", vocab_size=999)


@pytest.mark.parametrize("name", ["s3://bucket/absent.bin:2", "s3://absent", "gs://bucket/*.bin"])
def test_a_missing_remote_source_is_refused_by_name(bucket, name):
    with pytest.raises(UserError, match=r"://.*: no such file or folder"):
        parse_sources(name)


def test_the_hubs_own_client_fetches_only_the_blocks_of_a_data_sets_file(tmp_path, monkeypatch):
    save(tmp_path / "a.npy", 500_000)
    content, sent = (tmp_path / "a.npy").read_bytes(), []
    listing = [{"type": "file", "path": "a.npy", "size": len(content), "oid": "1"}]

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if "/resolve/" in self.path:
                first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
                sent.append(body := content[first : last + 1])
            elif "/paths-info/" in self.path:
                body = json.dumps(listing * (b"paths=a.npy&" in asked + b"&")).encode()
            else:
                body = json.dumps(listing if "/tree/" in self.path else {"id": "me/data"}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("LADLE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setitem(
            fsspec.config.conf, "hf", {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        )
        for name in ("hf://datasets/me/data/a.npy", "hf://datasets/me/data", "hf://datasets/me/data/*.npy"):
            assert rows(name, vocab_size=999) == rows(tmp_path / "a.npy", vocab_size=999)
        server.shutdown()
    assert len(sent[0]) < 2**17 and sum(map(len, sent)) < 1.01 * len(content)
