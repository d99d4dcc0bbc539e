"""Rewrites a traced program so that it records each lookup in its tables.

A table is never differentiated. Each lookup's result is perturbed instead, and the lookup's ids are
returned. This is done on a jaxpr because nothing that a layer stores in Python can leave a `scan`,
a `cond`, a `remat` or a cached `jit`. The jaxpr also shows every other read of a table, whose
gradient would otherwise be lost.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax

from jsparse._native import compat
from jsparse._sharding.explicit import reshaped
from jsparse.nnx import _lookups
from jsparse.nnx._lookups import Lookup

# For each of a list of values, the number of the table that it is, or None for any other value.
Tables = list[int | None]
Run = Callable[[Sequence[Any], Sequence[Lookup]], tuple[list[Any], list[Lookup]]]

# These leave a table as it is, if they only add or drop axes of size 1 and keep its type.
_VIEWS = {"broadcast_in_dim", "reshape", "squeeze", "sharding_constraint", "reshard"}

DENSE_FIX = (
    "For a dense gradient, hold the table in a plain parameter: "
    "layer.embedding = nnx.Param(layer.embedding.get_value())."
)


class Recording(NamedTuple):
    """A jaxpr or an equation, rewritten.

    Attributes:
      run: `run(operands, blanks)` returns the results, and the blanks with their ids filled in. An
        operand or a result that is a table is None, so no table passes through control flow.
      blanks: a blank for each lookup.
      owners: the table of each lookup.
      results: which of the results are tables.
    """

    run: Run
    blanks: list[Lookup]
    owners: list[int]
    results: Tables


class Recorder:
    """Rewrites jaxprs that read `tables`. The `names` are for errors."""

    def __init__(self, tables: Sequence[jax.Array], names: Sequence[str]) -> None:
        self._tables, self._names = tables, names

    def jaxpr(self, jaxpr: Any, operands: Tables) -> Recording:
        inputs, equations, outputs, constants = compat.open_jaxpr(jaxpr)
        known = dict(zip(inputs, operands, strict=True))

        def tables_among(atoms: Sequence[Any]) -> Tables:
            return [None if isinstance(atom, compat.Literal) else known.get(atom) for atom in atoms]

        parts = []
        for equation in equations:
            with compat.equation_context(equation):
                parts.append(self._equation(equation, tables_among(equation.invars)))
            known.update(zip(equation.outvars, parts[-1].results, strict=True))

        def run(values: Sequence[Any], blanks: Sequence[Lookup]) -> tuple[list[Any], list[Lookup]]:
            def read(atoms: Sequence[Any]) -> list[Any]:
                return [own.val if isinstance(own, compat.Literal) else held[own] for own in atoms]

            held, lookups = constants | dict(zip(inputs, values, strict=True)), []
            for equation, part, own in zip(equations, parts, _shares(blanks, parts), strict=True):
                with compat.equation_context(equation):
                    results, filled = part.run(read(equation.invars), own)
                held.update(zip(equation.outvars, results, strict=True))
                lookups += filled
            return read(outputs), lookups

        return _joined(run, parts, tables_among(outputs))

    def _equation(self, equation: Any, operands: Tables) -> Recording:
        name, params = equation.primitive.name, equation.params
        read = [table for table in operands if table is not None]
        no_tables: Tables = [None] * len(equation.outvars)

        def evaluate(values: Sequence[Any], _: Sequence[Lookup]) -> tuple[list[Any], list[Lookup]]:
            return compat.evaluate_equation(equation, self._fill(equation, operands, values)), []

        if not read or name == "stop_gradient":
            return Recording(evaluate, [], [], no_tables)
        if (table := _lookups.looked_up_table(equation, operands)) is not None:
            return self._lookup(equation, operands, table)
        if name == "slice" and 0 in equation.outvars[0].aval.shape:  # a lookup's table_shape_ref
            return Recording(evaluate, [], [], no_tables)
        if name in _VIEWS and _is_same_table(equation.invars[0].aval, equation.outvars[0].aval):
            return Recording(lambda *_: ([None], []), [], [], operands[:1])
        if name == "jit":
            return self.jaxpr(params["jaxpr"], operands)
        if name == "remat2":
            return self._remat(equation, operands)
        if name == "scan":
            return self._scan(equation, operands)
        if name == "cond":
            return self._cond(equation, operands)
        self._refuse(equation, read[0])

    def _fill(self, equation: Any, operands: Tables, values: Sequence[Any]) -> list[Any]:
        """Returns `values` with the tables in their places."""

        def view(table: jax.Array, aval: Any) -> jax.Array:
            return table if aval.ndim == 2 else reshaped(table, aval.shape, aval.sharding.spec)

        return [
            value if table is None else view(self._tables[table], var.aval)
            for var, table, value in zip(equation.invars, operands, values, strict=True)
        ]

    def _lookup(self, equation: Any, operands: Tables, table: int) -> Recording:
        def run(values: Sequence[Any], blanks: Sequence[Lookup]) -> tuple[list[Any], list[Lookup]]:
            filled = self._fill(equation, operands, values)
            results, lookup = _lookups.record(equation, filled, *blanks)
            return results, [lookup]

        return Recording(run, [_lookups.blank(equation)], [table], [None] * len(equation.outvars))

    def _remat(self, equation: Any, operands: Tables) -> Recording:
        body, flags = self.jaxpr(equation.params["jaxpr"], operands), equation.params["prevent_cse"]
        prevent_cse = flags if isinstance(flags, bool) else any(flags)
        run = jax.checkpoint(body.run, prevent_cse=prevent_cse, policy=equation.params["policy"])
        return body._replace(run=run)

    def _scan(self, equation: Any, operands: Tables) -> Recording:
        first, count = compat.scan_arity(equation)
        last, options = first + count, ("length", "reverse", "unroll")
        settings = {name: equation.params[name] for name in options}
        for table in operands[last:]:
            if table is not None:  # the loop runs over the table's rows
                self._refuse(equation, table)
        body = self.jaxpr(equation.params["jaxpr"], operands)
        stacked = [None] * (len(body.results) - count)
        self._check_same(equation, body.results, [*operands[first:last], *stacked])

        def run(values: Sequence[Any], blanks: Sequence[Lookup]) -> tuple[list[Any], list[Lookup]]:
            def step(carry: list[Any], sliced: Any) -> tuple[list[Any], Any]:
                results, lookups = body.run([*values[:first], *carry, *sliced[0]], sliced[1])
                return results[:count], (results[count:], lookups)

            carry, (ys, lookups) = jax.lax.scan(
                step, list(values[first:last]), (values[last:], blanks), **settings
            )
            return [*carry, *ys], lookups

        stack = functools.partial(jax.lax.broadcast, sizes=(settings["length"],))
        return Recording(run, jax.tree.map(stack, body.blanks), body.owners, body.results)

    def _cond(self, equation: Any, operands: Tables) -> Recording:
        if "branches_platforms" in equation.params:  # a switch would compile every platform's
            self._refuse(equation, next(table for table in operands if table is not None))
        branches = [self.jaxpr(branch, operands[1:]) for branch in equation.params["branches"]]
        for branch in branches:
            self._check_same(equation, branch.results, branches[0].results)

        def take(taken: int, values: Sequence[Any], blanks: Sequence[Lookup]) -> Any:
            shares = _shares(blanks, branches)  # those of the other branches stay blank
            results, shares[taken] = branches[taken].run(values, shares[taken])
            return results, list(itertools.chain(*shares))

        def run(values: Sequence[Any], blanks: Sequence[Lookup]) -> tuple[list[Any], list[Lookup]]:
            functions = [functools.partial(take, taken) for taken in range(len(branches))]
            return jax.lax.switch(values[0], functions, values[1:], blanks)

        return _joined(run, branches, branches[0].results)

    def _check_same(self, equation: Any, first: Tables, second: Tables) -> None:
        for one, other in zip(first, second, strict=True):
            if one != other:
                self._refuse(equation, next(own for own in (one, other) if own is not None))

    def _refuse(self, equation: Any, table: int) -> NoReturn:
        raise ValueError(
            f"value_and_grad: the table {self._names[table]} goes into `{equation.primitive.name}` "
            f"at {compat.source_line(equation)}, which is not a lookup, so its gradient cannot be "
            "a RowSparse. Pass the table unchanged to embedding_bag or gather_rows, outside any "
            "while_loop, shard_map, custom derivative, or cond that vmap maps. If this use needs "
            f"no gradient, read jax.lax.stop_gradient(table). {DENSE_FIX}"
        )


def _is_same_table(old: Any, new: Any) -> bool:
    def key(aval: Any) -> Any:
        return aval.size, aval.shape[-2:], tuple(aval.sharding.spec)[-2:]

    return key(old) == key(new)


def _shares(lookups: Sequence[Lookup], parts: Sequence[Recording]) -> list[list[Lookup]]:
    """Splits the lookups of several parts into those of each."""
    rest = iter(lookups)
    return [list(itertools.islice(rest, len(part.blanks))) for part in parts]


def _joined(run: Run, parts: Sequence[Recording], results: Tables) -> Recording:
    blanks = [blank for part in parts for blank in part.blanks]
    return Recording(run, blanks, [owner for part in parts for owner in part.owners], results)
