"""Training from a real S3 server on loopback, SeaweedFS, which is killed and started again in the middle of the run."""

import json
import shutil
import subprocess
import time

import fsspec
import pytest

from libs.data import builtin_text, corpora_of, load_tokenizer, prepare_folder
from tests.launch import free_port, read_metrics, run_script, start_script

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's `weed`")]

TRAIN = "recipes/pretrain_gpt/train.py"
FLAGS = "--d_model 16 --num_layers 1 --seq_len 32 --global_batch_size 4 --train_steps 150 --eval_iters 2 --device cpu"


class Server:
    def __init__(self, folder):
        ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        # With a key and an endpoint, no client looks for credentials anywhere else.
        self.options = {"key": "test", "secret": "test", "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}"}
        user = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
        folder.mkdir()
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        flags = ports | {
            **{"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "master.peers": "none"},
            **{"dir": ".", "s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0, "master.volumeSizeLimitMB": 16},
            **{"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"},
        }
        self._command, self._folder = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())], folder

    def start(self):
        with open(self._folder / "log", "a") as log:
            self._process = subprocess.Popen(self._command, cwd=self._folder, stdout=log, stderr=log)

    def kill(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture
def server(tmp_path, monkeypatch):
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "no_proxy": "*",
    }.items():
        monkeypatch.setenv(name, value)
    server = Server(tmp_path / "server")
    server.start()
    yield server
    server.kill()


def test_a_run_outlasts_a_restart_of_its_storage_with_the_losses_of_local_data(server, tmp_path):
    bucket, text, options = tmp_path / "bucket", builtin_text(), server.options
    bucket.mkdir()
    (bucket / "notes.jsonl").write_text(
        "".join(json.dumps({"text": line}) + "\n" for line in text[:50_000].split("\n\n"))
    )
    (tmp_path / "code.txt").write_text(text[50_000:500_000])
    prepare_folder(corpora_of(tmp_path / "code.txt"), load_tokenizer("bytes"), bucket / "code", val_fraction=0.1)
    mix = "{0}/code:3,{0}/*.jsonl:1"
    run_script(TRAIN, *FLAGS.split(), "--train_path", mix.format(bucket), "--output_dir", tmp_path / "local").ok()

    storage, deadline = fsspec.filesystem("s3", **options), time.monotonic() + 60
    while "Start Seaweed S3" not in (tmp_path / "server" / "log").read_text():
        assert time.monotonic() < deadline
        time.sleep(0.2)
    storage.mkdir("bucket")
    for file in filter(lambda path: path.is_file(), bucket.rglob("*")):
        storage.pipe_file(str(file.relative_to(tmp_path)), file.read_bytes())

    job = start_script(
        *(TRAIN, *FLAGS.split(), "--train_path", mix.format("s3://bucket"), "--output_dir", tmp_path / "remote"),
        env={"LADLE_REMOTE_CACHE_GB": "0"},  # So that every step needs the server.
        before=lambda: fsspec.config.conf.update(s3=options),
    )
    metrics = tmp_path / "remote" / "metrics.jsonl"
    job.wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > 10)
    server.kill()
    job.wait_until(lambda: "Trying again" in job.stderr)
    assert len(read_metrics(tmp_path / "remote")) < 150
    server.start()
    job.wait().ok()
    for key in ("loss", "eval_loss"):
        assert read_metrics(tmp_path / "remote", key) == read_metrics(tmp_path / "local", key)
