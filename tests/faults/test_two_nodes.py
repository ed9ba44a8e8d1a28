"""Two torchrun agents on this machine's loopback, as two nodes that share only the run's folder."""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.launch import ROOT, free_port, read_metrics

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("recipe", ["sft_llama_fsdp"], indirect=True)
@pytest.mark.parametrize("fault", ["killed", "stopped", "unnoticed"])
def test_two_nodes_meet_again_after_a_fault_and_finish_the_run(recipe, tmp_path, fault):
    folder, log, port = tmp_path / "run", tmp_path / "log", free_port()
    flags = [*recipe.flags, "--train_steps", 12, "--fsdp", "hybrid_shard", "--timeout_minutes", 0.25]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", "--max-restarts=2"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job", "--local-addr=127.0.0.1"]

    def start(node):
        env = {"LADLE_CACHE": tmp_path / f"cache-{node}", "HF_HOME": tmp_path / f"hub-{node}", "PYTHONPATH": ROOT}
        env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        command = [*torchrun, f"--rdzv-conf=is_host={int(node == 0)}", ROOT / recipe.script, *flags]
        with log.open("a") as output:
            return psutil.Popen([*map(str, command), "--output_dir", folder], env=os.environ | env, stderr=output)

    agents = [start(node) for node in range(2)]
    try:
        while not list(folder.glob("checkpoints/step-*")):
            assert all(agent.poll() is None for agent in agents), log.read_text()
            time.sleep(0.01)
        victim = agents[1].children()[-1]
        rank = victim.environ()["RANK"]
        if fault == "unnoticed":  # Over NCCL, the other node's ranks would hang. Its torchrun then counts no restart.
            for process in agents[0].children():
                process.suspend()
        victim.send_signal(signal.SIGSTOP if fault == "stopped" else signal.SIGKILL)
        assert [agent.wait(300) for agent in agents] == [0, 0], log.read_text()
    finally:
        for agent in agents:
            with suppress(psutil.NoSuchProcess):
                for process in [*agent.children(), agent]:
                    process.kill()

    assert "Continuing after step" in log.read_text() and (folder / "finished").exists()
    assert fault != "stopped" or f"rank {rank} stopped responding" in log.read_text()
    assert all(list(tmp_path.glob(f"cache-{node}/chats/*/tokens.bin")) for node in range(2))
    recipe.run(tmp_path / "alone", "--train_steps", 12).ok()
    assert read_metrics(folder) == pytest.approx(read_metrics(tmp_path / "alone"), rel=1e-4)
