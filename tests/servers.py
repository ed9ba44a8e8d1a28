"""Ollama, llama.cpp's server and `ladle serve` on free loopback ports. A test skips if its program is missing."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import pytest

from tests.launch import free_port, start_script


def client_of(url, key="none"):
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )


def post(url, body):
    response = httpx.post(url, json=body, trust_env=False, timeout=300)
    assert response.status_code == 200, response.text
    return response.json()


@contextmanager
def ladle_serve(checkpoint, *flags, **options):
    """Gives the server's URL."""
    job = start_script("ladle/__main__.py", "serve", "--checkpoint", checkpoint, "--port", 0, *flags, **options)
    try:
        job.wait_until(lambda: "/v1" in job.stderr)
        yield re.search(r"(http://\S+)/v1", job.stderr)[1]
    finally:
        job.signal(signal.SIGINT)
        result = job.wait()
    assert "Traceback" not in result.ok().stderr, result.stderr


@contextmanager
def _running(command, url, log, env=None):
    with log.open("w") as file:
        server = subprocess.Popen(list(map(str, command)), env=env, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 120
        while True:
            with suppress(httpx.HTTPError):
                httpx.get(url, trust_env=False).raise_for_status()
                break
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield
    finally:
        server.terminate()
        server.wait()


@contextmanager
def ollama(scratch):
    """Gives the server's URL, and a function that runs `ollama create NAME` in a folder."""
    if not shutil.which("ollama"):
        pytest.skip("Ollama is not installed. conda-forge has a CPU build: micromamba install -c conda-forge ollama")
    url = f"http://127.0.0.1:{free_port()}"
    env = os.environ | {"OLLAMA_HOST": url, "OLLAMA_MODELS": str(scratch / "models"), "HOME": str(scratch)}
    env |= {"OLLAMA_NO_CLOUD": "1", "no_proxy": "127.0.0.1"}

    def create(name, folder):
        done = subprocess.run(["ollama", "create", name], cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    with _running(["ollama", "serve"], url, scratch / "ollama.log", env):
        yield url, create


def convert_to_gguf(folder, file, *flags):
    """llama.cpp's own converter, from the source tree that LLAMA_CPP names."""
    script = Path(os.environ.get("LLAMA_CPP", "llama.cpp"), "convert_hf_to_gguf.py")
    if not script.exists():
        pytest.skip("LLAMA_CPP does not name llama.cpp's source tree")
    done = subprocess.run([sys.executable, script, folder, "--outfile", file, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return file


@contextmanager
def llama_server(gguf):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on the PATH")
    port = free_port()
    command = ["llama-server", "-m", gguf, "--jinja", "--host", "127.0.0.1", "--port", port, "-t", 1, "--offline"]
    with _running(command, f"http://127.0.0.1:{port}/health", gguf.with_suffix(".log")):
        yield f"http://127.0.0.1:{port}"
