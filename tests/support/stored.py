"""One object of each type that users store, and the files that pin their formats.

`python tests/support/stored.py VERSION` writes the files of a new version.
"""

import io
import json
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jsparse
from jsparse import optim

FOLDER = Path(__file__).parents[1] / "stored"
VERSIONS = ["v1"]


def one_of_each():
    dense = np.float32([[1, 0, 0, 2], [0, 3, 0, 0], [0, 0, 0, 0], [0, 0, 4, 5]])
    csr, bsr = jsparse.CSR.from_dense(dense), jsparse.BSR.from_dense(dense, (2, 2))
    per_bag = jsparse.RowSparse([3, 0, -1], dense[:2, :3], [0, 1, 3], weights=[2.0, 3.0, 4.0])
    train = jsparse.TTEmbedding([dense.reshape(4, 1, 2, 2), dense.reshape(2, 2, 4, 1)], 7)
    params = {"table": jnp.asarray(dense), "layer": bsr}

    def filled(optimizer):
        leaves, structure = jax.tree.flatten(optimizer.init(params))
        return structure.unflatten(leaf + number for number, leaf in enumerate(leaves, 1))

    return {
        "csr": csr,
        "csr_transposed": csr.T,
        "csr_dynamic": csr.dynamic(7),
        "bsr": bsr,
        "bsr_dynamic": bsr.dynamic(4),
        "pattern": csr.pattern,
        "pattern_dynamic": bsr.pattern.dynamic(),
        "rows": per_bag + jsparse.RowSparse([[1, 1]], dense[3:, 1:], mode="mean"),
        "projection": jsparse.SparseProjection(5, [4, 1]),
        "train": train,
        "train_cached": train.with_cache(2, counters=3).count([5, 0, 5]).refresh()[0],
        "adagrad": filled(optim.adagrad(0.1, row_wise=True, counter_halflife=5)),
        "adam": filled(optim.adam(0.1)),
        "sgd": filled(optim.sgd(0.1, momentum=0.9)),
    }


def leaves(tree):
    """What a checkpointer that matches keys stores."""
    return {
        jax.tree_util.keystr(path): [leaf.dtype.name, leaf.tolist()]
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


class _Pickler(pickle.Pickler):
    """Stores arrays as lists, so that the file depends on our formats and not on JAX's."""

    def persistent_id(self, value):
        if isinstance(value, jax.Array | np.ndarray):
            return isinstance(value, jax.Array), value.dtype.name, value.tolist()
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, array):
        on_device, dtype, elements = array
        return (jnp if on_device else np).array(elements, dtype)


def unpickle(data):
    return _Unpickler(io.BytesIO(data)).load()


if __name__ == "__main__":
    folder = FOLDER / sys.argv[1]
    folder.mkdir(parents=True)
    lines = (f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in leaves(one_of_each()).items())
    (folder / "leaves.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    with (folder / "tree.pickle").open("wb") as file:
        _Pickler(file).dump(one_of_each())
