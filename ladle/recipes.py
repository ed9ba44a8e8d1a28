"""Finding recipes and copying them. Any folder with a train.py is a recipe; there is no registry."""

import ast
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ladle.copied_docs import adapt_readme, add_slurm_script
from libs.arguments import suggest
from libs.errors import UserError

ROOT = Path(__file__).resolve().parents[1]
"""The folder that holds `libs`: a checkout, or site-packages."""

# A wheel installs recipes/ and docs/ under names that no other distribution is likely to use.
IN_CHECKOUT = not (ROOT / "ladle_recipes").is_dir()
RECIPES = ROOT / ("recipes" if IN_CHECKOUT else "ladle_recipes")
_DOCS = ROOT / ("docs" if IN_CHECKOUT else "ladle_docs")

_MAIN_GUARD = re.compile(rb"""^if __name__ == ["']__main__["']""", re.MULTILINE)
_NOT_COPIED = ("__pycache__", "runs", "wandb")


@dataclass(frozen=True)
class Recipe:
    folder: Path

    @property
    def summary(self) -> str:
        """The first paragraph of train.py's docstring."""
        try:
            docstring = ast.get_docstring(ast.parse((self.folder / "train.py").read_bytes())) or ""
        except (SyntaxError, ValueError):  # A copy that is being edited is still a recipe.
            return ""
        return " ".join(docstring.partition("\n\n")[0].split())

    @property
    def presets(self) -> list[str]:
        return sorted(file.stem for file in self.folder.glob("configs/*.yaml"))

    @property
    def scripts(self) -> list[str]:
        """The names of the files that have an `if __name__ == "__main__"` block, with train first."""
        names = sorted(file.stem for file in self.folder.glob("*.py") if _MAIN_GUARD.search(file.read_bytes()))
        return ["train", *(name for name in names if name != "train")]

    def script(self, name: str) -> Path:
        name = name.removesuffix(".py")
        if name not in self.scripts:
            raise UserError(f'{self.folder.name} has no script "{name}". {_choices(name, self.scripts)}')
        return self.folder / f"{name}.py"


def named_recipes() -> dict[str, Recipe]:
    """Ladle's recipes and those under ./recipes. If both have one of the same name, the one in ./recipes is used."""
    parents = (RECIPES, Path("recipes"))
    found = {file.parent.name: Recipe(file.parent) for parent in parents for file in parent.glob("*/train.py")}
    return dict(sorted(found.items()))


def find_recipe(name_or_folder: str) -> Recipe:
    folder, named = Path(name_or_folder).expanduser(), named_recipes()
    if name_or_folder and (folder / "train.py").is_file():
        return Recipe(folder)
    if name_or_folder in named:
        return named[name_or_folder]
    if name_or_folder and folder.is_dir():
        raise UserError(f"{folder} has no train.py, so it is not a recipe. {_choices(folder.name, named)}")
    raise UserError(f'"{name_or_folder}" is neither a recipe nor a folder. {_choices(folder.name, named)}')


def copy_recipe(template: Recipe, target: Path) -> None:
    """Copies a recipe without its caches and runs, and adds a Slurm script and the docs that its README links to."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} already exists and is not an empty folder. Name a new one.")
    if template.folder.resolve() in target.resolve().parents:
        raise UserError(f"{target} is inside the template. Name a folder outside {template.folder}.")
    for file in sorted(template.folder.rglob("*")):
        relative = file.relative_to(template.folder)
        if file.is_file() and not any(part.startswith(".") or part in _NOT_COPIED for part in relative.parts):
            (target / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target / relative)  # Without its mode, since an installation may be read-only.
    add_slurm_script(_DOCS, target)
    if template.folder.resolve().parent == RECIPES:
        adapt_readme(template.folder.resolve().name, _DOCS, target)


def _choices(typed: str, choices: Collection[str]) -> str:
    return f"{suggest(typed, choices)} The choices are: {', '.join(choices)}.".lstrip()
