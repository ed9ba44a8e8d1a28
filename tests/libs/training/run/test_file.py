from libs.training.run.file import read_run_file, write_run_file


def test_text_that_looks_like_a_number_is_read_back_as_text(tmp_path):
    settings = {"train_path": "1e5", "wandb_run_name": "3e-4", "learning_rate": 1e-5, "adam_eps": 1e-20}
    stamp = {"id": "123456e78901", "data_fingerprint": "0123456789012e34"}
    write_run_file(tmp_path, settings, stamp)
    found, found_stamp = read_run_file(tmp_path)
    assert found == settings
    assert {name: found_stamp[name] for name in stamp} == stamp
