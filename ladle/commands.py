"""The `ladle` command's arguments and subcommands.

This file does not import torch, which takes seconds. Each subcommand imports what it needs, so `ladle run` starts a
script almost at once.
"""

import argparse
import os
import shlex
import shutil
import signal
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ladle.launch import launch, launch_command
from ladle.recipes import copy_recipe, find_recipe, named_recipes
from libs.errors import UserError, error_report, printable


def main(argv: Sequence[str] | None = None) -> None:
    """Run the subcommand in `argv`. For a problem that the user can fix, print one message and exit with status 2."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["run"]:
            _run(words[1:])
        if words[:1] == ["generate"]:
            return _generate(words[1:])
        if words[:1] in (["chat"], ["export"]):
            return _chat_or_export(words[0], words[1:])
        options = vars(_parser().parse_args(words or ["--help"]))
        options.pop("command")(**options)
    except UserError as error:
        _fail(f"error: {error}", 2)
    except BrokenPipeError:  # The output was piped into a program such as `head`, which has exited.
        os._exit(128 + signal.SIGPIPE)
    except OSError as error:
        _fail(f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error}", 2)
    except KeyboardInterrupt:
        _fail("interrupted", 130)


def _fail(message: str, status: int) -> NoReturn:
    print(error_report(message), file=sys.stderr)
    raise SystemExit(status)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ladle", description="Language-model training recipes, short enough to copy.")
    parser.epilog = "Errors are shortened to one message. To see the traceback too, set LADLE_TRACEBACK=1."
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False)

    add("list", "Show the recipes, with their presets and scripts.").set_defaults(command=_list)

    run = add("run", "Train with a recipe, or run another of its scripts.")
    run.usage = "ladle run RECIPE [SCRIPT] [--nproc N] [--flag value ...]"
    run.epilog = "All other flags go to the script. `ladle run RECIPE [SCRIPT] --help` lists them."
    run.add_argument("RECIPE", help="a name from `ladle list`, or a folder with a train.py")
    run.add_argument("SCRIPT", help="a script of the recipe, such as evaluate (default: train)")
    run.add_argument("--nproc", metavar="N", help="how many processes to run, usually one per GPU (default: 1)")

    # Listed here for `ladle --help` only. These three parse their own flags, as a recipe's scripts do.
    add("chat", "Talk to a fine-tuned model, an adapter or any transformers model.")
    add("generate", "Answer a file of prompts, score the answers, and compare them with another model's.")
    add("export", "Write a run as a transformers model or a peft adapter, and optionally upload it to the Hub.")

    new = add("new", "Copy a recipe into a folder of your own, so that you can change it.")
    new.add_argument("folder", metavar="DIR", type=Path, help="a new or empty folder")
    new.add_argument("--template", metavar="NAME", default="pretrain_gpt", help="the recipe (default: %(default)s)")
    new.set_defaults(command=_new)

    doctor = add("doctor", "Check this machine and its kernels, whether a model will train, or stored files.")
    about_paths = "a model's folder or Hub name; or a run, checkpoint or token file, to compare with its checksums"
    doctor.add_argument("paths", metavar="MODEL_OR_PATH", type=Path, nargs="*", help=about_paths)
    doctor.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (default: %(default)s)")
    doctor.add_argument("--trust_remote_code", action="store_true", help="run the Python code that comes with MODEL")
    ranks = doctor.add_argument_group("several GPUs")
    about = "train briefly with each parallel layout, and compare with one process; also works under torchrun"
    ranks.add_argument("--distributed", action="store_true", help=about)
    ranks.add_argument("--nproc", metavar="N", type=int, help="how many ranks (default: one per GPU, or 2 on a CPU)")
    ranks.add_argument("--layouts", metavar="A,B", help="only these rows of the table, such as ddp,pipeline")
    about = "keep the runs and their logs under this folder, which every node must see"
    ranks.add_argument("--output_dir", metavar="DIR", type=Path, help=about)
    doctor.set_defaults(command=_doctor)

    report = add("report", "Show runs, or generated answers, side by side as an HTML page.")
    about = "a run, a folder of runs, or a file that `ladle generate` wrote"
    report.add_argument("folders", metavar="RUN_DIR_OR_FILE", type=Path, nargs="+", help=about)
    about_output = "the HTML file to write; for runs, a PNG is written beside it (default: %(default)s)"
    report.add_argument("--output", metavar="FILE", type=Path, default=Path("report.html"), help=about_output)
    report.set_defaults(command=_report)
    return parser


def _run(words: list[str]) -> NoReturn:
    """`ladle run`. It does not use argparse, because all flags except --nproc must reach the script unchanged."""
    nproc, rest = _take_nproc(words)
    if rest[:1] in (["--help"], ["-h"]):
        _parser().parse_args(["run", "--help"])
    if not rest or rest[0].startswith("-"):
        raise UserError(f"Name a recipe before its flags: ladle run RECIPE. There are: {', '.join(named_recipes())}.")
    recipe = find_recipe(rest.pop(0))
    script = rest.pop(0) if rest and not rest[0].startswith("-") else "train"
    launch(recipe.script(script), rest, nproc)


def _take_nproc(words: list[str]) -> tuple[int, list[str]]:
    """The value of --nproc, and the other words."""
    nproc, rest, remaining = "1", [], iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if name == "--nproc":
            nproc = value if equals else next(remaining, "")
        else:
            rest.append(word)
    if not (nproc.isdecimal() and int(nproc) > 0):
        raise UserError(f'--nproc "{nproc}" is not a number of processes. Give 1 or more, such as one for each GPU.')
    return int(nproc), rest


def _generate(words: list[str]) -> None:
    nproc, flags = _take_nproc(words)
    if nproc > 1 and not {"--help", "-h"} & set(flags):
        launch_command(["generate", *flags], nproc)
    from libs.finetuning.answering.command import GenerateFlags, run_generate
    from libs.training import main as run_script

    run_script(run_generate, GenerateFlags, flags, name="ladle generate")


def _chat_or_export(command: str, flags: list[str]) -> None:
    from libs.finetuning import ExportFlags, TalkFlags, run_chat, run_export
    from libs.training import main as run_script

    if command == "chat":
        run_script(run_chat, TalkFlags, flags, name="ladle chat")
    else:
        run_script(run_export, ExportFlags, flags, name="ladle export")


def _list() -> None:
    width = min(shutil.get_terminal_size().columns, 110)
    for name, recipe in named_recipes().items():
        print(name)
        presets, scripts = ", ".join(recipe.presets) or "none", ", ".join(recipe.scripts)
        for label, text in {"  ": recipe.summary, "  presets: ": presets, "  scripts: ": scripts}.items():
            for line in textwrap.wrap(text, width, initial_indent=label, subsequent_indent=" " * len(label)):
                print(printable(line))
        print()
    print("ladle run RECIPE [SCRIPT] [--config PRESET] [--help]")


def _new(folder: Path, template: str) -> None:
    recipe, folder = find_recipe(template), folder.expanduser()
    copy_recipe(recipe, folder)
    print(f"Copied {recipe.folder.name} to {folder}. To train it: ladle run {shlex.quote(str(folder))}")


def _doctor(paths: list[Path], device: str, distributed: bool, trust_remote_code: bool, **of_ranks: Any) -> None:
    if trust_remote_code and not paths:
        raise UserError("--trust_remote_code would have no effect: it is for checking a model.")
    if not distributed and (given := [name for name, value in of_ranks.items() if value is not None]):
        raise UserError(f"--{given[0]} would have no effect: it is for --distributed.")
    if distributed and paths:
        raise UserError(f"--distributed trains tiny models of its own. Check {paths[0]} in a separate command.")
    if paths and device != "auto":
        raise UserError("--device would have no effect: checking a model or stored files uses no device.")
    if distributed:
        from ladle.distributed.command import examine_ranks

        passed = examine_ranks(device, **of_ranks)
    elif paths:
        from ladle.model_check import examine_model, names_a_model
        from ladle.verify import verify_paths

        paths = [path.expanduser() for path in paths]
        verdicts = [examine_model(str(path), trust_remote_code) for path in paths if names_a_model(path)]
        stored = [path for path in paths if not names_a_model(path)]
        passed = (not stored or verify_paths(stored)) and all(verdicts)
    else:
        from ladle.doctor import examine

        passed = examine(device)
    if not passed:
        raise SystemExit(1)


def _report(folders: list[Path], output: Path) -> None:
    if len(folders) == 1 and (file := folders[0].expanduser()).is_file():
        from ladle.pages.answers import write_answers

        write_answers(file, output.expanduser())
        return print(f"Wrote {output.expanduser()}")
    from ladle.report import write_report

    page, picture = write_report(folders, output.expanduser())
    print(f"Wrote {page} and {picture}")
