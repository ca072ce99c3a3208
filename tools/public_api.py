"""Lists what a package promises: its public names with their signatures, and its commands' flags.

Names are read from the source, so the list is the same whatever frameworks are installed.
"""

import argparse
import importlib
import re
from collections.abc import Collection, Iterator

import griffe

from projects import Project, ToolError

# Special methods that make a class, copy it or print it.
UNLISTED = re.compile(r"__(init|new|post_init|del|slots|[gs]etstate|reduce|repr|str)__")


def describe(project: Project) -> list[str]:
    """Return one line for each name, member and flag, in a stable order."""
    public = dict(exports(load(project)))
    returned = set(project.settings.get("returned", []))
    lines = []
    for path, target in public.items():
        if isinstance(target, griffe.Class):
            heading = path
            # The constructor of a class that users are only ever handed is no promise.
            if target.name not in returned:
                heading += signature(constructor(target))
            lines.append(" ".join([heading, "class", *bases(target, public.values())]))
            for name, member in members(target):
                lines.append(line(f"{path}.{name}", member))
        else:
            lines.append(line(path, target))
    for parser in parsers(project):
        lines += command_lines(parser)
    return lines


def load(project: Project) -> griffe.Module:
    package = griffe.load(project.module, search_paths=[project.folder / "src"])
    assert isinstance(package, griffe.Module)
    return package


def parsers(project: Project) -> Iterator[argparse.ArgumentParser]:
    """Yield the parser of each command, which the command's module offers as `parser()`."""
    for entry in project.metadata.get("scripts", {}).values():
        module_name, _, _ = entry.partition(":")
        yield importlib.import_module(module_name).parser()


def resolve(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if isinstance(member, griffe.Alias) else member


def exports(module: griffe.Module) -> Iterator[tuple[str, griffe.Object]]:
    """Yield the dotted path and the object of each name in `__all__`, public submodules too."""
    if module.exports is None:
        raise ToolError(f"{module.path} looks public; give it `__all__`, or a leading underscore")
    for name in sorted(map(str, module.exports)):
        yield f"{module.path}.{name}", resolve(module[name])
    for name, child in sorted(module.members.items()):
        if isinstance(child, griffe.Module) and not name.startswith("_"):
            yield from exports(child)


def members(target: griffe.Class) -> Iterator[tuple[str, griffe.Object]]:
    for name, member in sorted(target.all_members.items()):
        special = name.startswith("__") and name.endswith("__")
        if not name.startswith("_") or (special and not UNLISTED.fullmatch(name)):
            yield name, resolve(member)


def constructor(target: griffe.Class) -> griffe.Parameters | None:
    """Return None where a base from outside the package decides the signature."""
    for name in ("__init__", "__new__"):
        if name in target.all_members:
            method = resolve(target.all_members[name])
            if isinstance(method, griffe.Function):
                return method.parameters
    return None


def bases(target: griffe.Class, public: Collection[griffe.Object]) -> Iterator[str]:
    """Name the bases that users can see, looking through the package's private ones."""
    private = {base.path: base for base in target.resolved_bases if base not in public}
    for base in target.bases:
        hidden = private.get(base if isinstance(base, str) else base.canonical_path)
        yield from bases(hidden, public) if isinstance(hidden, griffe.Class) else [str(base)]


def line(path: str, target: griffe.Object) -> str:
    if not isinstance(target, griffe.Function):
        return path
    kinds = sorted(target.labels & {"async", "classmethod", "staticmethod"})
    return " ".join([path + signature(target.parameters), *kinds])


def signature(parameters: griffe.Parameters | None) -> str:
    """Write parameters as in a `def`, without annotations: `(x, /, y=2, *, seed)`."""
    if parameters is None:
        return ""
    kind = griffe.ParameterKind
    listed = [p for p in parameters if p.name not in ("self", "cls") and not p.name.startswith("_")]
    words = []
    for before, parameter in zip([None, *listed], listed, strict=False):
        earlier = before.kind if before else None
        if earlier is kind.positional_only and parameter.kind is not earlier:
            words.append("/")
        if parameter.kind is kind.keyword_only and earlier not in (
            kind.keyword_only,
            kind.var_positional,
        ):
            words.append("*")
        if parameter.kind is kind.var_positional:
            words.append(f"*{parameter.name}")
        elif parameter.kind is kind.var_keyword:
            words.append(f"**{parameter.name}")
        elif parameter.default is None:
            words.append(parameter.name)
        else:
            words.append(f"{parameter.name}={parameter.default}")
    if listed and listed[-1].kind is kind.positional_only:
        words.append("/")
    return f"({', '.join(words)})"


def subcommands(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from action.choices.values()


def command_lines(parser: argparse.ArgumentParser) -> Iterator[str]:
    """Yield a line for each argument with what it accepts, and for each subcommand."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction | argparse._HelpAction):
            continue
        words = [parser.prog, *(action.option_strings or [action.dest.upper()])]
        for setting in ("nargs", "choices", "default"):
            if (value := getattr(action, setting)) not in (None, argparse.SUPPRESS):
                words.append(f"{setting}={value}")
        if action.option_strings and action.required:
            words.append("required")
        yield " ".join(words)
    for command in subcommands(parser):
        yield command.prog
        yield from command_lines(command)
