import hashlib
from pathlib import Path

from pydantic import create_model

from libs.training import TrainSettings
from libs.training.run.file import write_run_file
from libs.training.run.folder import default_folder, stored_form


def test_a_requeued_job_finds_its_folder_after_an_upgrade_has_added_a_flag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    settings = TrainSettings(seed=3)
    tag = hashlib.sha256(f"7 {settings.model_dump_json(exclude={'patience'})}".encode()).hexdigest()[:8]
    folder = Path("runs", f"{settings.folder.name}-20260101-000000-{tag}")
    folder.mkdir(parents=True)
    write_run_file(folder, {name: value for name, value in stored_form(settings).items() if name != "patience"}, {})
    assert default_folder(settings) == folder != default_folder(TrainSettings(seed=4))


def test_a_requeued_job_finds_its_folder_after_an_upgrade_has_moved_a_flag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    before = create_model("Before", __base__=TrainSettings, a=(int, 1), b=(int, 2))()
    after = create_model("After", __base__=TrainSettings, b=(int, 2), a=(int, 1))()
    folder = default_folder(before)
    folder = folder.with_name(f"{after.folder.name}-20260101-000000-{folder.name[-8:]}")
    folder.mkdir(parents=True)
    write_run_file(folder, stored_form(before), {})
    assert default_folder(after) == folder
