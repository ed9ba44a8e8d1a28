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
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ladle.launch import launch, run_ranks
from ladle.recipes import copy_recipe, find_recipe, named_recipes
from libs.arguments import HELP_FLAGS, Parser, path_fault
from libs.caller import show_error
from libs.errors import UserError, error_report, explain, printable

# The subcommands that parse their own flags, as a recipe's script does: the module, its function, and its flags' class.
_SCRIPTS = {
    "chat": ("libs.finetuning", "run_chat", "TalkFlags"),
    "generate": ("libs.finetuning.answering.command", "run_generate", "GenerateFlags"),
    "serve": ("ladle.serving.command", "run_serve", "ServeFlags"),
    "export": ("ladle.exporting", "export", "ExportFlags"),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the subcommand in `argv`. For a problem that the user can fix, print one message and exit with status 2."""
    try:
        parser = _parser()
        found, rest = parser.parse_known_args((sys.argv[1:] if argv is None else argv) or ["--help"])
        options = vars(found)
        if "flags" in options:
            options["flags"] = rest
        elif rest:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        name, command = options.pop("name"), options.pop("command")
        if name in (*_SCRIPTS, "doctor", "report"):
            import libs.startup  # noqa: F401
        command(**options)
    except BrokenPipeError:  # The output was piped into a program such as `head`, which has exited.
        os._exit(128 + signal.SIGPIPE)
    except (UserError, OSError, KeyboardInterrupt) as error:
        message, status = explain(error) or (f"error: {error}", 2)
        show_error(error_report(message))
        raise SystemExit(status) from None


def _parser() -> Parser:
    parser = Parser(prog="ladle", description="Language-model training recipes, short enough to copy.")
    parser.epilog = "Errors are shortened to one message. To see the traceback too, set LADLE_TRACEBACK=1."
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")

    def add(name: str, about: str, command: Callable[..., None], passes_flags_on: bool = False) -> Parser:
        added = commands.add_parser(name, help=about, description=about, add_help=not passes_flags_on)
        added.set_defaults(command=command, **({"flags": []} if passes_flags_on else {}))
        return added

    def add_script(name: str, about: str) -> Parser:
        return add(name, about, partial(_script, name), passes_flags_on=True)

    add("list", "Show the recipes, with their presets and scripts.", _list)

    about = "Train with a recipe, or run another of its scripts."
    run = add("run", about, lambda flags, nproc: _run(flags, nproc, run), passes_flags_on=True)
    run.usage = "ladle run RECIPE [SCRIPT] [--nproc N] [--flag value ...]"
    run.epilog = (
        "RECIPE is a name from `ladle list`, or a folder with a train.py. SCRIPT is another of its scripts, such as "
        "evaluate. All other flags go to the script, and `ladle run RECIPE [SCRIPT] --help` lists them."
    )
    add_script("chat", "Talk to a fine-tuned model, an adapter or any transformers model.")
    about = "Answer a file of prompts, score the answers, and compare them with another model's."
    generate = add_script("generate", about)
    add_script("serve", "Serve a model over OpenAI's API.")
    add_script("export", "Write a run as a transformers model or a peft adapter, and optionally upload it to the Hub.")
    for each in (run, generate):
        about = "how many processes to run, usually one per GPU (default: 1)"
        each.add_argument("--nproc", metavar="N", type=_processes, default=1, help=about)

    new = add("new", "Copy a recipe into a folder of your own, so that you can change it.", _new)
    new.add_argument("folder", metavar="DIR", type=_path, help="a new or empty folder")
    new.add_argument("--template", metavar="NAME", default="pretrain_gpt", help="the recipe (default: %(default)s)")

    doctor = add("doctor", "Check this machine and its kernels, whether a model will train, or stored files.", _doctor)
    about_paths = "a model's folder or Hub name; or a run, checkpoint or token file, to compare with its checksums"
    doctor.add_argument("paths", metavar="MODEL_OR_PATH", type=_path, nargs="*", help=about_paths)
    doctor.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (default: %(default)s)")
    doctor.add_argument("--trust_remote_code", action="store_true", help="run the Python code that comes with MODEL")
    ranks = doctor.add_argument_group("several GPUs")
    about = "train briefly with each parallel layout, and compare with one process; also works under torchrun"
    ranks.add_argument("--distributed", action="store_true", help=about)
    ranks.add_argument("--nproc", metavar="N", type=int, help="how many ranks (default: one per GPU, or 2 on a CPU)")
    ranks.add_argument("--layouts", metavar="A,B", help="only these rows of the table, such as ddp,pipeline")
    about = "keep the runs and their logs under this folder, which every node must see"
    ranks.add_argument("--output_dir", metavar="DIR", type=_path, help=about)

    report = add("report", "Show runs, or generated answers, side by side as an HTML page.", _report)
    about = "a run, a folder of runs, or a file that `ladle generate` wrote"
    report.add_argument("folders", metavar="RUN_DIR_OR_FILE", type=_path, nargs="+", help=about)
    about_output = "the HTML file to write; for runs, a PNG is written beside it (default: %(default)s)"
    report.add_argument("--output", metavar="FILE", type=_path, default=Path("report.html"), help=about_output)
    return parser


def _path(text: str) -> Path:
    if fault := path_fault(text, is_written=True):
        raise argparse.ArgumentTypeError(f'"{text}" {fault}')
    return Path(text).expanduser()


def _processes(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise UserError(f'--nproc "{text}" is not a number of processes. Give 1 or more, such as one for each GPU.')
    return int(text)


def _run(words: list[str], nproc: int, parser: Parser) -> None:
    if HELP_FLAGS & set(words[:1]):
        parser.print_help()
        parser.exit()
    if not words or words[0].startswith("-"):
        raise UserError(f"Name a recipe before its flags: ladle run RECIPE. There are: {', '.join(named_recipes())}.")
    recipe = find_recipe(words.pop(0))
    script = words.pop(0) if words and not words[0].startswith("-") else "train"
    path = recipe.script(script)
    import libs.startup  # noqa: F401

    launch(path, words, nproc)


def _script(name: str, flags: list[str], nproc: int = 1) -> None:
    if nproc > 1 and not HELP_FLAGS & set(flags):
        sys.exit(run_ranks(["--module", "ladle"], [name, *flags], nproc))
    from libs.training import main as run_script

    module_name, function, flags_class = _SCRIPTS[name]
    module = import_module(module_name)
    run_script(getattr(module, function), getattr(module, flags_class), flags, name=f"ladle {name}")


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
    recipe = find_recipe(template)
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

        verdicts = [examine_model(str(path), trust_remote_code) for path in paths if names_a_model(path)]
        stored = [path for path in paths if not names_a_model(path)]
        passed = (not stored or verify_paths(stored)) and all(verdicts)
    else:
        from ladle.doctor import examine

        passed = examine(device)
    if not passed:
        raise SystemExit(1)


def _report(folders: list[Path], output: Path) -> None:
    from ladle.report import write_report

    print(f"Wrote {' and '.join(map(str, write_report(folders, output)))}")
