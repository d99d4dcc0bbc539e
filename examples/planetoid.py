"""Reads a citation graph for gcn.py and gat.py.

The .npz file holds two CSR matrices, as `adj_{data,indices,indptr,shape}` (a symmetric adjacency
matrix) and `features_{data,indices,indptr,shape}`; `labels`; and the nodes of each split, as
`train_idx`, `val_idx` and `test_idx`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jsparse


def read(path: str) -> tuple[jsparse.CSR, jsparse.CSR, jax.Array, dict[str, jax.Array]]:
    """The adjacency plus the identity; features that sum to 1 for each node; labels; splits."""
    with np.load(path) as file:
        adjacency, features = (
            scipy.sparse.csr_array(
                tuple(file[f"{name}_{part}"] for part in ("data", "indices", "indptr")),
                shape=tuple(file[f"{name}_shape"]),
            )
            for name in ("adj", "features")
        )
        labels = jnp.asarray(file["labels"])
        splits = {name: jnp.asarray(file[f"{name}_idx"]) for name in ("train", "val", "test")}
    adjacency, features = map(jsparse.CSR.from_scipy, (adjacency, features))
    features = features / features.sum(axis=1)[:, None]  # a row without entries divides nothing
    return adjacency + jsparse.eye(len(labels)), features, labels, splits
