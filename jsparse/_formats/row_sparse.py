"""RowSparse, which stores a table's gradient for only the rows that were looked up."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, NoReturn, Self, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from jsparse._common import checks, host, scalar_checks
from jsparse._common.dtypes import accumulator_dtype
from jsparse._common.types import ArrayLike, PyTree, Scalar
from jsparse._formats import bags as given_bags
from jsparse._formats.bags import Bags
from jsparse._primitives.index import in_bags
from jsparse._primitives.sorting.unique_ids import unique_ids
from jsparse._primitives.tables import bags
from jsparse._primitives.tables.update_rows import RowGradient
from jsparse._sharding.explicit import replicated

_FIELDS = ("ids", "values", "offsets", "weights", "_mean_bags")


@jax.tree_util.register_pytree_with_keys_class
class RowSparse:
    """The gradient of an embedding table, stored for only the rows that were looked up.

    An optimizer from `jsparse.optim` applies it at a cost that depends only on those rows. The
    gradient has one of two forms. In the first, `values` has one row per id, and the table's row
    `ids[i]` gets the gradient `values[i]`. In the second, `values` has one row per bag, a list of
    ids that `embedding_bag` reduced to one row. `values` is then the gradient of that call's
    output, the other arguments are those of the call, and no array of shape [ids, dim] is built. In
    both forms, the gradients of a repeated id add up, and the id -1 is padding.

    `a + b`, `a - b`, `-a`, `a * scalar` and `a / scalar` work. A sum holds the ids of both terms.

    A stack of gradients, as `lax.scan` returns from a loop over micro-batches, stands for their
    sum. Its `ids`, `values`, `offsets` and `weights` all start with the axes of the stack.

    The table may have any number of axes. If `values` has one row per id, or if there are
    `offsets`, then `dim` below may stand for the whole shape of a row. Every form also accepts rows
    that have been flattened to one axis.

    If the table is a vector, `values` with the same shape as `ids` are ambiguous. An optimizer sees
    that its parameter is a vector, and reads them as one number per id. `+`, `to_dense` and other
    code that cannot see the parameter read them as one row per bag. Pass `values[..., None]` if the
    gradient will reach such code.

    Args:
      ids: integers of any shape, or of shape [n] if there are `offsets`.
      values: the gradients. With one row per id, the shape is [*ids.shape, dim]. With one row per
        bag, it is [bags, dim] if there are `offsets`, and otherwise [*ids.shape[:-1], dim].
      offsets: the boundaries of the bags, of shape [bags + 1], as for `embedding_bag`.
      weights: one factor for each id, which multiplies the gradient of the id's row.
      mode: "sum" or "mean", as for `embedding_bag`.

    Example:
      >>> grad = jsparse.RowSparse([2, 0, 2], jnp.array([[1.0], [5.0], [2.0]]))
      >>> print(grad.to_dense(3).ravel())
      [5. 0. 3.]
    """

    # Makes NumPy leave `scalar * gradient` to us.
    __array_ufunc__ = None
    # Clipping sets this if it had to guess that the table is not a vector. It is not part of the
    # pytree.
    _clipped_as_bags = False

    def __init__(
        self,
        ids: ArrayLike,
        values: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        mode: Literal["sum", "mean"] = "sum",
    ) -> None:
        op = "RowSparse"
        if not isinstance(mode, str) or mode not in ("sum", "mean"):
            raise ValueError(
                f"{op}: mode must be 'sum' or 'mean', got {mode!r}. For the gradient of 'max', "
                "use gather_rows."
            )
        self.ids, self.offsets = given_bags.as_bags(op, ids, offsets, None, stacks=True)
        self.values = checks.as_array(op, "values", values)
        self.weights = None if weights is None else given_bags.as_weights(op, weights, self.ids)
        self.mode: Literal["sum", "mean"] = mode
        # After a "sum" and a "mean" gradient are added, this marks the bags that take the mean.
        # None means that every bag follows `mode`.
        self._mean_bags: jax.Array | None = None
        self._check(op)

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of `values`."""
        return self.values.dtype

    def to_dense(self, num_rows: SupportsIndex) -> jax.Array:
        """Returns the gradient of a table of `num_rows` rows as a dense array, [num_rows, dim]."""
        num_rows = scalar_checks.as_size("to_dense", "num_rows", num_rows)
        self._check("to_dense", num_rows)
        return _to_dense(self, num_rows)

    def __add__(self, other: "RowSparse | int") -> "RowSparse":
        if isinstance(other, int) and other == 0:  # Python's `sum` starts from 0
            return self
        if not isinstance(other, RowSparse):
            raise TypeError(
                f"+: needs two RowSparse gradients, got {checks.describe(other)}. To add a dense "
                "one, use .to_dense(num_rows)."
            )
        self._check("+")
        other._check("+")
        if self._row_shape != other._row_shape:
            raise ValueError(
                f"+: the rows differ in length or shape, {self._row_shape} in {self!r} and "
                f"{other._row_shape} in {other!r}. Add gradients of one table, whose rows have one "
                f"shape.{self._vector_hint() or other._vector_hint()}"
            )
        total = _concatenate(self, other)
        indices = self.ids, self.offsets, other.ids, other.offsets
        if checks.is_traced(total.ids) and not checks.is_traced(*indices):
            # Keep concrete ids concrete inside a trace, so that their range can still be checked.
            with jax.ensure_compile_time_eval():
                bare = _concatenate(self._without_floats(), other._without_floats())
            total.ids = bare.ids
            total.offsets = bare.offsets
        return total

    __radd__ = __add__

    def __sub__(self, other: "RowSparse") -> "RowSparse":
        return self + -other

    def __neg__(self) -> Self:
        return self._with_values(-self.values)

    def __mul__(self, scalar: Scalar) -> Self:
        return self._with_values(self.values * _as_scalar("*", scalar))

    __rmul__ = __mul__

    def __truediv__(self, scalar: Scalar) -> Self:
        return self._with_values(self.values / _as_scalar("/", scalar))

    if not TYPE_CHECKING:  # a type checker would otherwise accept the gradient as an `ArrayLike`

        def __array__(self, *_: object, **__: object) -> NoReturn:
            raise TypeError(
                "A RowSparse does not become dense implicitly. Use .to_dense(num_rows)."
            )

    def __repr__(self) -> str:
        parts = [
            f"{name}={checks.describe(array)}"
            for name in _FIELDS[:4]
            if (array := getattr(self, name)) is not None
        ]
        return f"RowSparse({', '.join(parts)}, mode={self.mode!r})"

    def _with_values(self, values: jax.Array) -> Self:
        leaves = (self.ids, values, self.offsets, self.weights, self._mean_bags)
        return self.tree_unflatten(self.mode, leaves)

    def _without_floats(self) -> Self:
        values = np.zeros((*self.values.shape[: self._leading_axes], 0), np.float32)
        return self.tree_unflatten("sum", (self.ids, values, self.offsets, None, None))

    def _check(self, op: str, rows: int | None = None) -> None:
        """Checks the dtypes and shapes, and also the range of the ids if `rows` is given.

        The constructor's check is not enough, because unflattening skips it: `tree.map` can change
        the ids.
        """
        ids, shape = self.ids, self.values.shape
        if any(
            array is not None and not jnp.issubdtype(array.dtype, jnp.integer)
            for array in (ids, self.offsets)
        ):
            raise TypeError(
                f"{op}: the ids or offsets of {self!r} are not integers. Did jax.tree.map or optax "
                "reach them? Scale it with *, and clip it with optim.clip_by_global_norm."
            )
        for array in (self.values, self.weights):
            if array is not None and jnp.issubdtype(array.dtype, jnp.complexfloating):
                raise TypeError(f"{op}: a RowSparse must be real, got {self!r}.")
        if self.offsets is not None:
            bag_count = self.offsets.shape[-1] - 1
            leading = (*self.offsets.shape[:-1], bag_count)
            fits = shape[: len(leading)] == leading
            needed = f"[{', '.join(map(str, leading))}, dim], one per bag"
            if ids.shape[:-1] != leading[:-1]:
                raise ValueError(
                    f"{op}: the ids and offsets of {self!r} must start with the same axes, those "
                    "of a stack of gradients."
                )
            if shape[: len(leading)] == self.offsets.shape:
                needed += ". If offsets has only the bags' starts, append the end of the last"
        else:
            leading = ids.shape if self._has_value_per_id() else ids.shape[:-1]
            fits = len(shape) >= max(ids.ndim, 1) and shape[: len(leading)] == leading
            needed = "[*ids.shape, dim], one per id, or [*ids.shape[:-1], dim], one per bag"
        if not fits:
            raise ValueError(f"{op}: the values of {self!r} must be {needed}.")
        if rows is not None:
            given_bags.checked(op, ids, self.offsets, rows, stacks=True)

    def _has_value_per_id(self) -> bool:
        return self.offsets is None and self.values.ndim > self.ids.ndim

    @property
    def _leading_axes(self) -> int:
        """The number of leading axes of `values` that run over ids or bags."""
        if self.offsets is not None:
            return self.offsets.ndim
        return self.ids.ndim if self._has_value_per_id() else self.ids.ndim - 1

    @property
    def _row_shape(self) -> tuple[int, ...]:
        return self.values.shape[self._leading_axes :]

    def _may_be_of_vector(self) -> bool:
        """Whether the values can be read both as a row per bag and as a number per id."""
        is_like_ids = self.offsets is None and self.values.shape == self.ids.shape
        return is_like_ids and self._row_shape != (1,)

    def _vector_hint(self) -> str:
        hint = " If the table is a vector, make each gradient with values[..., None]."
        return hint if self._may_be_of_vector() else ""

    def _for_table(self, shape: tuple[int, ...]) -> Self:
        """Returns this gradient in an unambiguous form, given the shape of its table."""
        if len(shape) == 1 and self._may_be_of_vector():
            return self._with_values(self.values[..., None])
        return self

    def _flat(self) -> tuple[Bags, jax.Array]:
        """Returns the flattened bags, and their values as [bags, dim].

        With one value per id, each id becomes a bag of its own. The results are replicated, because
        any device may hold an id's row.
        """
        ids = replicated(given_bags.as_int32(self.ids))
        ids = ids[..., None] if self._has_value_per_id() else ids
        offsets = None if self.offsets is None else given_bags.as_int32(self.offsets)
        count = math.prod(self.values.shape[: self._leading_axes])
        values = replicated(self.values).reshape(count, math.prod(self._row_shape))
        weights = replicated(self.weights)
        if offsets is not None and offsets.ndim > 1:
            return given_bags.flatten_stack(ids, replicated(offsets), weights), values
        return given_bags.flatten(ids, offsets, weights), values

    def _scaled(self, rows: int, dtype: np.dtype) -> tuple[Bags, jax.Array]:
        """Like `_flat`, but in `dtype`, with each mean's value divided by its bag's size."""
        (ids, offsets, weights), values = self._flat()
        values = values.astype(dtype)
        if self.mode == "mean" and not self._has_value_per_id():
            divisors = bags.divisors(ids, offsets, rows, dtype)
            if self._mean_bags is not None:
                divisors = jnp.where(replicated(self._mean_bags).reshape(-1, 1), divisors, 1)
            values /= divisors
        return Bags(ids, offsets, None if weights is None else weights.astype(dtype)), values

    def _by_row(self, rows: int, dtype: np.dtype) -> RowGradient:
        (ids, offsets, weights), values = self._scaled(rows, dtype)
        if weights is None:
            found, weights = unique_ids(ids, offsets, rows, "bags"), jnp.ones(ids.shape, dtype)
        else:
            found = unique_ids(ids, offsets, rows, "bags", "slots")
            weights = weights[found.slots]
        return RowGradient(found.row_ids, found.starts, found.bags, weights, values)

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], str]:
        return tuple(getattr(self, name) for name in _FIELDS), self.mode

    def tree_flatten_with_keys(self) -> tuple[tuple[tuple[GetAttrKey, PyTree], ...], str]:
        return tuple((GetAttrKey(name), getattr(self, name)) for name in _FIELDS), self.mode

    @classmethod
    def tree_unflatten(cls, mode: str, leaves: Iterable[PyTree]) -> Self:
        gradient = object.__new__(cls)
        vars(gradient).update(zip(_FIELDS, leaves, strict=True), mode=mode)
        return gradient


def _as_scalar(op: str, value: Scalar) -> jax.Array:
    if isinstance(value, RowSparse) or np.ndim(value) != 0:
        raise TypeError(f"{op}: a RowSparse scales only by a scalar, got {checks.describe(value)}.")
    return checks.as_array(op, "the scalar", value)


@host.jit("rows")
def _to_dense(gradient: RowSparse, rows: int) -> jax.Array:
    factors = [array for array in (gradient.values, gradient.weights) if array is not None]
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*factors, float)
    wide = accumulator_dtype(dtype)
    (ids, offsets, weights), values = gradient._scaled(rows, wide)
    weights = jnp.ones(ids.shape[0], wide) if weights is None else weights
    dense = bags.spread(values, ids, offsets, weights, rows).astype(dtype)
    return dense.reshape(rows, *gradient._row_shape)


@host.jit()
def _concatenate(*terms: RowSparse) -> RowSparse:
    parts = [term._flat() for term in terms]
    (first, _), (second, _) = parts
    ids = jnp.concatenate([in_bags(part.ids, part.offsets) for part, _ in parts])
    values = jnp.concatenate([values for _, values in parts])
    values = values.reshape(values.shape[0], *terms[0]._row_shape)
    weights = None
    if given := [part.weights for part, _ in parts if part.weights is not None]:
        dtype = jnp.result_type(*given)
        weights = jnp.concatenate(
            [jnp.ones(p.ids.shape[0], dtype) if p.weights is None else p.weights for p, _ in parts]
        )
    if all(term._has_value_per_id() for term in terms) and ids.shape[0] == values.shape[0]:
        return RowSparse.tree_unflatten("sum", (ids, values, None, weights, None))

    # The first term's last bag is extended up to the second term's first bag, which adds only
    # padding to it. If the first term has no bags, the second's first bag takes that padding.
    offsets = (
        jnp.concatenate([first.offsets[:-1], second.offsets + first.ids.shape[0]]).at[0].set(0)
    )
    mode = "mean" if any(term.mode == "mean" for term in terms) else "sum"
    mean_bags = None
    if any(term.mode != mode or term._mean_bags is not None for term in terms):
        mean_bags = jnp.concatenate(
            [
                jnp.full(part.shape[0], term.mode == "mean")
                if term._mean_bags is None
                else replicated(term._mean_bags).ravel()
                for term, (_, part) in zip(terms, parts, strict=True)
            ]
        )
    return RowSparse.tree_unflatten(mode, (ids, values, offsets, weights, mean_bags))
