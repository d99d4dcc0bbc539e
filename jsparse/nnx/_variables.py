"""The Flax variables that hold a sparse layer's values and its pattern.

Flax's optimizer, pure dicts and abstract models all take a variable's value to be one array, so
`get_value` returns one for each variable here. They also flatten in their own ways, which keep the
keys that stored checkpoints have.
"""

import contextlib
import dataclasses
import weakref
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jsparse._common import checks, host
from jsparse._formats import packed
from jsparse._formats.compressed import BSR, CSR
from jsparse._formats.matrix import SparseMatrix
from jsparse._formats.pattern import DynamicPattern, Pattern, StaticPattern
from jsparse._primitives.index import Index

Metadata = dict[str, Any]
DIGEST_BYTES = 16


class PatternVariable(nnx.Variable):
    """The `nnx.Variable` that holds the pattern of a `SparseLinear`.

    It is not a `Param`, so checkpoints store it, but gradients and optimizers leave it out.
    """


class _Converting(nnx.Variable):
    """A variable that passes each value that it is given, and its metadata, through `_convert`."""

    def __init_subclass__(cls) -> None:  # in place of Flax's own registration
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    @classmethod
    def _convert(cls, value: Any, metadata: Metadata) -> tuple[Any, Metadata]:
        raise NotImplementedError

    @classmethod
    def holding(cls, value: Any, **metadata: Any) -> Self:
        return cls.from_metadata(value, nnx.Variable(None).get_metadata() | metadata)

    @classmethod
    def from_metadata(cls, value: Any, attributes: Metadata) -> Any:
        return super().from_metadata(*cls._convert(value, attributes))

    def set_value(self, value: Any, **index: Any) -> None:
        if index:
            return super().set_value(value, **index)
        value, metadata = self._convert(value, self.get_metadata())
        super().set_value(value)
        return self.set_metadata(metadata)

    def set_raw_value(self, value: Any, **options: Any) -> None:
        # Only `nnx.update` passes an option. A transformation hands back what it took.
        if not options:
            return super().set_raw_value(value)
        return super().update_from_state(self.from_metadata(value, self.get_metadata()))

    def update_from_state(self, variable_state: nnx.Variable) -> None:
        metadata = self.get_metadata() | variable_state.get_metadata()
        super().update_from_state(self.from_metadata(variable_state.get_raw_value(), metadata))

    def _child_and_metadata(self) -> tuple[Any, Metadata]:
        return self.get_raw_value(), self.get_metadata()

    def _flatten(self) -> tuple[Any, Any]:
        child, metadata = self._child_and_metadata()
        return [(jax.tree_util.GetAttrKey("value"), child)], tuple(sorted(metadata.items()))

    @classmethod
    def _unflatten(cls, metadata: Any, children: Any) -> Self:
        return cls.from_metadata(children[0], dict(metadata))


def as_matrix(values: Any, pattern: Pattern) -> CSR | BSR:
    """Checks nothing, so the values may be a stack."""
    return (CSR if pattern.block_shape == (1, 1) else BSR)._unchecked(values, pattern)


def stack_of(matrix: CSR | BSR) -> tuple[int, ...]:
    return matrix.values.shape[: -1 if isinstance(matrix, CSR) else -3]


class _EqualToParam(type(nnx.Param)):  # type: ignore[misc]
    """Flax's bridge to Linen puts a variable among the "params" only if its type == Param."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is nnx.Param

    __hash__ = type.__hash__


class StaticKernel(_Converting, nnx.Param, metaclass=_EqualToParam):
    """Values on a static pattern that the program supplies, which is kept as metadata.

    It flattens as a matrix. A checkpoint's key therefore has the pattern's digest, and cannot be
    restored onto another pattern.
    """

    @classmethod
    def _convert(cls, value: Any, metadata: Metadata) -> tuple[Any, Metadata]:
        if isinstance(value, SparseMatrix) and isinstance(value.pattern, StaticPattern):
            return value.values, metadata | {"pattern": value.pattern}
        return value, metadata

    def _child_and_metadata(self) -> tuple[Any, Metadata]:
        child, metadata = super()._child_and_metadata()
        pattern = metadata.pop("pattern", None)
        is_whole = pattern is None or isinstance(child, SparseMatrix)
        return child if is_whole else as_matrix(child, pattern), metadata


class DynamicPatternVariable(_Converting, PatternVariable):
    """A dynamic pattern. Where Flax needs one array, it has the five index arrays end to end."""

    @classmethod
    def _convert(cls, value: Any, metadata: Metadata) -> tuple[Any, Metadata]:
        if isinstance(value, Pattern):
            return value, metadata | {"shapes": (value.shape, value.block_shape)}
        shape, block_shape = metadata["shapes"]
        parts = [value] * len(Index._fields)  # a sharding, for instance
        if isinstance(value, np.ndarray | jax.Array | jax.ShapeDtypeStruct):
            rows, cols = (size // block + 1 for size, block in zip(shape, block_shape, strict=True))
            capacity = (value.shape[-1] - rows - cols) // 3
            sizes = [rows, capacity, cols, capacity, capacity]
            if isinstance(value, jax.ShapeDtypeStruct):
                parts = [value.update(shape=(*value.shape[:-1], size)) for size in sizes]
            else:
                xp = np if isinstance(value, np.ndarray) else jnp
                parts = xp.split(value, np.cumsum(sizes[:-1]), axis=-1)
        return DynamicPattern(Index(*parts), shape, block_shape), metadata

    @property
    def dtype(self) -> np.dtype:
        return self.get_raw_value().indices.dtype

    @property
    def size(self) -> int:
        return sum(part.size for part in jax.tree.leaves(self.get_raw_value()))

    def get_value(self, **index: Any) -> Any:
        first, *_ = parts = jax.tree.leaves(self.get_raw_value()) or [None]
        if isinstance(first, jax.ShapeDtypeStruct):
            return first.update(shape=(*first.shape[:-1], sum(part.shape[-1] for part in parts)))
        if not isinstance(first, np.ndarray | jax.Array):
            return first
        xp = np if isinstance(first, np.ndarray) else jnp
        return xp.concatenate(parts, axis=-1)[index.get("index", ...)]


@dataclasses.dataclass(frozen=True)
class _Origin:
    """The array that a variable held when its metadata was read. All origins are equal."""

    is_traced: bool = dataclasses.field(default=False, compare=False)
    array: weakref.ref | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, value: Any) -> Self:
        is_array = isinstance(value, np.ndarray | jax.Array)
        return cls(checks.is_traced(value), weakref.ref(value) if is_array else None)

    def vouches_for(self, value: Any) -> bool:
        return self.is_traced or (self.array is not None and self.array() is value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Origin, ()


class StaticPatternVariable(_Converting, PatternVariable):
    """A static pattern that came from data, and that checkpoints must therefore hold.

    The array has the pattern's digest and then its packed form. Programs are compiled for the copy
    in the metadata, which is read anew from any array that replaces the old one, as a restored one
    does. An array that comes out of a transformation is not read, since that would wait for it.
    """

    @classmethod
    def of(cls, op: str, pattern: Pattern) -> Self:
        """A traced pattern has no digest. It becomes static when its array leaves the trace."""
        data, sizes = packed.pack(op, pattern), packed.Sizes.of(pattern)
        if checks.is_traced(data):
            return cls.holding(jnp.pad(data, (DIGEST_BYTES, 0)), sizes=sizes, pattern=None)
        data = host.to_device(np.concatenate([digest_bytes(pattern.static()), data]))
        return cls.holding(data, sizes=sizes, pattern=pattern.static())

    def get_metadata(self, name: str | None = None, *args: Any, **options: Any) -> Any:
        metadata = super().get_metadata(name, *args, **options)  # type: ignore[arg-type]
        return metadata if name else metadata | {"origin": _Origin.of(self.get_raw_value())}

    @classmethod
    def _convert(cls, value: Any, metadata: Metadata) -> tuple[Any, Metadata]:
        metadata = dict(metadata)
        origin, pattern = metadata.pop("origin", _Origin()), metadata["pattern"]
        is_known = pattern is not None and origin.vouches_for(value)
        if is_known or not host.is_readable(value) or value.dtype != np.uint8 or value.ndim == 0:
            return value, metadata
        first, *others = np.asarray(value).reshape(-1, value.shape[-1])
        digest, data = np.split(first, [DIGEST_BYTES])
        if pattern is not None and np.array_equal(digest, digest_bytes(pattern)):
            return value, metadata
        # An array that holds no pattern, such as a template of zeros, leaves the old one.
        with contextlib.suppress(ValueError):
            read = packed.unpack("SparseLinear", data, metadata["sizes"])
            is_new = pattern is None and not digest.any()
            is_sound = is_new or np.array_equal(digest, digest_bytes(read))
            if is_sound and all(np.array_equal(first, other) for other in others):
                metadata["pattern"] = read
                if is_new:
                    signed = np.broadcast_to(np.append(digest_bytes(read), data), value.shape)
                    value = jax.device_put(signed, getattr(value, "sharding", None))
        return value, metadata

    def static_pattern(self) -> StaticPattern:
        if (pattern := self.get_metadata("pattern")) is None:
            raise ValueError(
                "SparseLinear: the layer was pruned inside a trace, so it has no static pattern "
                "yet. Return it from jit first, or restore a checkpoint into it. Under vmap, or "
                "to use it in the same trace, pass rewirable=True."
            )
        return pattern

    def is_current(self) -> bool | jax.Array:
        """Whether the array holds `static_pattern()`. A trace cannot see it being replaced."""
        data = self.get_value()
        if not isinstance(data, np.ndarray | jax.Array) or data.dtype != np.uint8:
            return True  # it is abstract, or was cast with the rest of the state
        xp = np if host.is_readable(data) else jnp
        digest = xp.asarray(data)[..., :DIGEST_BYTES]
        return xp.all(digest == np.broadcast_to(digest_bytes(self.static_pattern()), digest.shape))


def digest_bytes(pattern: Any) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(pattern._digest), np.uint8)
