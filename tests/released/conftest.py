"""Each release's source tree, taken from git, and a way to run its scripts on its own libraries."""

import contextlib
import functools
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


PROMISED = "8391809"
"""Programs that follow this release's docs keep working. The runs of every release continue."""


def unpack(commit, tree):
    if subprocess.run(["git", "cat-file", "-e", f"{commit}^{{commit}}"], cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"the released commit {commit} is not in this clone; `git fetch --unshallow` gets it")
    tree.mkdir(exist_ok=True)
    subprocess.run(
        ["tar", "-x"], input=subprocess.check_output(["git", "archive", commit], cwd=ROOT), cwd=tree, check=True
    )
    return tree


class Release:
    def __init__(self, commit, folder):
        self.commit, self.folder, self.tree = commit, folder, unpack(commit, folder / "tree")
        self.env = {"LADLE_CACHE": str(folder / "cache")}
        env = os.environ | self.env | {"PYTHONPATH": str(self.tree)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.server = subprocess.Popen([sys.executable, "-c", _SERVER], cwd=self.tree, env=env, **pipes)

    def run_script(self, script, *flags, nproc=1):
        print(json.dumps([[script, *map(str, flags)], nproc]), file=self.server.stdin, flush=True)
        return Result(**json.loads(self.server.stdout.readline()))


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """Gives a release by its commit."""
    with contextlib.ExitStack() as servers:

        @functools.cache
        def release(commit):
            found = Release(commit, tmp_path_factory.mktemp(commit).resolve())
            servers.enter_context(found.server)  # Closing its input ends it.
            return found

        yield release
