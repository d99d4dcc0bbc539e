"""Compares the public API with the frozen list of a release.

`python tests/support/released.py VERSION` writes the list of a new release.
"""

import ast
import functools
import importlib
import inspect
import json
import re
import sys
from inspect import Parameter
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from support import api, stored

_OPERATORS = re.compile(r"__(r?(add|sub|mul|truediv|matmul)|neg|eq|hash|enter|exit)__")
_VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def path(version):
    return stored.FOLDER / version / "api.json"


def _default(value):
    if value is Parameter.empty:
        return None
    return getattr(value, "__name__", "...") if callable(value) else repr(value)


def _callable(kind, function, drop=0):
    """Each parameter is `[name, kind, default]`, with None for no default."""
    parameters = list(inspect.signature(function).parameters.values())[drop:]
    return {
        "is": kind,
        "parameters": [[p.name, p.kind.name, _default(p.default)] for p in parameters],
    }


@functools.cache
def _instance_attributes(kind):
    """The names that a class declares, or that its methods assign on `self`."""
    nodes = ast.walk(ast.parse(inspect.getsource(kind)))
    assigned = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    names = {node.attr for node in assigned if getattr(node.value, "id", "") == "self"}
    return names | set(inspect.get_annotations(kind))


def _class_entries(name, kind):
    own = [parent for parent in kind.__mro__ if parent.__module__.startswith("jsparse")]
    entry = {"is": "class"}
    if issubclass(kind, tuple):
        entry = _callable("class", kind) | {"fields": list(kind._fields)}
    elif getattr(kind.__init__, "__module__", "").startswith("jsparse"):
        entry = _callable("class", kind.__init__, drop=1)
    # Of other libraries' classes, only those that jsparse names: theirs are free to change.
    bases = {base for parent in own for base in parent.__bases__} - {object}
    bases = {b.__name__ for b in bases if b not in own or _is_public(b)} - {"ABC"}
    # Users subclass only what the docs invite them to, and must then define all of these.
    abstract = sorted(getattr(kind, "__abstractmethods__", ())) if name.endswith(".Store") else []
    yield name, entry | {"bases": sorted(bases), "abstract": abstract}

    for parent in own:
        for member in filter(_OPERATORS.fullmatch, vars(parent)):
            if getattr(kind, member) is not None:
                yield f"{name}.{member}", {"is": "operator"}
        for member in _instance_attributes(parent):
            if not member.startswith("_"):
                yield f"{name}.{member}", {"is": "attribute"}
    for member, value in api.members(kind):
        if inspect.isfunction(value):
            yield f"{name}.{member}", _callable("method", value, drop=1)
        elif isinstance(value, classmethod | staticmethod):
            yield f"{name}.{member}", _callable("function", getattr(kind, member))
        else:
            yield f"{name}.{member}", {"is": "attribute"}


def _modules():
    return [importlib.import_module(f"jsparse{suffix}") for suffix in api.MODULES]


def _is_public(kind):
    return any(kind.__name__ in module.__all__ for module in _modules())


@functools.cache
def _environment_variables():
    sources = Path(_modules()[0].__file__).parent.rglob("*.py")
    return {name for file in sources for name in re.findall(r'"(JSPARSE_\w+)"', file.read_text())}


def surface():
    """What a program can rely on, by its full name. Annotations and docstrings are left out."""
    found = {name: {"is": "environment variable"} for name in _environment_variables()}
    for module in _modules():
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if inspect.isclass(value):
                found.update(_class_entries(name, value))
            elif inspect.ismodule(value):
                found[name] = {"is": "module"}
            else:
                found[name] = _callable("function", value)
    for field, function in importlib.import_module("jsparse.optim").sgd(1.0)._asdict().items():
        found[f"jsparse.optim.Optimizer.{field}"] = _callable("method", function)
    return dict(sorted(found.items()))


def _parameter_breaks(old, new):
    def key(position, name, kind):
        """What a caller knows a parameter by."""
        return kind if kind in _VARIADIC else position if kind == "POSITIONAL_ONLY" else name

    places = {key(i, name, kind): i for i, (name, kind, _) in enumerate(new)}
    places |= {i: i for i, (_, kind, _) in enumerate(new) if kind == "POSITIONAL_OR_KEYWORD"}
    kept = set()
    for position, (name, kind, default) in enumerate(old):
        if (place := places.get(key(position, name, kind))) is None:
            yield f"lost the parameter {name}"
            continue
        kept.add(place)
        _, new_kind, new_default = new[place]
        if "POSITIONAL" in kind and (place != position or "POSITIONAL" not in new_kind):
            yield f"moved {name} from position {position}"
        if default is not None and new_default != default:
            yield f"changed the default of {name} from {default} to {new_default or 'nothing'}"
    for place, (name, kind, default) in enumerate(new):
        if place not in kept and default is None and kind not in _VARIADIC:
            yield f"requires the new parameter {name}"


def _entry_breaks(old, new):
    if new is None:
        yield "is gone"
    elif new["is"] != old["is"]:
        yield f"changed from {old['is']} to {new['is']}"
    else:
        yield from _parameter_breaks(old.get("parameters", []), new.get("parameters", []))
        if "fields" in old and new.get("fields") != old["fields"]:
            yield "has other fields, so it no longer unpacks as it did"
        for base in sorted({*old.get("bases", ())} - {*new.get("bases", ())}):
            yield f"is no longer a {base}"
        for method in sorted({*new.get("abstract", ())} - {*old.get("abstract", ())}):
            yield f"requires its subclasses to define {method}"


def breaks(version):
    """Each way in which a program that was written against `version` could now fail."""
    old, new = json.loads(path(version).read_text()), surface()
    return [f"{name} {text}" for name in old for text in _entry_breaks(old[name], new.get(name))]


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in surface().items())
    with path(sys.argv[1]).open("x") as file:  # a release's list is never rewritten
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
