"""The README, the docs and the Slurm script of a recipe that `ladle new` has copied.

A recipe's README is written for its place in the repository: it links to ../../docs, and its commands name the
original recipe. In a copy those links would be dead, and those commands would run the original instead of the copy.
"""

import posixpath
import re
import shlex
import sys
from pathlib import Path

_SLURM_SCRIPT = "train.sbatch"
_RELATIVE_LINK = re.compile(r"(?P<image>!?)\[(?P<text>[^\]]*)\]\((?!\w+:)(?P<path>[^)#\s]+)(?P<anchor>#[^)\s]*)?\)")
_CODE_BLOCK = re.compile(r"(^```.*?^```)", re.MULTILINE | re.DOTALL)


def add_slurm_script(docs: Path, copy: Path) -> None:
    """Gives the copy a train.sbatch with its own job name, which uses the Python that Ladle is installed in."""
    if (copy / _SLURM_SCRIPT).exists():  # The template had its own.
        return
    name = re.sub(r"[^\w.-]", "_", copy.resolve().name, flags=re.ASCII)
    script = (docs / _SLURM_SCRIPT).read_text("utf-8")
    script = re.sub(r"(?m)^#   sbatch .*", f"#   sbatch --nodes 4 {_SLURM_SCRIPT} train.py runs/{name} [flags]", script)
    script = script.replace("--job-name=ladle", f"--job-name={name}")
    script = script.replace("${PYTHON:-.venv/bin/python}", f"${{PYTHON:-{shlex.quote(sys.executable)}}}")
    (copy / _SLURM_SCRIPT).write_text(script, "utf-8")


def adapt_readme(recipe: str, docs: Path, copy: Path) -> None:
    """Points the README's commands at the copy, and copies the pages that its links lead to into the copy's docs/."""
    readme, home = copy / "README.md", f"recipes/{recipe}"
    if not readme.is_file():
        return
    text = readme.read_text("utf-8")
    if (copy / "../../docs").resolve() != docs.resolve():  # Otherwise the copy is in recipes/, and the links work.
        text = _Pages(home, docs, copy).relink(text, home, ".")
    text = re.sub(rf"\bladle run {re.escape(recipe)}(?![\w/-])", "ladle run .", text)
    text = re.sub(rf"(?<![\w/]){re.escape(home)}/(?=\w)", "", text)
    text = re.sub(rf"(?<=\s)(\.\./\.\./)?docs/{_SLURM_SCRIPT}", _SLURM_SCRIPT, text)
    text = text.replace("PYTHON=python sbatch", "sbatch")  # The copy's script knows which Python to use.
    note = f"> This is a copy of Ladle's `{recipe}` recipe. Run the commands on this page from this folder.\n\n"
    readme.write_text(note + text, "utf-8")


class _Pages:
    """Rewrites links so that the copy is self-contained, and so still works when it is moved or published."""

    def __init__(self, home: str, docs: Path, copy: Path) -> None:
        self.home, self.docs, self.copy = home, docs, copy
        self.copied: set[str] = set()

    def relink(self, page: str, folder_in_ladle: str, folder_in_copy: str) -> str:
        def rewrite(link: re.Match[str]) -> str:
            target = posixpath.normpath(posixpath.join(folder_in_ladle, link["path"]))
            if (place := self._place_in_copy(target)) is None:  # Library source, say. Name it instead of linking.
                name = f"Ladle's `{target}`"
                return name if target.endswith(link["text"].strip("`")) else f"{link['text']} ({name})"
            return f"{link['image']}[{link['text']}]({posixpath.relpath(place, folder_in_copy)}{link['anchor'] or ''})"

        parts = _CODE_BLOCK.split(page)
        parts[::2] = [_RELATIVE_LINK.sub(rewrite, prose) for prose in parts[::2]]
        return "".join(parts)

    def _place_in_copy(self, target: str) -> str | None:
        """Where the repository's file `target` is in the copy. A file in docs/ is copied when it is first needed."""
        if f"{target}/".startswith(f"{self.home}/"):
            return posixpath.relpath(target, self.home)
        if target == f"docs/{_SLURM_SCRIPT}":
            return _SLURM_SCRIPT
        source = self.docs / target.removeprefix("docs/")
        if not target.startswith("docs/") or not source.is_file():
            return None
        if target not in self.copied:
            self.copied.add(target)
            content, folder = source.read_bytes(), posixpath.dirname(target)
            if source.suffix == ".md":
                content = self.relink(content.decode(), folder, folder).encode()
            (self.copy / folder).mkdir(parents=True, exist_ok=True)
            (self.copy / target).write_bytes(content)
        return target
