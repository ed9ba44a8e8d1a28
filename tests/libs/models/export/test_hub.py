import json
import logging
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from libs.errors import UserError
from libs.models import HubRepository, Pretrained, export_model
from tests.launch import ROOT
from tests.mock_hub import MockHub
from tests.tiny_models import save_tiny_model


@pytest.fixture
def hub():
    with MockHub() as hub:
        yield hub


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    export_model(Pretrained(save_tiny_model(folder / "base")), [], folder / "export")
    return folder / "export"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_an_upload_makes_a_private_repository_with_exactly_the_exports_files(hub, export):
    repository = HubRepository("tuned")
    assert hub.files == {}
    assert repository.upload(export) == f"{hub.url}/someone/tuned"
    assert hub.files == {"someone/tuned": contents(export)} and hub.private == {"someone/tuned": True}


def test_an_upload_removes_an_earlier_models_weights_and_keeps_other_files(hub, export):
    earlier = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "adapter_config.json", "paper.pdf"]
    hub.files["team/tuned"] = dict.fromkeys(earlier, b"old")
    HubRepository("team/tuned").upload(export)
    assert hub.files["team/tuned"] == contents(export) | {"paper.pdf": b"old"}


def test_an_upload_holds_no_inherited_file_and_no_local_path_and_still_loads(hub, export, tmp_path, caplog):
    folder = shutil.copytree(export, tmp_path / "export")
    planted = {
        "config.json": {"_name_or_path": "runs/SECRET", "tower": {"weights": ["/home/SECRET/clip"]}},
        "tokenizer_config.json": {"tokenizer_file": "/home/SECRET/tokenizer.json", "pad_token": "/no_think"},
    }
    for name, keys in planted.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | keys))
    for name in ("completions.jsonl", "notes.txt", "train.py"):
        (folder / name).write_text("SECRET")
    before = contents(folder)
    with caplog.at_level(logging.INFO, "libs"):
        HubRepository("tuned").upload(folder)
    sent = hub.files["someone/tuned"]
    assert sent.keys() == contents(export).keys() and b"SECRET" not in b"".join(sent.values())
    assert "'completions.jsonl', 'notes.txt', 'train.py'" in caplog.text and contents(folder) == before
    for name, content in sent.items():
        (tmp_path / name).write_bytes(content)
    assert AutoTokenizer.from_pretrained(tmp_path).pad_token == "/no_think"
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.tower == {"weights": [None]}


@pytest.mark.parametrize(("base", "uploaded"), [("/home/SECRET/base", None), ("someone/base", "someone/base")])
def test_an_uploaded_adapter_names_its_base_only_if_that_is_on_the_hub(hub, tmp_path, base, uploaded):
    folder = shutil.copytree(ROOT / "tests/formats/esft-adapter-v1/adapter", tmp_path / "adapter")
    keys = {"adapter_origin.json": "base_model", "adapter_config.json": "base_model_name_or_path"}
    for name, key in keys.items():
        (folder / name).write_text(json.dumps({key: base}))
    HubRepository("tuned").upload(folder)
    assert hub.files["someone/tuned"].keys() == contents(folder).keys()
    for name, key in keys.items():
        assert json.loads(hub.files["someone/tuned"][name]) == {key: uploaded}
        assert json.loads((folder / name).read_text()) == {key: base}


@pytest.mark.parametrize(
    ("name", "token", "cause"),
    [
        ("a/b/c", "hf_write", "not a repository name"),
        ("my model", "hf_write", "not a repository name"),
        ("tuned", "", "not logged in"),
        ("tuned", "hf_expired", "rejects your token"),
        ("tuned", "hf_read", "read-only"),
        ("library/tuned", "hf_write", "you may write to someone, team, but not to library"),
    ],
)
def test_a_bad_name_or_login_is_refused_before_anything_is_created(hub, monkeypatch, name, token, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match=cause):
        HubRepository(name)
    assert hub.files == {}


def test_a_failed_upload_says_that_the_export_is_complete(hub, export):
    hub.refuses_commits = True
    with pytest.raises(UserError, match=r"upload to someone/tuned failed.*is complete"):
        HubRepository("tuned").upload(export)
