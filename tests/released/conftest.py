"""Each release's source tree, taken from git, and a way to run its scripts on its own libraries."""

import json
import os
import subprocess
import sys

import pytest

from tests.launch import ROOT, Result

# This runs inside the released tree, so `tests.launch` is the release's own, and forks processes that have its `libs`.
_SERVER = """
import json, sys
import libs.errors
from tests.launch import ROOT, run_script

assert libs.errors.__file__.startswith(str(ROOT))
for line in sys.stdin:
    words, nproc = json.loads(line)
    print(json.dumps(vars(run_script(*words, nproc=nproc))), flush=True)
"""


class Release:
    def __init__(self, commit, folder):
        self.commit, self.folder, self.tree = commit, folder, folder / "tree"
        self.env = {"LADLE_CACHE": str(folder / "cache")}
        self.tree.mkdir()
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=self.tree, check=True)
        env = os.environ | self.env | {"PYTHONPATH": str(self.tree)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.server = subprocess.Popen([sys.executable, "-c", _SERVER], cwd=self.tree, env=env, **pipes)

    def run_script(self, script, *flags, nproc=1):
        print(json.dumps([[script, *map(str, flags)], nproc]), file=self.server.stdin, flush=True)
        return Result(**json.loads(self.server.stdout.readline()))


@pytest.fixture(scope="module", params=["182c2f4", "8391809"])
def release(request, tmp_path_factory):
    commit = request.param
    if subprocess.run(["git", "cat-file", "-e", f"{commit}^{{commit}}"], cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"the released commit {commit} is not in this clone; `git fetch --unshallow` gets it")
    release = Release(commit, tmp_path_factory.mktemp(commit).resolve())
    with release.server:  # Closing its input ends it.
        yield release
