"""ragged_dot: a dense product in which each run of rows has a matrix of its own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common import checks, dtypes, host, index_checks, scalar_checks
from jsparse._common.types import ArrayLike, DTypeLike
from jsparse._primitives.ragged import bind_ragged_dot
from jsparse._sharding.explicit import replicated

_OP = "ragged_dot"


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None = None,
) -> jax.Array:
    """Multiplies each group of rows of `lhs` by its own matrix, as `jax.lax.ragged_dot` does.

    This is the product in a mixture of experts whose tokens are sorted by expert. It takes about as
    long as one dense product of `lhs` with one of the matrices.

    Args:
      lhs: [rows, k]. The first `group_sizes[0]` rows are group 0, the next ones group 1, and so on.
      rhs: [groups, k, n].
      group_sizes: integers [groups], which may be traced. Concrete ones must not be negative, or
        add up to more than the rows. A traced size below 0 counts as 0, and traced groups are cut
        off at the last row.
      precision: as for `spmm`, or a pair or an algorithm as in `jax.lax`.
      preferred_element_type: the result's dtype. By default it is that of `jax.lax.dot`.
      group_offset: an integer, of shape [] or [1], which may be traced. With it, `rhs` holds only
        the groups from this one on, and `group_sizes` still lists them all.
      out_sharding: the result's sharding on a mesh with explicit axes.

    Returns:
      [rows, n]. The rows of no group, and of the groups that `rhs` lacks, are zeros whatever `lhs`
      holds there. The gradient of an empty group's matrix is zero.

    Example:
      >>> lhs, rhs = jnp.ones((4, 1)), jnp.array([10.0, 20.0, 30.0]).reshape(3, 1, 1)
      >>> print(jsparse.ragged_dot(lhs, rhs, jnp.array([2, 0, 1])).ravel())
      [10. 10. 30.  0.]
      >>> print(jsparse.ragged_dot(lhs, rhs[1:], jnp.array([2, 0, 1]), group_offset=1).ravel())
      [ 0.  0. 30.  0.]

    References:
      Gale et al., "MegaBlocks: Efficient Sparse Training with Mixture-of-Experts", 2022.
    """
    lhs, rhs = checks.as_array(_OP, "lhs", lhs), checks.as_array(_OP, "rhs", rhs)
    if lhs.ndim != 2 or rhs.ndim != 3 or lhs.shape[1] != rhs.shape[1]:
        fix = " For a batch of them, use jax.vmap." * (lhs.ndim > 2 and rhs.ndim >= 3)
        raise ValueError(
            f"{_OP}: expected lhs of [rows, k] and rhs of [groups, k, n], got "
            f"{checks.describe(lhs)} and {checks.describe(rhs)}.{fix}"
        )
    sizes = _as_sizes(group_sizes, lhs.shape[0])
    if preferred_element_type is not None:
        preferred_element_type = scalar_checks.as_dtype(_OP, preferred_element_type)
    if not isinstance(out_sharding, jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None):
        raise TypeError(
            f"{_OP}: out_sharding must be a NamedSharding or a PartitionSpec, got "
            f"{checks.describe(out_sharding)}."
        )
    result = _multiply(
        lhs,
        rhs,
        sizes,
        _as_first_group(group_offset, sizes.shape[0], rhs.shape[0]),
        preferred=preferred_element_type,
        precision=_as_precision(precision),
    )
    return result if out_sharding is None else jax.sharding.reshard(result, out_sharding)


def _as_sizes(value: Any, rows: Any) -> jax.Array:
    sizes = index_checks.as_indices(_OP, "group_sizes", value)
    is_known = not jax.export.is_symbolic_dim(rows)
    if is_known and rows >= index_checks.INT32_MAX:
        raise ValueError(f"{_OP}: {rows} rows do not fit 32-bit indices. Split lhs.")
    if not checks.is_traced(sizes):
        hint = f"A group has from none to all of the {rows} rows of lhs."
        bound = rows + 1 if is_known else index_checks.INT32_MAX
        index_checks.check_range(_OP, "group_sizes", np.asarray(sizes), bound, hint)
        if is_known and (total := int(sizes.sum())) > rows:
            raise ValueError(
                f"{_OP}: group_sizes add up to {total}, but lhs has only {rows} rows. They are the "
                "number of rows in each group, not offsets."
            )
    return index_checks.saturate_to_int32(sizes)


def _as_first_group(value: Any, listed: Any, held: Any) -> jax.Array | None:
    is_symbolic = any(map(jax.export.is_symbolic_dim, (listed, held)))
    if value is None:
        if listed != held:
            may_help = is_symbolic or listed > held
            fix = " If rhs holds only some of the groups, pass group_offset." * may_help
            raise ValueError(
                f"{_OP}: got {listed} group_sizes for the {held} matrices of rhs.{fix}"
            )
        return None
    first = index_checks.as_indices(_OP, "group_offset", value, ndim=None)
    if first.shape not in ((), (1,)):
        raise ValueError(f"{_OP}: group_offset must be one integer, got {checks.describe(first)}.")
    is_traced = checks.is_traced(first)
    known = 0 if is_traced else first.item()
    if known < 0 or (not is_symbolic and known > listed - held):
        place = "" if is_traced else f" from group {known} on"
        raise ValueError(
            f"{_OP}: rhs holds {held} groups{place}, but group_sizes lists groups 0 to "
            f"{listed - 1}. With group_offset, it must list all groups."
        )
    return index_checks.saturate_to_int32(first.reshape(()))


def _as_precision(value: Any) -> jax.lax.Precision:
    if isinstance(value, jax.lax.DotAlgorithm):
        return jax.lax.Precision.HIGHEST
    if isinstance(value, str):
        value = jax.lax.DotAlgorithmPreset.__members__.get(value, value)
    if isinstance(value, jax.lax.DotAlgorithmPreset):
        is_default = value == jax.lax.DotAlgorithmPreset.DEFAULT
        return dtypes.default_precision() if is_default else dtypes.precision_named(value.name)
    pair = value if isinstance(value, tuple | list) and len(value) == 2 else [value]
    return max((scalar_checks.as_precision(_OP, own) for own in pair), key=lambda own: own.value)


def _offsets(sizes: jax.Array, rows: Any) -> jax.Array:
    """They never decrease, and never pass the last row."""
    if not jax.export.is_symbolic_dim(rows):
        index_checks.report_to_checkify(jnp.append(sizes, sizes.sum(dtype=jnp.int32)), rows + 1)
    # The first sum that passes the rows cannot wrap in 32 unsigned bits. Later ones do not count.
    ends = jnp.cumsum(jnp.clip(sizes, 0, rows).astype(jnp.uint32), dtype=jnp.uint32)
    return jax.lax.cummax(jnp.pad(jnp.minimum(ends, rows).astype(jnp.int32), (1, 0)))


def _dtypes(lhs: jax.Array, rhs: jax.Array, preferred: Any) -> tuple[Any, Any, Any]:
    """Those of the primitive's operands, of its result, and of the op's result."""
    # JAX's products do not promote as its other functions do.
    vectors = (jax.ShapeDtypeStruct((1,), x.dtype) for x in (lhs, rhs))
    result = jax.eval_shape(jax.lax.dot, *vectors).dtype if preferred is None else preferred
    result = jax.dtypes.canonicalize_dtype(result)

    def for_arithmetic(dtype: Any) -> Any:
        if jnp.issubdtype(dtype, jnp.floating):
            return jnp.bfloat16 if jnp.finfo(dtype).bits < 16 else dtype
        if jnp.issubdtype(dtype, jnp.integer):
            return jnp.int8 if jnp.iinfo(dtype).bits < 8 else dtype
        return jnp.int32 if dtype == jnp.bool_ else dtype

    with jax.numpy_dtype_promotion("standard"):
        operands = jnp.result_type(*(for_arithmetic(x.dtype) for x in (lhs, rhs)))
        widest = jnp.result_type(operands, for_arithmetic(result))
    return operands if widest == dtypes.accumulator_dtype(operands) else widest, widest, result


@host.jit("preferred", "precision")
def _multiply(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    first_group: jax.Array | None,
    *,
    preferred: Any,
    precision: jax.lax.Precision,
) -> jax.Array:
    offsets, listed, held = _offsets(replicated(sizes), lhs.shape[0]), sizes.shape[0], rhs.shape[0]
    if first_group is not None:  # a traced one may name groups that do not exist, which are empty
        if not jax.export.is_symbolic_dim(listed - held):
            index_checks.report_to_checkify(first_group, listed - held + 1)
        groups = jnp.clip(first_group, -held, listed) + jnp.arange(held + 1, dtype=jnp.int32)
        sharding = jax.typeof(groups).sharding
        offsets = offsets.at[jnp.clip(groups, 0, listed)].get(
            out_sharding=sharding if sharding.mesh.explicit_axes else None
        )
    operands, sums, result = _dtypes(lhs, rhs, preferred)
    lhs, rhs = lhs.astype(operands), rhs.astype(operands)
    return bind_ragged_dot(
        offsets, lhs, rhs, transposed=False, dtype=sums, precision=precision
    ).astype(result)
