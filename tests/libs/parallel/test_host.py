import pytest

from libs.parallel import host


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/job/step\n", {"job/memory.max": "4096", "job/step/memory.max": "max"}),
        ("5:cpu,cpuacct:/\n4:memory:/job/step\n0::/\n", {"memory/job/step/memory.limit_in_bytes": "4096"}),
        ("4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": "4096"}),
    ],
    ids=["v2", "v1", "v1 in a container"],
)
def test_the_limit_of_a_container_or_a_batch_job_bounds_the_memory(tmp_path, monkeypatch, own, limits):
    for name, text in (limits | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "_ALL_GROUPS", tmp_path)
    assert host.host_memory_bytes() == 4096
