"""What `jax.checkpoint` and `jax.export` need to know about our primitives and pytrees."""

import json
from typing import Any

import jax
import numpy as np

from jsparse import optim
from jsparse._formats.compressed import BSR, CSR
from jsparse._formats.gated import unmarked
from jsparse._formats.hot_ids import HotIds
from jsparse._formats.pattern import DynamicPattern, StaticPattern
from jsparse._formats.row_sparse import RowSparse
from jsparse._formats.tensor_train import TTEmbedding
from jsparse._native import libraries
from jsparse._ops.projection import SparseProjection
from jsparse._primitives.attention.fused import attention_p
from jsparse._primitives.products.bind import sddmm_p, spmm_p
from jsparse._primitives.ragged import ragged_dot_p
from jsparse._primitives.tables.pool import pool_p


def products_saveable(primitive: object, *_: object, **__: object) -> bool:
    """A policy for `jax.checkpoint` that saves sparse products and attention, like `dots_saveable`.

    Example:
      >>> policies = jax.checkpoint_policies
      >>> both = policies.save_from_both_policies(policies.dots_saveable, jsparse.products_saveable)
      >>> layer = jax.checkpoint(lambda W, x: jnp.tanh(x @ W), policy=both)
    """
    return primitive in (spmm_p, sddmm_p, pool_p, attention_p, ragged_dot_p)


def disabled_export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """Returns the `disabled_checks` that make `jax.export` accept jsparse's kernels and no others.

    The process that runs the exported program must import jsparse first.

    Example:
      >>> A, x = jsparse.CSR.from_dense(2 * jnp.eye(2)), jnp.ones(2)
      >>> checks = jsparse.disabled_export_checks()
      >>> exported = jax.export.export(jax.jit(jsparse.spmm), disabled_checks=checks)(A, x)
      >>> print(exported.call(A, x))
      [2. 2.]
    """
    return list(map(jax.export.DisabledSafetyCheck.custom_call, libraries.target_names()))


# Serialised programs hold the names and formats below, so they must not change.


def _to_json(static: Any) -> bytes:
    return json.dumps(static).encode()


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _from_json(data: bytes) -> Any:
    return _as_tuples(json.loads(bytes(data)))


def _pattern_to_bytes(static: Any) -> bytes:
    """The bytes that its digest is taken of; none for a dynamic matrix."""
    pattern = unmarked(static)
    return b"" if pattern is None else b"".join(pattern._stored_form())


def _pattern_from_bytes(data: bytes) -> StaticPattern | None:
    if len(data) == 0:
        return None
    rows, cols, height, width, capacity = np.frombuffer(data, "<i8", 5).tolist()
    arrays = np.frombuffer(data, "<i4", offset=40)
    return StaticPattern(arrays[:-capacity], arrays[-capacity:], (rows, cols), (height, width))


def _projection_to_bytes(projection: SparseProjection) -> bytes:
    return _to_json([projection.size, projection.indices.tolist()])


def _projection_from_bytes(data: bytes) -> SparseProjection:
    return SparseProjection(*_from_json(data))


def _register_serialization() -> None:
    patterns, plain = (_pattern_to_bytes, _pattern_from_bytes), (_to_json, _from_json)
    codecs: dict[type, Any] = {
        **dict.fromkeys((CSR, BSR, StaticPattern), patterns),
        **dict.fromkeys((DynamicPattern, RowSparse, TTEmbedding), plain),
        SparseProjection: (_projection_to_bytes, _projection_from_bytes),
    }
    for kind, (write, read) in codecs.items():
        jax.export.register_pytree_node_serialization(
            kind,
            serialized_name=f"jsparse.{kind.__name__}",
            serialize_auxdata=write,
            deserialize_auxdata=read,
        )
    for kind in (optim.AdagradState, optim.AdagradUpdate, optim.AdamState, optim.SGDState, HotIds):
        name = f"jsparse.{kind.__name__}"
        jax.export.register_namedtuple_serialization(kind, serialized_name=name)


_register_serialization()
