"""The command line of `ladle`. Nothing here imports torch, so `ladle run` adds next to nothing to a script's start."""

import argparse
import os
import shlex
import shutil
import signal
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from libs.cli.launch import launch
from libs.cli.recipes import copy_recipe, find_recipe, named_recipes
from libs.errors import UserError


def main(argv: Sequence[str] | None = None) -> None:
    """Do what the words after `ladle` say. A fault that the user can fix exits with 2."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["run"]:
            _run(words[1:])
        options = vars(_parser().parse_args(words or ["--help"]))
        options.pop("command")(**options)
    except UserError as error:
        _fail(f"error: {error}", 2)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os._exit(128 + signal.SIGPIPE)
    except OSError as error:
        _fail(f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error}", 2)
    except KeyboardInterrupt:
        _fail("interrupted", 130)


def _fail(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(status)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ladle", description="Language-model training recipes, short enough to copy.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False)

    add("list", "Show the recipes, with their presets and scripts.").set_defaults(command=_list)

    run = add("run", "Train with a recipe, or run another of its scripts.")
    run.usage = "ladle run RECIPE [SCRIPT] [--nproc N] [--flag value ...]"
    run.epilog = "All other flags go to the script. `ladle run RECIPE [SCRIPT] --help` lists them."
    run.add_argument("RECIPE", help="a name from `ladle list`, or a folder with a train.py")
    run.add_argument("SCRIPT", help="such as evaluate or export (default: train)")
    run.add_argument("--nproc", metavar="N", help="ranks on this machine; more than 1 starts torchrun (default: 1)")

    new = add("new", "Copy a recipe, to change it.")
    new.add_argument("folder", metavar="DIR", type=Path, help="a new or empty folder")
    new.add_argument("--template", metavar="NAME", default="pretrain_gpt", help="a recipe (default: %(default)s)")
    new.set_defaults(command=_new)

    doctor = add("doctor", "Say what this machine will do, and check each kernel on it.")
    doctor.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (default: %(default)s)")
    doctor.set_defaults(command=_doctor)

    report = add("report", "Plot runs side by side, as an HTML page and a PNG.")
    report.add_argument("folders", metavar="RUN_DIR", type=Path, nargs="+", help="a run, or a folder of runs")
    about_output = "the page; the PNG goes beside it (default: %(default)s)"
    report.add_argument("--output", metavar="FILE", type=Path, default=Path("report.html"), help=about_output)
    report.set_defaults(command=_report)
    return parser


def _run(words: list[str]) -> NoReturn:
    """Read by hand, since all but the recipe, the script and --nproc must reach the script as they were typed."""
    nproc, rest, remaining = "1", [], iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if name == "--nproc":
            nproc = value if equals else next(remaining, "")
        else:
            rest.append(word)
    if rest[:1] in (["--help"], ["-h"]):
        _parser().parse_args(["run", "--help"])
    if not (nproc.isdecimal() and int(nproc) > 0):
        raise UserError(f'--nproc "{nproc}" is not a number of processes. Give 1 or more, such as one for each GPU.')
    if not rest or rest[0].startswith("-"):
        raise UserError(f"Name a recipe before its flags: ladle run RECIPE. There are: {', '.join(named_recipes())}.")
    recipe = find_recipe(rest.pop(0))
    script = rest.pop(0) if rest and not rest[0].startswith("-") else "train"
    launch(recipe.script(script), rest, int(nproc))


def _list() -> None:
    width = min(shutil.get_terminal_size().columns, 110)
    for name, recipe in named_recipes().items():
        print(name)
        presets, scripts = ", ".join(recipe.presets) or "none", ", ".join(recipe.scripts)
        for label, text in {"  ": recipe.summary, "  presets: ": presets, "  scripts: ": scripts}.items():
            for line in textwrap.wrap(text, width, initial_indent=label, subsequent_indent=" " * len(label)):
                print(line)
        print()
    print("ladle run RECIPE [SCRIPT] [--config PRESET] [--help]")


def _new(folder: Path, template: str) -> None:
    recipe, folder = find_recipe(template), folder.expanduser()
    copy_recipe(recipe, folder)
    print(f"Copied {recipe.folder.name} to {folder}. To train it: ladle run {shlex.quote(str(folder))}")


def _doctor(device: str) -> None:
    from libs.cli.doctor import examine

    if not examine(device):
        raise SystemExit(1)


def _report(folders: list[Path], output: Path) -> None:
    from libs.cli.report import write_report

    page, picture = write_report(folders, output.expanduser())
    print(f"Wrote {page} and {picture}")
