"""Lists the public API. `python tests/support/api.py` rewrites docs/api.md with it."""

import importlib
import inspect
import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/api.md"
MODULES = ("", ".optim", ".pruning", ".layouts", ".init", ".cache", ".nnx")
_INTRODUCTION = """# API reference

Every public name. `help()` gives each one's arguments and an example. A program written against
these keeps working in later releases; everything else is private.
"""


class _Text(str):
    __repr__ = str.__str__


def _default(value):
    if value is inspect.Parameter.empty or not callable(value):
        return value
    return _Text(value.__name__ if inspect.isclass(value) else "...")


def _signature(function, drop):
    parameters = [
        one.replace(annotation=one.empty, default=_default(one.default))
        for one in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters[drop:]))


def _row(name, value, signature=""):
    summary = " ".join((inspect.getdoc(value) or "").split("\n\n")[0].split())
    summary = re.sub(r"(?<=\.) [^.]*:$", "", summary)  # the words that lead into a formula
    return f"| `{name}{signature}` | {summary} |"


def _members(kind):
    """Those that jsparse defines, inherited or not, apart from the pytree protocol."""
    for parent in kind.__mro__:
        if parent.__module__.startswith("jsparse"):
            for name, value in vars(parent).items():
                is_public = name == "__call__" or not re.match("_|tree_", name)
                if is_public and inspect.getattr_static(kind, name) is value:
                    yield name, value


def _class_rows(name, kind):
    if issubclass(kind, tuple):
        yield _row(name, kind, _signature(kind, 0))
        return
    is_built = getattr(kind.__init__, "__module__", "").startswith("jsparse")
    yield _row(name, kind, _signature(kind.__init__, 1) if is_built else "")
    if properties := [f"`{m}`" for m, value in _members(kind) if isinstance(value, property)]:
        yield f"| Properties of `{name}` | {', '.join(properties)} |"
    for member, value in _members(kind):
        if inspect.isroutine(value):
            function = getattr(kind, member)
            yield _row(
                f"{name}.{member}", function, _signature(function, inspect.isfunction(value))
            )


def page():
    lines = [_INTRODUCTION]
    for suffix in MODULES:
        module = importlib.import_module(f"jsparse{suffix}")
        lines += [f"## {module.__name__}\n", "| Name | Summary |", "|---|---|"]
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                lines += _class_rows(name, value)
            elif not inspect.ismodule(value):
                lines.append(_row(name, value, _signature(value, 0)))
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
