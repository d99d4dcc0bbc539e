"""value_and_grad for a Flax model, which gives each table a row-sparse gradient."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jsparse._common import checks, scalar_checks
from jsparse._common.dtypes import is_numeric
from jsparse._common.types import PyTree
from jsparse._formats.row_sparse import RowSparse
from jsparse._native import compat
from jsparse._sharding import explicit
from jsparse.nnx._embedding import Table
from jsparse.nnx._lookups import table_gradient
from jsparse.nnx._recording import DENSE_FIX, Recorder

_OP = "value_and_grad"


def value_and_grad(
    f: Callable[..., PyTree] | None = None,
    *,
    argnums: int | nnx.DiffState | Sequence[int | nnx.DiffState] = 0,
    has_aux: bool = False,
) -> Callable[..., PyTree]:
    """Like `nnx.value_and_grad`, but the gradient of each `Table` is a `RowSparse`.

    `f` may look up a table any number of times, also inside `vmap`, `scan`, `cond`, `remat` and
    `jit`. The table's gradient names every row that was looked up. Any other use of a table, such
    as a tied output layer, raises an error unless it goes through `jax.lax.stop_gradient`.

    `f` is traced as it would be by `jit`, so it cannot branch in Python on a computed value.
    Its changes to variables, such as batch statistics and random streams, reach the caller's model.
    Its changes to other attributes do not.

    Args:
      f: a function that returns a scalar. Without it, the result is a decorator.
      argnums: the position of the argument to differentiate, or a sequence of positions. In a
        module, the `nnx.Param`s are differentiated, unless an `nnx.DiffState` gives another filter.
      has_aux: whether `f` returns a pair of the scalar and other data.

    Returns:
      A function with the arguments of `f`, which returns `(value, grads)`, or
      `((value, aux), grads)` with `has_aux`. The gradient of a module is an `nnx.State`, in which
      each `Table` holds a `RowSparse`. If `argnums` is a sequence, `grads` is a tuple.

    Example:
      >>> from flax import nnx
      >>> layer = jsparse.nnx.EmbeddingBag(4, 1, rngs=nnx.Rngs(0))
      >>> loss = lambda layer: layer(jnp.array([[2, 0], [2, -1]])).sum()
      >>> _, grads = jsparse.nnx.value_and_grad(loss)(layer)
      >>> print(grads["embedding"].get_value().to_dense(4).ravel())
      [1. 0. 2. 0.]
    """
    is_sequence = isinstance(argnums, tuple | list)
    filters = _as_filters(argnums if isinstance(argnums, tuple | list) else [argnums])
    has_aux = scalar_checks.as_flag(_OP, "has_aux", has_aux)
    if f is None:
        return functools.partial(value_and_grad, argnums=argnums, has_aux=has_aux)
    scalar_checks.check_callable(_OP, "f", f, "(model, ...)")
    if isinstance(getattr(f, "__self__", f), nnx.Module):
        raise TypeError(
            f"{_OP}: f is a module or one of its methods, so its parameters would get no "
            "gradient. Pass a function that takes the module as an argument."
        )

    @functools.wraps(f)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if max(filters) >= len(args) and kwargs:
            bound = inspect.signature(f).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        if max(filters) >= len(args):
            raise TypeError(
                f"{_OP}: argnums has {max(filters)}, but f got {len(args)} positional arguments."
            )

        def pure(inputs: dict[int, PyTree]) -> tuple[Any, Any]:
            result, changes = _call_on_copies(f, args, kwargs, inputs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                got = checks.describe(result)
                raise TypeError(f"{_OP}: with has_aux, f must return a pair, got {got}.")
            value, aux = result if has_aux else (result, None)
            return _as_loss(value), (aux, changes)

        value, (aux, changes), grads = _sparse_value_and_grad(pure, _select(args, filters))
        nnx.update(_nodes((args, kwargs)), changes)
        ordered = tuple(grads[position] for position in filters)
        return (value, aux) if has_aux else value, ordered if is_sequence else ordered[0]

    return differentiated


def _as_filters(argnums: Sequence[Any]) -> dict[int, nnx.filterlib.Filter]:
    filters = {}
    for own in argnums:
        state = own if isinstance(own, nnx.DiffState) else nnx.DiffState(own, nnx.Param)
        filters[scalar_checks.as_size(_OP, "argnums", state.argnum)] = state.filter
    if not filters or len(filters) != len(argnums):
        raise ValueError(f"{_OP}: argnums must name one or more arguments once, got {argnums}.")
    return filters


def _as_loss(value: Any) -> jax.Array:
    loss = jnp.asarray(value) if isinstance(value, float | jax.Array) else None
    if loss is None or loss.ndim or not jnp.issubdtype(loss.dtype, jnp.floating):
        fix = " To return more, set has_aux=True." * isinstance(value, tuple)
        got = checks.describe(value)
        raise TypeError(f"{_OP}: f must return a real floating-point scalar, got {got}.{fix}")
    return loss


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _nodes(tree: PyTree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=_is_node) if _is_node(leaf)]


def _select(args: Sequence[Any], filters: dict[int, nnx.filterlib.Filter]) -> dict[int, PyTree]:
    """Returns the arguments to differentiate, with the selected state in place of each module."""
    seen: set[int] = set()

    def is_first(_: Any, variable: Any) -> bool:  # as in Flax, what is shared has one gradient
        is_new = id(variable) not in seen
        seen.add(id(variable))
        return is_new

    def select(chosen: nnx.filterlib.Filter, leaf: Any) -> Any:
        if isinstance(leaf, nnx.Variable):
            return leaf if is_first((), leaf) else nnx.State({})
        return nnx.state(leaf, nnx.All(chosen, is_first), graph=True) if _is_node(leaf) else leaf

    return {
        position: jax.tree.map(functools.partial(select, chosen), args[position], is_leaf=_is_node)
        for position, chosen in sorted(filters.items())
    }


def _call_on_copies(
    f: Callable[..., Any], args: Sequence[Any], kwargs: Any, inputs: dict[int, PyTree]
) -> tuple[Any, nnx.State]:
    """Calls `f` on copies of its modules, which hold `inputs`. Also returns what `f` changed."""
    nodes = nnx.clone(_nodes((args, kwargs)), graph=True)
    copies = iter(nodes)
    args, kwargs = jax.tree.map(
        lambda leaf: next(copies) if _is_node(leaf) else leaf, (args, kwargs), is_leaf=_is_node
    )

    def assign(leaf: Any, value: Any) -> Any:
        if not _is_node(leaf):
            return value
        nnx.update(leaf, value)
        return leaf

    def variables() -> dict[Any, nnx.Variable]:
        return dict(nnx.to_flat_state(nnx.state(nodes, nnx.Variable, graph=True)))

    args = [
        jax.tree.map(assign, arg, inputs[position], is_leaf=_is_node) if position in inputs else arg
        for position, arg in enumerate(args)
    ]
    before = {path: jax.tree.leaves(variable) for path, variable in variables().items()}
    modules = {path for path, node in nnx.iter_graph(nodes, graph=True) if _is_node(node)}
    result = f(*args, **kwargs)

    def is_changed(path: Any, variable: nnx.Variable) -> bool:
        if path not in before:  # as `sow` makes them
            return path[:-1] in modules
        return list(map(id, before[path])) != list(map(id, jax.tree.leaves(variable)))

    changed = {path: own for path, own in variables().items() if is_changed(path, own)}
    return result, nnx.from_flat_state(changed)


def _sparse_value_and_grad(
    function: Callable[[Any], tuple[jax.Array, Any]], inputs: dict[int, PyTree]
) -> tuple[jax.Array, Any, dict[int, PyTree]]:
    """Returns the value, the other data and the gradients of a pure function of `inputs`."""
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(inputs, is_leaf=_is_table)
    names = [_name(path) for path, leaf in leaves if _is_table(leaf)]
    boxes = [leaf for _, leaf in leaves if _is_table(leaf)]
    tables = [_as_table(name, box) for name, box in zip(names, boxes, strict=True)]
    dense = [leaf for _, leaf in leaves if not _is_table(leaf)]

    def assemble(tables: Sequence[Any], dense: Sequence[Any]) -> Any:
        boxed = (_holding(box, table) for box, table in zip(boxes, tables, strict=True))
        others = iter(dense)
        return structure.unflatten([next(boxed if _is_table(own) else others) for _, own in leaves])

    jaxpr, with_arrays = _trace(lambda *parts: function(assemble(*parts)), tables, dense)
    operands = [*range(len(tables)), *[None] * len(dense)]
    recording = Recorder(tables, names).jaxpr(jaxpr, operands)

    def perturbed(dense: list[Any], perturbations: list[jax.Array]) -> tuple[jax.Array, Any]:
        blanks = _with_perturbations(recording.blanks, perturbations)
        results, lookups = recording.run([*[None] * len(tables), *dense], blanks)
        return results[0], (results, lookups)

    zeros = [blank.perturbation for blank in recording.blanks]
    gradients, (results, lookups) = jax.grad(perturbed, (0, 1), has_aux=True)(dense, zeros)
    lookups = _with_perturbations(lookups, gradients[1])
    owned = list(zip(recording.owners, lookups, strict=True))
    sparse = [
        table_gradient(table, [lookup for owner, lookup in owned if owner == number])
        for number, table in enumerate(tables)
    ]
    if sparse and compat.is_staging():
        sparse = _computed_after(sparse, jax.tree.leaves((results, gradients)))
    pairs = zip(recording.results, results, strict=True)
    value, aux = with_arrays([own if table is None else tables[table] for table, own in pairs])
    return value, aux, assemble(sparse, gradients[0])


def _is_table(value: Any) -> bool:
    return isinstance(value, Table)


def _name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path[1:]), simple=True, separator=".") or "that f is given"


def _as_table(name: str, box: Table) -> jax.Array:
    table = checks.as_array(_OP, f"the table {name}", box.get_raw_value())
    if table.ndim != 2 or not jnp.issubdtype(table.dtype, jnp.floating):
        fix = "In place of a stack, use one table, and give each member its own range of ids. "
        raise ValueError(
            f"{_OP}: the table {name} must be real floating-point and [rows, dim], got "
            f"{checks.describe(table)}. {fix * (table.ndim > 2)}{DENSE_FIX}"
        )
    return table


def _holding(box: Table, value: Any) -> Table:
    """Returns a copy of `box` that holds `value`, without running the variable's hooks."""
    return jax.tree.map(lambda _: value, box)


def _with_perturbations(lookups: Sequence[Any], arrays: Sequence[jax.Array]) -> list[Any]:
    return [own._replace(perturbation=array) for own, array in zip(lookups, arrays, strict=True)]


def _trace(function: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[list[Any]], Any]]:
    """Returns a jaxpr of the arrays in a function's result, and what puts them back into it."""
    leaves: list[Any] = []
    structure: Any = None

    def arrays_of(*args: Any) -> list[jax.Array]:
        nonlocal leaves, structure
        leaves, structure = jax.tree.flatten(function(*args))
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        leaves = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
        return arrays

    def with_arrays(arrays: list[Any]) -> Any:
        rest = map(jnp.asarray, arrays)  # a jaxpr holds a constant as a NumPy or Python value
        return structure.unflatten([next(rest) if leaf is None else leaf for leaf in leaves])

    return jax.make_jaxpr(arrays_of)(*args), with_arrays


def _computed_after(gradients: list[RowSparse], arrays: Sequence[Any]) -> list[RowSparse]:
    """Makes the gradients depend on `arrays`, without changing their values.

    XLA copies a table unless its update depends on every read of it. The value of a linear loss, a
    metric and the gradient of learned weights are reads that a gradient does not otherwise need.
    XLA drops an optimization barrier before it decides on copies, so this uses a condition that is
    always false, and that it does not simplify.
    """

    def varying(array: jax.Array) -> frozenset[Any]:
        return compat.varying_axes(jax.typeof(array))

    @explicit.automatic
    def has_both_signs(array: jax.Array) -> jax.Array:
        first = array[(0,) * array.ndim].real.astype(jnp.float32)
        return (first < 0) & (first > 0)

    axes = frozenset.intersection(*(varying(own.values) for own in gradients))
    never = jnp.array(False)
    for array in arrays:
        if checks.is_traced(array) and is_numeric(array.dtype) and 0 not in array.shape:
            never |= has_both_signs(array) if varying(array) <= axes else False

    def dependent(values: jax.Array) -> jax.Array:
        if values.size == 0 or any(explicit.specs_of(values)):
            return jnp.where(never, 0, values)
        first = (0,) * values.ndim  # one element is enough, and saves a pass over the rest
        return values.at[first].set(jnp.where(never, 0, values[first]))

    return [own._with_values(dependent(own.values)) for own in gradients]
