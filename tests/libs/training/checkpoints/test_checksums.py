import json
import os
import threading

import pytest
import xxhash

from libs.errors import UserError
from libs.training import open_checkpoint
from libs.training.checkpoints import checksums
from libs.training.checkpoints.checkpoint import DamagedError, best_checkpoint, list_checkpoints
from libs.training.checkpoints.saver import Saver
from tests.damage import flip_byte
from tests.launch import on_ranks
from tests.libs.training.checkpoints.test_checkpoint import make_engine, save


@pytest.fixture
def reads(monkeypatch):
    """Each file that is read for a checksum."""
    seen, checksum = [], checksums._checksum
    monkeypatch.setattr(checksums, "_checksum", lambda path: seen.append(path) or checksum(path))
    return seen


def names_in(run_dir):
    return sorted(os.listdir(run_dir / "checkpoints"))


def test_the_manifest_has_the_xxh3_of_every_file(tmp_path):
    save(make_engine(), tmp_path, 1)
    files = {path.name: path.read_bytes() for path in (tmp_path / "checkpoints/step-1").iterdir()}
    manifest = json.loads(files.pop("checkpoint.json"))
    assert manifest["checksums"] == {name: xxhash.xxh3_128_hexdigest(data) for name, data in files.items()}


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "checkpoint.json"])
def test_one_changed_byte_is_found_and_the_checkpoint_before_is_used(tmp_path, name):
    engine = make_engine()
    save(engine, tmp_path, 1)
    save(engine, tmp_path, 2)
    assert open_checkpoint(tmp_path).step == 2
    flip_byte(tmp_path / "checkpoints/step-2" / name)
    assert open_checkpoint(tmp_path).step == 1
    with pytest.raises(UserError, match=f"damaged.*{name}"):
        open_checkpoint(tmp_path / "checkpoints/step-2")
    flip_byte(tmp_path / "checkpoints/step-1" / name)
    with pytest.raises(UserError, match="Every checkpoint"):
        open_checkpoint(tmp_path)


def test_every_byte_of_the_manifest_is_covered_even_its_version_and_its_spaces(tmp_path):
    save(make_engine(), tmp_path, 1, eval_loss=3.25)
    file = tmp_path / "checkpoints/step-1/checkpoint.json"
    whole = file.read_bytes()
    for index, byte in enumerate(whole):
        # Swapping a space for a tab, or a digit for another, leaves the file valid JSON.
        for other in [ord("\t")] if chr(byte).isspace() else [byte ^ 1, byte ^ 3][: 1 + chr(byte).isdigit()]:
            file.write_bytes(whole[:index] + bytes([other]) + whole[index + 1 :])
            with pytest.raises(DamagedError):
                open_checkpoint(file.parent)


def test_listing_reads_no_weights_opening_reads_only_the_newest_and_loading_checks_too(tmp_path, reads):
    engine = make_engine()
    save(engine, tmp_path, 1)
    save(engine, tmp_path, 2)
    flip_byte(tmp_path / "checkpoints/step-1/__0_0.distcp")
    reads.clear()
    damaged, _ = list_checkpoints(tmp_path)
    assert not reads
    open_checkpoint(tmp_path)
    assert {path.parent.name for path in reads} == {"step-2"}
    with pytest.raises(UserError, match="damaged"):
        damaged.weights()


def test_a_good_checkpoint_is_never_deleted_in_favour_of_a_damaged_one(tmp_path):
    engine = make_engine(keep_checkpoints=2)
    saver = Saver(engine, tmp_path, None)
    for number, eval_loss in enumerate([1.0, 2.0, 3.0, 4.0, 5.0], start=1):
        saver.start(number, eval_loss)
        saver.wait()
        if number == 3:  # Damage the best and the newest. Step 2 is then both the best and the last good one.
            for damaged in (1, 3):
                flip_byte(tmp_path / f"checkpoints/step-{damaged}/__0_0.distcp")
    assert names_in(tmp_path) == ["step-1.damaged", "step-2", "step-3.damaged", "step-4", "step-5"]


def test_a_damaged_later_checkpoint_does_not_push_out_the_one_just_saved(tmp_path):
    engine = make_engine(keep_checkpoints=1)
    save(engine, tmp_path, 9)
    flip_byte(tmp_path / "checkpoints/step-9/__0_0.distcp")
    save(engine, tmp_path, 5)
    assert open_checkpoint(tmp_path).step == 5


def test_the_best_checkpoint_is_chosen_only_among_those_of_the_same_validation_data(tmp_path):
    saver = Saver(make_engine(keep_checkpoints=9), tmp_path, None)
    for number, (eval_loss, data) in enumerate([(1.0, "easy"), (5.0, "hard"), (6.0, "hard"), (None, "hard")], start=1):
        saver.start(number, eval_loss, {"validation_set": data})
    saver.wait()
    assert best_checkpoint(list_checkpoints(tmp_path)).step == 2


def test_a_path_may_start_with_a_tilde(tmp_path, monkeypatch):
    save(make_engine(), tmp_path / "run", 1)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert open_checkpoint("~/run").step == list_checkpoints("~/run")[0].step == 1
    assert make_engine(init_from="~/run").settings.init_from == str(tmp_path / "run")


def save_and_open_together(folder):
    seen, checksum = [], checksums._checksum

    def recording(path):
        assert threading.current_thread() is not threading.main_thread()
        seen.append(path.name)
        return checksum(path)

    checksums._checksum = recording
    engine = make_engine()
    for number in (1, 2):
        save(engine, folder, number)
    while_saving = set(seen)
    if engine.mesh.is_main:
        flip_byte(folder / "checkpoints/step-2/__1_0.distcp")
    engine.mesh.barrier()
    seen.clear()
    return while_saving, open_checkpoint(folder, engine.mesh).step, len(seen)


def test_each_rank_checksums_its_own_files_off_the_training_thread_and_all_agree_on_damage(tmp_path):
    first, second = on_ranks(2, save_and_open_together, tmp_path)
    assert (first[0], second[0]) == ({"__0_0.distcp", ".metadata"}, {"__1_0.distcp"})
    assert first[1] == second[1] == 1
    assert (first[2], second[2]) == (4, 2)  # Three files in each of two checkpoints, and each is read by one rank.
