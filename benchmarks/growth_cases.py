"""A call of every public function, on inputs of any scale."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from flax import nnx
from jax.experimental import sparse as jax_sparse
from matplotlib.figure import Figure

import jsparse
from jsparse import (
    BSR,
    CSR,
    Pattern,
    RowSparse,
    SparseProjection,
    TTEmbedding,
    cache,
    init,
    layouts,
    optim,
    pruning,
)
from jsparse import nnx as layers

BLOCK, DIM, SIDE = (16, 16), 32, 1024
KEY = jax.random.key(0)


class Inputs:
    """At a scale of 1: a graph of 20,000 nodes, a layer of 1024 x 1024, and 20,000 ids."""

    def __init__(self, scale: int) -> None:
        rng = np.random.default_rng(0)
        self.nodes = n = 20_000 * scale
        self.shape = (n, n)
        # In no order, and with some duplicates.
        self.rows, self.cols = rng.integers(n, size=(2, 10 * n))
        self.rows[1], self.cols[1] = self.rows[0], self.cols[0]
        self.data = rng.standard_normal(10 * n, np.float32)
        self.coo = scipy.sparse.coo_array((self.data, (self.rows, self.cols)), self.shape)
        self.csr = self.coo.tocsr()
        self.A = CSR.from_coo(self.rows, self.cols, self.data, self.shape)
        self.D = self.A.dynamic(11 * n)
        self.x = jnp.asarray(rng.standard_normal((n, DIM), np.float32))

        self.grid = (scale * SIDE // BLOCK[0], SIDE // BLOCK[1])
        self.mask = layouts.random(self.grid, 0.2, seed=0)
        pattern = Pattern.from_mask(self.mask, BLOCK)
        self.W = BSR(init.variance_scaling(KEY, pattern), pattern)
        self.dense = np.asarray(self.W.to_dense())
        self.batch, self.dy = jnp.ones((64, scale * SIDE)), jnp.ones((64, SIDE))
        self.gates = np.arange(pattern.capacity) % 2 == 0
        self.source = jnp.arange(pattern.capacity)[::-1]

        self.table = jnp.ones((5 * n, DIM))
        self.ids = jnp.asarray(rng.integers(5 * n, size=(n // 20, 20)))
        self.gradient = RowSparse(self.ids, jnp.ones((n // 20, DIM)))
        self.train = TTEmbedding.create(KEY, 5 * n, DIM, 8)
        self.cached = self.train.with_cache(n // 20).count(self.ids)
        self.projection = SparseProjection.from_stride(n, 4)

        self.tokens = 2048 * scale
        self.blocks = (self.tokens // 32,) * 2
        self.window = layouts.sliding_window(self.blocks, (4, 0), sparse=True)


Case = Callable[[Inputs], Callable[[], Any]]


def eager(function: Callable[[Inputs], Any]) -> Case:
    return lambda inputs: functools.partial(function, inputs)


def jitted(function: Callable[..., Any], *names: str) -> Case:
    """The inputs `names` are traced. What `function` reads from the others is a constant."""

    def case(inputs: Inputs) -> Callable[[], Any]:
        program = jax.jit(functools.partial(function, inputs))
        return functools.partial(program, *(getattr(inputs, name) for name in names))

    return case


def _from_jax_sparse(s: Inputs) -> Callable[[], Any]:
    return functools.partial(CSR.from_jax_sparse, jax_sparse.BCOO.from_scipy_sparse(s.coo))


def _attention(s: Inputs) -> Callable[[], Any]:
    pattern, q = Pattern.from_mask(s.window, (32, 32)), jnp.ones((s.tokens, 2, DIM))
    return functools.partial(jax.jit(lambda q: jsparse.attention(q, q, q, pattern)), q)


def _packed_attention(s: Inputs) -> Callable[[], Any]:
    attend = jax.jit(lambda q, ids: jsparse.attention(q, q, q, is_causal=True, segment_ids=ids))
    return functools.partial(attend, jnp.ones((s.tokens, 2, DIM)), jnp.arange(s.tokens) // 200)


def _ragged_dot(s: Inputs) -> Callable[[], Any]:
    sizes = jnp.full(s.tokens // 100, 100)
    lhs, rhs = jnp.ones((s.tokens, DIM)), jnp.ones((len(sizes), DIM, DIM))
    return functools.partial(jax.jit(jsparse.ragged_dot), lhs, rhs, sizes)


def _step(opt: optim.Optimizer) -> Case:
    def case(s: Inputs) -> Callable[[], Any]:
        step, held = jax.jit(opt.step, donate_argnums=(0, 2)), [s.table + 0, opt.init(s.table)]

        def call() -> Any:
            held[:] = step(held[0], s.gradient, held[1])
            return held

        return call

    return case


def _cache_round(s: Inputs) -> Callable[[], Any]:
    store = cache.ArrayStore(np.ones((5 * s.nodes, DIM), np.float32))
    rows, ids = cache.EmbeddingCache(store, s.nodes), np.asarray(s.ids).ravel()

    def call() -> None:
        rows.update(ids, rows.lookup(ids))
        rows.flush()

    return call


def _layer(make: Callable[[Inputs], Any], name: str) -> Case:
    return lambda s: functools.partial(jax.jit(lambda f, x: f(x)), make(s), getattr(s, name))


def _from_linear(s: Inputs) -> Callable[[], Any]:
    linear = nnx.Linear(*s.W.shape, rngs=nnx.Rngs(0))
    return lambda: layers.SparseLinear.from_linear(linear, 0.9).matrix


def _near(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return (keys <= queries) & (keys > queries - 100)


def _pruned(s: Inputs, final: bool = False) -> nnx.Module:
    model = nnx.Linear(*s.W.shape, rngs=nnx.Rngs(0))
    layers.prune(model, 0.9)
    if final:
        layers.finalize(model)
    return model


def _with_file(function: Callable[[nnx.Module, str], Any]) -> Case:
    def case(s: Inputs) -> Callable[[], Any]:
        model, folder = _pruned(s, final=True), tempfile.TemporaryDirectory()
        layers.save(model, f"{folder.name}/model")
        return lambda: function(model, f"{folder.name}/model")

    return case


def _migrate(s: Inputs) -> Callable[[], Any]:
    state = nnx.state(_pruned(s, final=True))
    return functools.partial(layers.migrate, jax.device_get(state), state)


def _table_gradient(s: Inputs) -> Callable[[], Any]:
    layer = layers.EmbeddingBag(5 * s.nodes, DIM, rngs=nnx.Rngs(0))
    gradient = layers.value_and_grad(lambda layer, ids: (layer(ids) ** 2).sum())
    return functools.partial(jax.jit(gradient), layer, s.ids)


_MATRICES = {
    "CSR": eager(lambda s: CSR(s.data, s.A.pattern)),
    "CSR.from_coo": eager(lambda s: CSR.from_coo(s.rows, s.cols, s.data, s.shape)),
    "CSR.from_coo/traced": jitted(
        lambda s, *coo: CSR.from_coo(*coo, s.shape), "rows", "cols", "data"
    ),
    "CSR.from_dense": eager(lambda s: CSR.from_dense(s.dense)),
    "CSR.from_scipy": eager(lambda s: CSR.from_scipy(s.csr)),
    "CSR.from_jax_sparse": _from_jax_sparse,
    "CSR.to_scipy": eager(lambda s: s.D.to_scipy()),
    "CSR.to_coo": jitted(lambda s, v: CSR(v, s.A.pattern).to_coo(), "data"),
    "CSR.to_coo/dynamic": jitted(lambda s: s.D.to_coo()),
    "CSR.T": jitted(lambda s: CSR(s.A.values, s.A.pattern).T.values),
    "CSR.dynamic": eager(lambda s: s.A.dynamic(12 * s.nodes)),
    "CSR.static": eager(lambda s: s.D.static()),
    "CSR.astype": eager(lambda s: s.A.astype(jnp.bfloat16)),
    "CSR.with_values": eager(lambda s: s.A.with_values(s.A.values)),
    "CSR.sum": jitted(lambda s: (s.D.sum(), s.D.sum(0))),
    "CSR/operators": jitted(lambda s, A: A + 2 * s.D, "D"),
    "CSR/equality": eager(lambda s: s.A.with_values(s.A.values) == s.D),
    "BSR.from_coo": eager(lambda s: BSR.from_coo(*s.W.to_coo(), s.W.shape)),
    "BSR.from_dense": eager(lambda s: BSR.from_dense(s.dense, BLOCK)),
    "BSR.from_scipy": eager(lambda s: BSR.from_scipy(s.W.to_scipy().tocsr(), BLOCK)),
    "BSR.to_dense": jitted(lambda s: s.W.to_dense()),
    "Pattern.from_coo": eager(lambda s: Pattern.from_coo(s.rows, s.cols, s.shape)),
    "Pattern.from_csr": eager(lambda s: Pattern.from_csr(s.csr.indptr, s.csr.indices, s.shape)),
    "Pattern.from_mask": eager(lambda s: Pattern.from_mask(s.coo)),
    "Pattern.coordinates": jitted(lambda s: s.D.pattern.coordinates()),
    "concatenate": jitted(lambda s: jsparse.concatenate([s.D, s.A], 1)),
    "split_matrix": eager(lambda s: jsparse.split_matrix(s.A, 50, 0)),
    "partition_rows": eager(lambda s: jsparse.partition_rows(s.A, 8)),
    "sort_edges": eager(lambda s: jsparse.sort_edges(s.rows, s.cols, s.data, s.shape)),
    "values_at": jitted(lambda s, dense: jsparse.values_at(dense, s.W.pattern), "dense"),
    "split": eager(lambda s: jsparse.split([s.D] * (s.nodes // 200))),
    "merge": eager(lambda s: jsparse.merge(*jsparse.split([s.D] * (s.nodes // 200)))),
    "spy": eager(lambda s: jsparse.spy(s.A, ax=Figure().subplots())),
}
_OPS = {
    "spmm": jitted(lambda s, A, x: A.T @ (A @ x), "A", "x"),
    "spmm/mean": jitted(lambda s, x: jsparse.spmm(s.D, x, reduce="mean"), "x"),
    "spmm/max": jitted(lambda s, x: jsparse.spmm(s.A.T, x, reduce="max"), "x"),
    "sddmm": jitted(lambda s, x: jsparse.sddmm(x, x.T, s.A.pattern), "x"),
    "outer_sum": jitted(lambda s, x: jsparse.outer_sum(x[:, 0], x[:, 1], s.A.pattern), "x"),
    "softmax": jitted(lambda s: jsparse.softmax(s.D)),
    "l2_normalize": jitted(lambda s, A: jsparse.l2_normalize(A), "A"),
    "gate": jitted(lambda s, W, x: x @ jsparse.gate(W, s.gates), "W", "batch"),
    "attention": _attention,
    "attention/documents": _packed_attention,
    "ragged_dot": _ragged_dot,
    "SparseProjection.from_count": eager(
        lambda s: SparseProjection.from_count(s.nodes, s.nodes // 4, seed=0)
    ),
    "SparseProjection.from_stride": eager(lambda s: SparseProjection.from_stride(s.nodes, 4)),
    "SparseProjection.gather": jitted(lambda s, x: s.projection.gather(x, 0), "x"),
    "SparseProjection.scatter": jitted(lambda s, x: s.projection.scatter(x[::4], 0), "x"),
    "SparseProjection.scatter_add": jitted(
        lambda s, x: s.projection.scatter_add(x, x[::4], 0), "x"
    ),
    "SparseProjection.scatter_mul": jitted(
        lambda s, x: s.projection.scatter_mul(x, x[::4], 0), "x"
    ),
}
_TABLES = {
    "embedding_bag": jitted(lambda s, w: jsparse.embedding_bag(w, s.ids, mode="mean"), "table"),
    "embedding_bag/max": jitted(lambda s, w: jsparse.embedding_bag(w, s.ids, mode="max"), "table"),
    "embedding_bag/train": jitted(lambda s, w: jsparse.embedding_bag(w, s.ids), "train"),
    "embedding_bag/sparse": jitted(lambda s, W: jsparse.embedding_bag(W, s.ids % W.shape[0]), "W"),
    "gather_rows": jitted(lambda s, w: jsparse.gather_rows(w, s.ids), "table"),
    "RowSparse.to_dense": jitted(lambda s: (s.gradient + s.gradient).to_dense(5 * s.nodes)),
    "TTEmbedding.create": eager(lambda s: TTEmbedding.create(KEY, 5 * s.nodes, DIM, 8)),
    "TTEmbedding.from_dense": eager(lambda s: TTEmbedding.from_dense(s.x, 8)),
    "TTEmbedding.from_fbtt": eager(
        lambda s: TTEmbedding.from_fbtt([np.ones((s.nodes, 64), np.float32)] * 2, s.nodes, [8, 8])
    ),
    "TTEmbedding.to_dense": jitted(lambda s, w: w.to_dense(), "cached"),
    "TTEmbedding.with_cache": eager(lambda s: s.train.with_cache(s.nodes)),
    "TTEmbedding.count": jitted(lambda s, w: w.count(s.ids), "cached"),
    "TTEmbedding.refresh": jitted(lambda s, w: w.refresh(), "cached"),
    "adagrad": _step(optim.adagrad(0.1, row_wise=True)),
    "adam": _step(optim.adam(0.1)),
    "sgd": _step(optim.sgd(0.1)),
    "adagrad_update": jitted(
        lambda s, w, g: optim.adagrad_update(w, w, g, 0.1), "table", "gradient"
    ),
    "global_norm": jitted(lambda s: optim.global_norm(s.gradient)),
    "clip_by_global_norm": jitted(lambda s, g: optim.clip_by_global_norm(g, 1.0), "gradient"),
    "EmbeddingCache": _cache_round,
}
_LAYOUTS = {
    "random": eager(lambda s: layouts.random(s.shape, 10 / s.nodes, seed=0, sparse=True)),
    "balanced": eager(lambda s: layouts.balanced(s.shape, 10 / s.nodes, seed=0, sparse=True)),
    "barabasi_albert": eager(
        lambda s: layouts.barabasi_albert((s.nodes // 10,) * 2, 4, seed=0, sparse=True)
    ),
    "watts_strogatz": eager(
        lambda s: layouts.watts_strogatz((s.nodes // 10,) * 2, 4, 0.1, seed=0, sparse=True)
    ),
    "causal": eager(lambda s: layouts.causal((s.nodes, 16), sparse=True)),
    "sliding_window": eager(lambda s: layouts.sliding_window(s.shape, 4, sparse=True)),
    "strided": eager(lambda s: layouts.strided(s.shape, s.nodes // 10, sparse=True)),
    "global_tokens": eager(lambda s: layouts.global_tokens(s.shape, 4, sparse=True)),
    "from_predicate": eager(
        lambda s: layouts.from_predicate(s.blocks, _near, (32, 32), within=s.window, sparse=True)
    ),
    "mix_factor": eager(lambda s: layouts.mix_factor([s.csr[:8], s.csr, s.csr])),
    "identity": jitted(lambda s: init.identity(s.D.pattern)),
    "orthogonal": eager(lambda s: init.orthogonal(KEY, s.W.pattern)),
    "variance_scaling": jitted(lambda s: init.variance_scaling(KEY, s.A.pattern)),
}
_PRUNING = {
    "block_norms": jitted(lambda s: pruning.block_norms(s.W)),
    "gates_by_magnitude": jitted(lambda s, A: pruning.gates_by_magnitude(A, 0.5), "A"),
    "gates_by_threshold": jitted(lambda s: pruning.gates_by_threshold(s.D, 0.5)),
    "group_lasso": jitted(lambda s, W: pruning.group_lasso(W, 0.1, s.gates), "W"),
    "compact": eager(lambda s: pruning.compact(s.A, s.data > 0)),
    "dense_gradient": jitted(
        lambda s, *xs: pruning.dense_gradient(*xs, BLOCK, pool="max"), "batch", "dy"
    ),
    "prune_and_grow": jitted(lambda s, W: pruning.prune_and_grow(W, 100, s.mask), "W"),
    "rigl": jitted(lambda s, W, *xs: pruning.rigl(W, 100, *xs), "W", "batch", "dy"),
    "remap": jitted(lambda s: pruning.remap(s.W.values, s.source)),
    "remap_state": jitted(lambda s, W: pruning.remap_state([W], [s.source], [W]), "W"),
}
_ALGEBRA = {
    "add": eager(lambda s: jsparse.add(s.A, s.A.T)),
    "add/traced": jitted(lambda s, D: jsparse.add(D, D.T), "D"),
    "aggregate": jitted(lambda s, A: jsparse.aggregate(A.values, A.pattern), "D"),
    "block_diag": eager(lambda s: jsparse.block_diag([s.A, s.A])),
    "diags": eager(lambda s: jsparse.diags([s.data, s.data], [1, -1])),
    "eye": eager(lambda s: jsparse.eye(10 * s.nodes)),
    "kron": eager(lambda s: jsparse.kron(s.A, jsparse.eye(2))),
    "spgemm": eager(lambda s: s.A @ s.A),
    "take": eager(lambda s: s.A[s.rows[: s.nodes]]),
    "tril": eager(lambda s: jsparse.tril(s.A)),
    "triu": jitted(lambda s, D: jsparse.triu(D), "D"),
}
_LAYERS = {
    "SparseLinear": _layer(lambda s: layers.SparseLinear(s.W.pattern, rngs=nnx.Rngs(0)), "batch"),
    "SparseLinear.from_linear": _from_linear,
    "prune": eager(_pruned),
    "finalize": eager(functools.partial(_pruned, final=True)),
    "save": _with_file(layers.save),
    "restore": _with_file(layers.restore),
    "migrate": _migrate,
    "value_and_grad": _table_gradient,
    "hash_ids": eager(lambda s: jsparse.hash_ids(s.rows, s.nodes)),
    "EmbeddingBag": _layer(
        lambda s: layers.EmbeddingBag(5 * s.nodes, DIM, rngs=nnx.Rngs(0)), "ids"
    ),
    "TTEmbeddingBag": _layer(
        lambda s: layers.TTEmbeddingBag(5 * s.nodes, DIM, 8, rngs=nnx.Rngs(0)), "ids"
    ),
}
# By the function's public name, after which a slash may name a variant.
CASES: dict[str, Case] = {
    **_MATRICES,
    **_OPS,
    **_ALGEBRA,
    **_TABLES,
    **_LAYOUTS,
    **_PRUNING,
    **_LAYERS,
}
