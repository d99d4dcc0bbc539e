"""A Flax model with each kind of dense layer, and pruning by masks in NumPy, as the reference."""

import math

import jax
import numpy as np
from flax import nnx

from jsparse.nnx import SparseLinear

from support.matrices import normal

X = normal(2, 3, 12)


class Transformer(nnx.Module):
    def __init__(self, seed=0, **options):
        rngs, options = nnx.Rngs(seed), {"bias_init": nnx.initializers.normal(), **options}
        self.attention = nnx.MultiHeadAttention(3, 12, decode=False, rngs=rngs, **options)
        keys = jax.random.split(rngs.params(), 2)
        self.stack = nnx.vmap(lambda key: nnx.Linear(12, 12, rngs=nnx.Rngs(key), **options))(keys)
        self.norm = nnx.LayerNorm(12, rngs=rngs)
        self.head = nnx.Linear(12, 7, rngs=rngs, **options)

    def __call__(self, x):
        block = nnx.scan(lambda x, layer: x + nnx.tanh(layer(x)), out_axes=nnx.Carry)
        return self.head(self.norm(block(x + self.attention(x), self.stack)))


run = nnx.jit(lambda model: model(X))


def kernels(model):
    """The layers that have one, by path."""
    kinds = nnx.Linear, nnx.LinearGeneral, SparseLinear
    return {path: node for path, node in nnx.iter_graph(model) if isinstance(node, kinds)}


def masks_by(score, model, sparsity, block=(1, 1)):
    """For each dense layer, ones in the blocks whose `score(path, kernel)` has the largest sums."""
    masks = {}
    for path, layer in kernels(model).items():
        kernel = np.asarray(layer.kernel[...])
        rows, cols = np.prod(layer.in_features), np.prod(layer.out_features)
        scores = np.reshape(score(path, kernel), (-1, rows, cols))
        sums = np.add.reduceat(scores, range(0, rows, block[0]), axis=1)
        sums = np.add.reduceat(sums, range(0, cols, block[1]), axis=2)
        ranks = (-sums).reshape(len(sums), -1).argsort(kind="stable").argsort().reshape(sums.shape)
        kept = ranks < math.floor(sums[0].size * (1 - sparsity) + 0.5 + 1e-9)
        masks[path] = np.float32(np.kron(kept, np.ones(block)))[:, :rows, :cols].reshape(
            kernel.shape
        )
    return masks


def mask_weights(model, masks):
    for path, mask in masks.items():
        kernels(model)[path].kernel[...] *= mask
