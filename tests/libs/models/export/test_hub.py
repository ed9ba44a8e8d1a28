import pytest

from libs.errors import UserError
from libs.models import HubRepository, Pretrained, export_model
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
