"""Brings a checkpoint of Flax layers in format 1 into the structure that they have now."""

import collections
import re
from typing import Any, TypeVar

import jax
import numpy as np

from jsparse._common import checks
from jsparse._common.types import PyTree
from jsparse._primitives.index import Index
from jsparse.nnx._placement import placed_like
from jsparse.nnx._variables import DIGEST_BYTES

_Target = TypeVar("_Target")
_OP = "migrate"
# A variable adds the key `value` to its path, except in a pure dict.
_STATIC_VALUES = re.compile(r"(?P<kernel>(?P<layer>.*)/kernel(/value)?)/values_(?P<digest>\w{32})")
_STATIC_PATTERN = re.compile(r"(?P<layer>.*)/static_pattern(/value)?")
_TABLE_ARRAY = re.compile(r"(.*/embedding)/value/(cores/\d+|hot_rows)")
_INDEX_ARRAY = re.compile(rf"(?P<pattern>.*/pattern)/(?P<field>{'|'.join(Index._fields)})")


def migrate(stored: PyTree, target: _Target) -> _Target:
    """Fills a tree with the arrays of a checkpoint of Flax layers, which may be in format 1.

    Format 1 has other keys for a `TTEmbeddingBag` and for the layers of `from_linear`. It does not
    have the patterns of those layers, so prune the same dense weights again to make `target`.

    Args:
      stored: what the checkpoint holds, as `checkpointer.restore(path)` or `pickle.load` returns it
        when given no target. It may have the states of models and of optimizers, or pure dicts.
      target: the tree that the program would save today.

    Returns:
      A tree with the structure of `target`, and the stored arrays as its leaves.

    Example:
      >>> from flax import nnx
      >>> layer = jsparse.nnx.TTEmbeddingBag(100, 8, ranks=2, rngs=nnx.Rngs(0))
      >>> cores = [jnp.ones_like(core) for core in layer.embedding.get_value().cores]
      >>> stored = {"embedding": {"value": {"cores": cores}}}
      >>> nnx.update(layer, jsparse.nnx.migrate(stored, nnx.state(layer)))
    """
    wanted = _by_name(target)
    found, digests = _renamed(_by_name(stored), wanted)
    for name, leaf in wanted.items():
        if name not in found and (match := _STATIC_PATTERN.fullmatch(name)):
            _check_pattern(match["layer"], leaf, digests.get(match["layer"]))
            found[name] = leaf
    if differing := sorted(wanted.keys() ^ found.keys()):
        has, lacks = ("target", "stored") if differing[0] in wanted else ("stored", "target")
        raise ValueError(f"{_OP}: {has} has {differing[0]}, but {lacks} does not.")
    leaves = [placed_like(_OP, name, found[name], leaf) for name, leaf in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(target), leaves)


def _by_name(tree: PyTree) -> dict[str, Any]:
    return {
        "/" + jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _renamed(stored: dict[str, Any], wanted: dict[str, Any]) -> tuple[dict, dict[str, str]]:
    """Returns the arrays under today's names, and the digest that each layer's old name had."""
    found, digests = {}, {}
    indices: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for name, array in stored.items():
        if name in wanted:
            found[name] = array
        elif (match := _STATIC_VALUES.fullmatch(name)) and match["kernel"] in wanted:
            found[match["kernel"]], digests[match["layer"]] = array, match["digest"]
        elif match := _INDEX_ARRAY.fullmatch(name):
            indices[match["pattern"]][match["field"]] = array
        else:
            match = _TABLE_ARRAY.fullmatch(name)
            found[match.expand(r"\1/\2/value") if match else name] = array
    for name, fields in indices.items():
        found[name] = np.concatenate(Index(**fields), axis=-1)
    return found, digests


def _check_pattern(layer: str, packed: Any, digest: str | None) -> None:
    if not isinstance(packed, np.ndarray | jax.Array) or checks.is_traced(packed):
        raise TypeError(
            f"{_OP}: format 1 does not hold the pattern of {layer or 'the layer'}, so target needs "
            "the real one. Prune the same dense weights again."
        )
    if digest is not None and np.asarray(packed).ravel()[:DIGEST_BYTES].tobytes().hex() != digest:
        raise ValueError(
            f"{_OP}: {layer or 'the layer'} was stored with another pattern than the one in "
            "target, and format 1 does not hold it. Prune the same dense weights again."
        )
