"""Describes the names that a release offers."""

import ast
import importlib
import inspect
import pkgutil

import torch

import bnb_core


def parameters_of(function):
    """Each parameter's name, kind and default. None for what has no signature."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [f"{each.name} {each.kind.name} {_default(each)}" for each in found]


def _default(parameter):
    value = parameter.default
    if value is parameter.empty:
        return "required"
    return repr(value) if isinstance(value, int | float | str | tuple | torch.dtype | None) else "optional"


def _offered(module):
    """What a module defines, or imports in order to offer it."""
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name))
        elif isinstance(node, ast.ImportFrom):
            yield from (each.name for each in node.names if each.asname == each.name)
    yield from getattr(module, "__all__", ())
    yield from getattr(module, "_LAZY", ())


def _entries(module):
    for name in sorted({name for name in _offered(module) if not name.startswith("_")}):
        value = getattr(module, name)
        is_ours = str(getattr(value, "__module__", "")).startswith("bnb_core")
        yield name, parameters_of(value) if is_ours and callable(value) else None
        if is_ours and isinstance(value, type):
            ours = [base for base in value.__mro__ if base.__module__.startswith("bnb_core")]
            for member in sorted({member for base in ours for member in vars(base) if not member.startswith("_")}):
                found = getattr(value, member)
                yield f"{name}.{member}", parameters_of(found) if inspect.isroutine(found) else None


def describe():
    """The names of each module with their parameters, and the schema of each operator."""
    names = ["bnb_core", *(found.name for found in pkgutil.walk_packages(bnb_core.__path__, "bnb_core."))]
    modules = {name: dict(_entries(importlib.import_module(name))) for name in names}
    return {"modules": modules, "operators": [each.schema for each in bnb_core.ops.library.OPERATORS]}
