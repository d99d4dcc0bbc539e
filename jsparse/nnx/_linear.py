"""A linear layer with sparse weights."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jsparse import init
from jsparse._common import checks, scalar_checks
from jsparse._common.checks import as_array
from jsparse._common.scalar_checks import as_precision
from jsparse._common.types import ArrayLike, DTypeLike, PrecisionLike, Scalar, ShapeLike
from jsparse._formats.compressed import BSR, CSR
from jsparse._formats.matrix import SparseMatrix, check_sparse
from jsparse._formats.pattern import Pattern, check_pattern
from jsparse._ops.spmm import spmm
from jsparse._sharding.explicit import reshaped, specs_of
from jsparse.nnx import _dense, _kernel_init
from jsparse.nnx._arguments import as_metadata, check_rngs
from jsparse.nnx._dense import Dense, Features
from jsparse.nnx._placement import placed
from jsparse.nnx._variables import (
    DynamicPatternVariable,
    PatternVariable,  # stored pickles look for it here
    StaticKernel,
    StaticPatternVariable,
    as_matrix,
    stack_of,
)
from jsparse.nnx._views import ParamView, PatternView, viewed


def _kernel_view(layer: "SparseLinear", stored: nnx.Variable) -> nnx.Variable:
    is_given = isinstance(stored, StaticKernel)
    if not is_given and layer.static_pattern is None:
        return stored
    write = stored.set_value if is_given else layer._set_static_kernel
    return ParamView.of(stored, lambda: layer.matrix, write, static_pattern=layer.static_pattern)


def _pattern_view(layer: "SparseLinear", stored: nnx.Variable | None) -> nnx.Variable | None:
    if isinstance(stored, DynamicPatternVariable):
        return PatternView.of(stored, stored.get_raw_value, stored.set_value)
    return stored


class SparseLinear(nnx.Module):
    """A linear layer, `x @ W + bias`, whose weight matrix `W` is sparse.

    `W` is a `CSR`, or a `BSR` if the pattern has blocks.

    Args:
      pattern: the positions of the entries of `W`, with shape (in_features, out_features). If the
        pattern is dynamic, `rewire` can change it without recompiling.
      use_bias: whether to add a bias.
      dtype: the dtype of the product. By default it follows from the inputs and the weights.
      param_dtype: the dtype of the weights and the bias.
      precision: the precision of the product, as for `jsparse.spmm`.
      kernel_init: a function of `(key, pattern, dtype=...)` that returns the initial values of `W`,
        or any function in `jsparse.init`. A Flax initialiser, whose second argument is named
        `shape`, fills a dense matrix from which the values are read.
      bias_init: a Flax initialiser for the bias.
      rngs: the source of the keys for the two initialisers.
      kernel_metadata: Flax metadata for the values. A sharding with a name for each axis of the
        values shards them, and one for the two axes of a dense kernel replicates them.
      bias_metadata: Flax metadata for the bias.

    Attributes:
      kernel: a `Param`. `kernel[...]` is the values of `W`, which is also what the layer's state
        and its gradient hold. If the pattern is static, `kernel.get_value()` is `W` itself.
      pattern: a `PatternVariable` if the pattern is dynamic, and otherwise None.
      bias: a `Param`, or None if the layer has no bias.

    Example:
      >>> from flax import nnx
      >>> mask = jsparse.layouts.random((4, 8), density=0.25, seed=0)
      >>> pattern = jsparse.Pattern.from_mask(mask, block_shape=(16, 16))
      >>> layer = jsparse.nnx.SparseLinear(pattern, rngs=nnx.Rngs(0))
      >>> layer(jnp.ones((5, 64))).shape
      (5, 128)
    """

    kernel: nnx.Param = viewed("kernel", _kernel_view)
    pattern: PatternVariable | None = viewed("pattern", _pattern_view)
    # A layer that was made from a pattern, or unpickled from format 1, has none of these itself.
    static_pattern: StaticPatternVariable | None = None
    preferred_element_type: DTypeLike | None = None
    axis: tuple[int, ...] = (-1,)
    batch_axis: Mapping[int, int] = {}

    def __init__(
        self,
        pattern: Pattern,
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Callable[..., ArrayLike] = init.variance_scaling,
        bias_init: Callable[..., ArrayLike] = nnx.initializers.zeros,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, object] | None = None,
        bias_metadata: Mapping[str, object] | None = None,
    ) -> None:
        op = "SparseLinear"
        check_pattern(op, pattern)
        check_rngs(op, rngs)
        scalar_checks.check_callable(op, "kernel_init", kernel_init, "(key, pattern, dtype=...)")
        scalar_checks.check_callable(op, "bias_init", bias_init, "(key, shape, dtype)")
        kernel_metadata = as_metadata(op, "kernel_metadata", kernel_metadata)
        bias_metadata = as_metadata(op, "bias_metadata", bias_metadata)
        self.in_features: Any = pattern.shape[0]
        self.out_features: Any = pattern.shape[1]
        self.use_bias = scalar_checks.as_flag(op, "use_bias", use_bias)
        self.dtype: np.dtype | None = (
            None if dtype is None else scalar_checks.as_float_dtype(op, dtype)
        )
        self.param_dtype: np.dtype = scalar_checks.as_float_dtype(op, param_dtype, "param_dtype")
        # None is not resolved here, so that each call follows JAX's setting at that time.
        self.precision = None if precision is None else as_precision(op, precision)

        values, metadata = _kernel_init.initial_values(
            op, kernel_init, rngs.params(), pattern, self.param_dtype
        )
        values = (CSR if pattern.block_shape == (1, 1) else BSR)(values, pattern).values
        metadata = _kernel_init.for_new_values(metadata | kernel_metadata, values.ndim)
        if pattern.is_dynamic:
            self.kernel = nnx.Param(values, **metadata)
        else:
            self.kernel = StaticKernel(values, pattern=pattern, **metadata)
        self.pattern = nnx.data(_dynamic_variable(pattern) if pattern.is_dynamic else None)
        self.bias: nnx.Param | None = nnx.data(None)
        if use_bias:
            bias = bias_init(rngs.params(), (self.out_features,), self.param_dtype)
            self.bias = nnx.Param(bias, **bias_metadata)

    @classmethod
    def from_matrix(
        cls,
        W: SparseMatrix,
        bias: ArrayLike | None = None,
        *,
        dtype: DTypeLike | None = None,
        precision: PrecisionLike = None,
    ) -> Self:
        """Makes a layer that holds copies of a weight matrix and a bias.

        Args:
          W: a `CSR` or a `BSR` of shape (in_features, out_features). Its pattern stays static or
            dynamic, and is part of the layer's state either way.
          bias: a vector of length out_features, or None for no bias.
          dtype: as for `SparseLinear`.
          precision: as for `SparseLinear`.

        Example:
          >>> W = jsparse.CSR.from_dense(jnp.array([[0.0, 2.0], [3.0, 0.0]]))
          >>> print(jsparse.nnx.SparseLinear.from_matrix(W, bias=[0.5, 0.5])(jnp.ones(2)))
          [3.5 2.5]
        """
        op = "SparseLinear.from_matrix"
        check_sparse(op, "W", W)
        values = W._checked_values(op)
        bias = None if bias is None else as_array(op, "bias", bias)
        if bias is not None and bias.shape != W.shape[1:]:
            raise ValueError(f"{op}: bias must have the shape {W.shape[1:]}, got {bias.shape}.")
        for name, array in (("W", values), ("bias", bias)):
            if array is not None and not jnp.issubdtype(array.dtype, jnp.floating):
                raise TypeError(
                    f"{op}: {name} must be real floating-point, got {array.dtype}. "
                    f"{checks.how_to_make_float(array)}"
                )
        layer = cls(
            W.pattern,
            use_bias=bias is not None,
            dtype=None if dtype is None else scalar_checks.as_float_dtype(op, dtype),
            param_dtype=values.dtype,
            precision=None if precision is None else as_precision(op, precision),
            kernel_init=lambda *_, dtype: values.reshape(len(values), *_block_axes(W.pattern)),
            bias_init=lambda *_: jnp.array(bias),
            rngs=nnx.Rngs(0),
        )
        layer._hold(op, jax.tree.map(jnp.array, layer.matrix), W.pattern.is_dynamic)
        return layer

    @classmethod
    def from_linear(
        cls,
        linear: Dense,
        sparsity: Scalar,
        *,
        block_shape: ShapeLike = (1, 1),
        rewirable: bool = False,
    ) -> Self:
        """Makes a sparse layer from a dense one, keeping the blocks of largest l2 norm.

        The new layer has the same bias, axes, dtypes and precision. Its pattern is part of its
        state, so a checkpoint of it can be restored into any layer that was pruned as far.

        Args:
          linear: an `nnx.Linear` or an `nnx.LinearGeneral`, which is not modified. It may be a
            stack of layers, whose members then get dynamic patterns of their own.
          sparsity: the fraction of the blocks to drop, from 0 to 1.
          block_shape: the shape of a block. If it does not divide the kernel's shape, `W` is padded
            with zeros that take no part in the result. The default prunes single weights.
          rewirable: whether to make the pattern dynamic, so that `rewire` can change it.
        """
        op = "SparseLinear.from_linear"
        if not isinstance(linear, _dense.DENSE_LAYERS):
            raise TypeError(
                f"{op}: linear must be an nnx.Linear or an nnx.LinearGeneral, got "
                f"{checks.describe(linear)}."
            )
        _dense.check_plain(op, "linear", linear)
        sparsity = scalar_checks.as_number(op, "sparsity", sparsity, "in [0, 1]")
        blocks = scalar_checks.as_shape(op, "block_shape", block_shape, minimum=1)
        stack = _dense.stack_shape(op, "linear", linear)
        dynamic = scalar_checks.as_flag(op, "rewirable", rewirable) or bool(stack)

        def pruned(kernel: jax.Array) -> CSR | BSR:
            matrix = _dense.pruned_kernel(op, Features.of(linear), kernel, None, sparsity, blocks)
            return matrix.dynamic() if dynamic else matrix

        matrix = _dense.map_stack(pruned, stack, linear.kernel.get_value())
        first = jax.tree.map(lambda leaf: leaf[(0,) * len(stack)], matrix) if stack else matrix
        layer = cls(
            first.pattern,
            use_bias=linear.bias is not None,
            dtype=linear.dtype,
            param_dtype=matrix.dtype,
            precision=_dense.precision_of(linear),
            kernel_init=lambda *_, dtype: first.values,
            rngs=nnx.Rngs(0),
        )
        for name in ("in_features", "out_features", "axis", "batch_axis", "preferred_element_type"):
            if hasattr(linear, name):
                setattr(layer, name, getattr(linear, name))
        layer.kernel = jax.tree.map(lambda array: array, linear.kernel)
        layer.bias = jax.tree.map(jnp.array, linear.bias)
        layer._hold(op, matrix, dynamic, was_dense=True)
        return layer

    def _hold(self, op: str, matrix: CSR | BSR, dynamic: bool, was_dense: bool = False) -> None:
        """Replaces the weights, and makes the pattern part of the state.

        The variables stay the same objects where they can, since views and caches share them.
        """
        kernel, pattern = vars(self)["kernel"], vars(self).get("pattern")
        new = holding_values(kernel, matrix, matrix.values, Features.of(self), was_dense)
        object.__setattr__(kernel, "__class__", type(new))
        kernel.update_from_state(new)
        if dynamic and pattern is not None:
            return pattern.update_from_state(_dynamic_variable(matrix.pattern))
        self.pattern = nnx.data(_dynamic_variable(matrix.pattern) if dynamic else None)
        static = None if dynamic else StaticPatternVariable.of(op, matrix.pattern)
        self.static_pattern = nnx.data(static)
        return None

    def _set_static_kernel(self, value: Any) -> None:
        if isinstance(value, SparseMatrix) and value.pattern != self.matrix.pattern:
            return self._hold("SparseLinear", value, value.pattern.is_dynamic)  # type: ignore[arg-type]
        return vars(self)["kernel"].set_value(getattr(value, "values", value))

    @property
    def matrix(self) -> CSR | BSR:
        """The weight matrix `W`, with its current values and pattern."""
        kernel, pattern = vars(self)["kernel"], self.pattern
        values = kernel.get_value()
        if isinstance(values, CSR | BSR):  # as in format 1
            return values
        if pattern is not None:
            return as_matrix(values, pattern.get_value())
        if self.static_pattern is None:
            return as_matrix(values, kernel.get_metadata("pattern"))
        matrix = as_matrix(values, self.static_pattern.static_pattern())
        if kernel.get_metadata("pattern", matrix.pattern) != matrix.pattern:
            raise ValueError(
                "SparseLinear: the kernel was updated from a layer on another pattern. To copy a "
                "layer's weights, use layer.kernel.set_value(other.matrix)."
            )
        if not checks.is_traced(is_current := self.static_pattern.is_current()) and not is_current:
            raise ValueError(
                "SparseLinear: the variable static_pattern no longer holds a pattern. Was it "
                "changed with the parameters, or restored from a damaged file?"
            )
        return matrix

    def __call__(
        self, inputs: ArrayLike, out_sharding: jax.P | jax.NamedSharding | None = None
    ) -> jax.Array:
        """Applies the layer to inputs of shape [..., in_features], giving [..., out_features].

        `out_sharding` is the result's sharding on a mesh with explicit axes, as in `nnx.Linear`.
        """
        inputs, features = as_array("SparseLinear", "inputs", inputs), Features.of(self)
        if not isinstance(out_sharding, jax.P | jax.NamedSharding | None):
            got = checks.describe(out_sharding)
            raise TypeError(
                f"SparseLinear: out_sharding must be a jax.P or a NamedSharding, got {got}."
            )
        product = functools.partial(self._product, features)
        for _ in self.batch_axis:
            product = jax.vmap(product)
        W = self.matrix
        if np.ndim(W.pattern.indices) > max(len(stack_of(W)), len(self.batch_axis)) + 1:
            raise ValueError(
                "SparseLinear: the layer has one member's values, but the patterns of a whole "
                "stack. Map or scan over jsparse.nnx.PatternVariable as well as nnx.Param."
            )
        y = product(self._flattened(inputs, features), W)
        if len(features.outputs) > 1:
            y = reshaped(y, (*y.shape[:-1], *features.outputs), specs_of(y)[:-1])
        if self.bias is not None:
            shared = range(len(self.batch_axis), y.ndim - len(features.outputs))
            y += jnp.expand_dims(self.bias[...], shared).astype(y.dtype)
        if self.static_pattern is not None:
            # Restored inside a trace, the pattern may not be the one that is being compiled.
            is_current = self.static_pattern.is_current()
            y = jnp.where(is_current, y, jnp.nan) if checks.is_traced(is_current) else y
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)

    def _flattened(self, inputs: jax.Array, features: Features) -> jax.Array:
        """Returns the inputs with the axes that meet the kernel as one, which comes last."""
        axes = sorted(
            axis % inputs.ndim for axis in self.axis if -inputs.ndim <= axis < inputs.ndim
        )
        if tuple(inputs.shape[axis] for axis in axes) != features.inputs:
            wanted = f"must be [..., {features.inputs[0]}]"
            if self.axis != (-1,):
                wanted = f"must have the sizes {features.inputs} along the axes {self.axis}"
            raise ValueError(f"SparseLinear: inputs {wanted}, got {inputs.shape}.")
        kept = inputs.ndim - len(axes)
        x = jnp.moveaxis(inputs, axes, range(kept, inputs.ndim))
        shape = *x.shape[:kept], features.matrix_shape[0]
        return x if len(axes) == 1 else reshaped(x, shape, specs_of(x)[:kept])

    def _product(self, features: Features, x: jax.Array, W: CSR | BSR) -> jax.Array:
        rows, cols = features.matrix_shape
        if spare := W.shape[0] - rows:
            x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)])
        if self.preferred_element_type is None:
            y = spmm(x, W, precision=self.precision, dtype=self.dtype)
        else:
            rounded = self.dtype or jnp.result_type(x, W.dtype)
            wide = jnp.promote_types(rounded, self.preferred_element_type)
            y = spmm(x.astype(rounded), W.astype(rounded), precision=self.precision, dtype=wide)
            y = y.astype(self.preferred_element_type)
        return y if W.shape[1] == cols else y[..., :cols]


def _block_axes(pattern: Pattern) -> tuple[int, ...]:
    return () if pattern.block_shape == (1, 1) else pattern.block_shape


def _dynamic_variable(pattern: Pattern) -> DynamicPatternVariable:
    # Copy the pattern, because layers may share one and a step may donate each layer's arrays.
    return DynamicPatternVariable.holding(jax.tree.map(jnp.array, pattern.dynamic()))


def holding_values(
    old: nnx.Variable, matrix: CSR | BSR, values: Any, features: Features, was_dense: bool
) -> Any:
    """Returns a variable like `old`, on its devices, that holds values for `matrix`."""
    metadata = old.get_metadata()
    metadata.pop("pattern", None)
    value_axes = 1 + len(_block_axes(matrix.pattern))
    if was_dense:
        metadata = _kernel_init.for_values(metadata, len(features.shape), value_axes)
    values = placed(values, old.get_raw_value(), shared_axes=values.ndim - value_axes)
    kind = nnx.Param if isinstance(old, StaticKernel) else type(old)
    return kind.from_metadata(values, metadata)
