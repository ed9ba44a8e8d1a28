"""Lists everything in a Ladle source tree that users may depend on, and compares two such lists.

To record a release, unpack its commit and name the list after it:

    mkdir /tmp/tree && git archive COMMIT | tar -x -C /tmp/tree
    python tests/released/interface.py /tmp/tree > tests/released/COMMIT.json

The list has one entry for each public name, class member, script, flag, preset value and `ladle` argument.
"""

import argparse
import ast
import contextlib
import importlib
import inspect
import json
import runpy
import sys
import textwrap
import types
import typing
from pathlib import Path
from unittest import mock

import pydantic
import yaml

_PUBLIC_DUNDERS = {"__call__", "__len__", "__iter__", "__getitem__", "__contains__", "__enter__", "__exit__"}


def describe(tree):
    """{name: facts} for the tree, whose `libs` must be the one that Python imports."""
    return dict([*_libraries(tree), *_recipes(tree), *_commands()])


def _libraries(tree):
    files = [*tree.glob("libs/*/__init__.py"), tree / "libs/errors.py"]
    for library in sorted(file.parent.name if file.stem == "__init__" else file.stem for file in files):
        module = importlib.import_module(f"libs.{library}")
        assert Path(module.__file__).resolve().is_relative_to(tree), f"{module.__file__} is not in {tree}"
        yield from _module(module, f"libs.{library}")


def _module(module, path):
    names = getattr(module, "__all__", None)
    if names is None:  # A module that a library exports whole, such as libs.parallel.tensor.
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        names = [name for name in own if not name.startswith("_")]
    for name in names:
        value = getattr(module, name) if hasattr(module, name) else importlib.import_module(f"{path}.{name}")
        if inspect.ismodule(value):
            yield from _module(value, f"{path}.{name}")
        elif inspect.isclass(value):
            yield from _class(value, f"{path}.{name}")
        elif inspect.isfunction(value):
            yield f"{path}.{name}", {"parameters": _parameters(value)}
        else:
            yield f"{path}.{name}", {"accepts": _accepted(value)} if typing.get_origin(value) is typing.Literal else {}


def _class(cls, path):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("libs.")]
    bases = [base.__name__ for base in cls.__mro__[1:-1] if base.__module__ not in ("abc", "typing")]
    bases = [name for name in bases if not name.startswith("_")]
    facts, members = {"bases": bases, "abstract": sorted(getattr(cls, "__abstractmethods__", ()))}, {}
    is_flags = issubclass(cls, pydantic.BaseModel)
    if issubclass(cls, tuple):
        facts["tuple"] = list(cls._fields)
    if not is_flags and any({"__init__", "__new__"} & vars(base).keys() for base in ours):
        facts["parameters"] = _parameters(cls)
    for base in reversed(ours):
        members |= {name: {} for name in [*inspect.get_annotations(base), *_assigned_to_self(base), *vars(base)]}
    for name in members:
        member = inspect.getattr_static(cls, name, None)
        if isinstance(member, staticmethod | classmethod):
            members[name] = {"parameters": _parameters(getattr(cls, name))}
        elif inspect.isfunction(member):
            members[name] = {"parameters": _parameters(types.MethodType(member, cls))}
    if is_flags:
        members = {name: member for name, member in members.items() if not hasattr(pydantic.BaseModel, name)}
        members |= dict(_flags(cls))
    yield path, facts
    for name, member in members.items():
        if not name.startswith("_") or name in _PUBLIC_DUNDERS:
            yield f"{path}.{name}", member


def _assigned_to_self(cls):
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def _parameters(function):
    """As they are written in a `def`, without annotations: ["a", "b=1", "*", "c=None"]."""
    words = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = parameter.default
        words.append(stars + name + ("" if default is parameter.empty else f"={_shown(default)}"))
    return words


def _shown(value):
    return getattr(value, "__name__", None) or repr(value)


def _accepted(annotation):
    """The types and the literal values that an annotation allows."""
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return [kind for arg in args for kind in _accepted(arg)]
    if origin is typing.Annotated:
        return _accepted(args[0])
    return list(map(repr, args)) if origin is typing.Literal else [_shown(origin or annotation)]


def _flags(cls):
    for name, field in cls.model_fields.items():
        default = {} if field.is_required() else {"default": _shown(field.get_default(call_default_factory=True))}
        yield name, (default or {"required": True}) | {"accepts": _accepted(field.annotation)}


def _recipes(tree):
    for recipe in sorted(file.parent for file in tree.glob("recipes/*/train.py")):
        for path, cls in _scripts(recipe):
            yield path, {}
            yield from ((f"{path} --{name}", facts) for name, facts in _flags(cls))
            for preset, original in cls.originals.items():
                yield f"{path} ({preset})", {}
                yield from ((f"{path} ({preset}) --{name}", facts) for name, facts in _flags(original))
        for file in sorted(recipe.glob("configs/*")):
            path = f"{recipe.name}/configs/{file.name}"
            yield path, {}
            yield from ((f"{path} {key}", {"value": value}) for key, value in yaml.safe_load(file.read_bytes()).items())


def _scripts(recipe):
    """Each script, and the class of flags that it passes to `main`."""
    files = sorted(recipe.glob("*.py"))
    sys.path.insert(0, str(recipe))
    for file in files:
        if b'__name__ == "__main__"' in file.read_bytes():
            with mock.patch("libs.training.main") as main:
                runpy.run_path(str(file), run_name="__main__")
            yield f"{recipe.name}/{file.name}", main.call_args.args[1]
    sys.path.remove(str(recipe))
    for file in files:  # Recipes reuse file names.
        sys.modules.pop(file.stem, None)


def _commands():
    catch_parser = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with catch_parser as parse_args, contextlib.suppress(SystemExit):
        importlib.import_module("libs.cli").main(["--help"])
    commands = next(action.choices for action in parse_args.call_args.args[0]._actions if action.choices)
    for command, parser in commands.items():
        yield f"ladle {command}", {}
        positional = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            name = action.option_strings[-1] if action.option_strings else f"argument-{positional.index(action) + 1}"
            optional = not action.required or action.nargs == "*"
            if name != "--help":
                yield f"ladle {command} {name}", {"default": str(action.default)} if optional else {"required": True}


def breaks(released, today):
    """One line for each way in which something written against `released` would fail, or mean something else."""
    found = []
    for name, old in released.items():
        faults = _entry_breaks(old, today[name]) if name in today else ["is gone"]
        found += [f"{name}: {fault}" for fault in faults]
    for name in today.keys() - released.keys():
        owner = name.rpartition(" " if " " in name else ".")[0]
        if today[name].get("required") and owner in released:
            found.append(f"{name}: is new and required")
    return found


def _entry_breaks(old, new):
    if "parameters" in old:
        yield from _call_breaks(old["parameters"], new["parameters"]) if "parameters" in new else ["is not callable"]
    # A tuple cannot grow: `a, b, c = value` would fail.
    for key in ("default", "value", "tuple"):
        if key in old and old[key] != new.get(key):
            yield f"its {key} was {old[key]}, and is {new.get(key, 'gone')}"
    for key, fault in {"accepts": "no longer accepts", "bases": "is no longer a"}.items():
        yield from (f"{fault} {item}" for item in old.get(key, []) if item not in new.get(key, []))
    for method in sorted({*new.get("abstract", [])} - {*old.get("abstract", [])}):
        yield f"subclasses must now define {method}"


def _call_breaks(old, new):
    def named(words):
        return {word.partition("=")[0]: word.partition("=")[2] for word in words if not word.startswith("*")}

    def positional(words):
        return list(named(words[: next((i for i, word in enumerate(words) if word.startswith("*")), None)]))

    def variadic(words):
        return {"**kwargs" if word[1] == "*" else "*args" for word in words if word[0] == "*" and word != "*"}

    before, after = positional(old), positional(new)
    if (after if "*args" in variadic(old) else after[: len(before)]) != before:
        yield f"took ({', '.join(before)}) by position, and takes ({', '.join(after)})"
    yield from (f"no longer takes {word}" for word in sorted(variadic(old) - variadic(new)))
    for name, default in named(old).items():
        if name not in named(new):
            yield f"no longer takes {name}"
        elif default and named(new)[name] != default:
            yield f"the default of {name} was {default}, and is {named(new)[name] or 'gone'}"
    yield from (f"now needs {name}" for name, default in named(new).items() if not default and name not in named(old))


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    sys.path[0], sys.dont_write_bytecode = str(root), True
    entries = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in describe(root).items())
    print("{", ",\n".join(entries), "}", sep="\n")
