"""What may import what, and what an import may cost."""

import ast
import json
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib import import_module
from itertools import islice

from tests.launch import ROOT

LAYERS = {
    **{"errors": -1, "arguments": 0, "caller": 0, "startup": 1, "kernels": 1, "data": 2, "parallel": 2, "models": 3},
    **{"generation": 4, "training": 5, "finetuning": 6, "pretraining": 6},
}
HEAVY = (
    *("transformers", "peft", "triton", "deepspeed", "wandb", "matplotlib", "pyarrow", "datasets", "tiktoken"),
    *("bitsandbytes", "torchao"),
    *("torch._dynamo", *(f"torch.distributed.{name}" for name in ("tensor", "fsdp", "checkpoint", "pipelining"))),
)

# One process for all, since torch takes seconds. Each heavy module is blamed on the first import that brings it in.
IMPORT_EVERYTHING = """
import importlib, json, pathlib, sys
heavy, packages, blamed = *json.loads(sys.argv[1]), {}

def check(name, label):
    importlib.import_module(name)
    blamed.update({module: label for module in heavy if module in sys.modules and module not in blamed})

for package in packages:
    check(package, package)
for train in pathlib.Path("recipes").glob("*/train.py"):
    files = list(train.parent.glob("*.py"))
    sys.path.insert(0, str(train.parent))
    for file in files:
        check(file.stem, str(file))
    del sys.path[0]
    for file in files:
        del sys.modules[file.stem]
print(json.dumps(blamed))
"""


def imports_of(file):
    """Every module or name that a file imports, inside functions too, split at the dots."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file}:{node.lineno} is a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_no_library_and_no_recipe_imports_a_heavy_module_until_it_needs_it():
    arguments = json.dumps([HEAVY, [*(f"libs.{name}" for name in LAYERS), "ladle"]])
    done = subprocess.run(
        [sys.executable, "-c", IMPORT_EVERYTHING, arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {}


def test_libraries_import_only_the_layers_below_them():
    wrong = []
    for file in set((ROOT / "libs").rglob("*.py")) - {ROOT / "libs/__init__.py"}:
        own = file.relative_to(ROOT / "libs").parts[0].removesuffix(".py")
        for top, *rest in imports_of(file):
            upwards = top == "libs" and rest[0] != own and LAYERS[rest[0]] >= LAYERS[own]
            if upwards or top in ("ladle", "recipes", "ladle_recipes", "tests", "benchmarks"):
                wrong.append(f"{file} imports {'.'.join([top, *rest])}")
    assert wrong == []


def test_a_recipe_imports_nothing_that_a_copy_of_it_would_lack():
    files = list(ROOT.glob("recipes/*/*.py"))
    wrong = []
    for file in files:
        elsewhere = {other.stem for other in files} - {sibling.stem for sibling in file.parent.glob("*.py")}
        forbidden = (elsewhere - sys.stdlib_module_names) | {"recipes", "ladle_recipes", "tests", "benchmarks"}
        wrong += [f"{file} imports {top}" for top, *_ in imports_of(file) if top in forbidden]
    assert files and wrong == []


def test_a_recipe_uses_only_the_libraries_public_names():
    private = [
        f"{file} imports {'.'.join(parts)}"
        for file in ROOT.glob("recipes/*/*.py")
        for parts in imports_of(file)
        if parts[0] == "libs"
        and parts != ["libs", "startup"]
        and (len(parts) != 3 or parts[2] not in import_module(f"libs.{parts[1]}").__all__)
    ]
    assert private == []


def module_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_no_two_files_import_each_other_even_indirectly_or_inside_functions():
    patterns = ("libs/**/*.py", "ladle/**/*.py", "recipes/*/*.py")
    files = {module_of(file): file for pattern in patterns for file in ROOT.glob(pattern)}
    graph = {}
    for module, file in files.items():
        beside = module_of(file.parent).split(".") if module.startswith("recipes.") else []
        graph[module] = set()
        for parts in imports_of(file):
            parts = parts if parts[0] in ("libs", "ladle") else [*beside, *parts]
            # `from a.b import c` imports the file a/b/c.py if there is one, and otherwise a name from a/b.
            names = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
            graph[module].update(islice(filter(files.__contains__, names), 1))
    assert "libs.errors" in graph["ladle.commands"]
    assert "recipes.pretrain_gpt.model" in graph["recipes.pretrain_gpt.train"]
    TopologicalSorter(graph).prepare()  # Raises a CycleError that lists the files.
