"""The rows of docs/migrating.md, followed literally, give the other library's numbers.

SciPy, optax and jax.experimental.sparse are run. The other libraries' behaviour is stated in NumPy;
test_migration_torch.py also runs PyTorch, where it is installed.
"""

from unittest import mock

import jax
import numpy as np
import optax
import pytest
import scipy.sparse
import scipy.sparse.linalg
import scipy.special
from absl.testing import parameterized
from jax.experimental import sparse

from jsparse import CSR, Pattern, RowSparse, cache, optim

from support import manual
from support.manual import follow, trained
from support.matrices import normal

DENSE = normal(4, 6) * (normal(4, 6, seed=1) > -0.3)
TABLE = normal(7, 3)


def blocks_of(matrix, size=2):
    """[block rows, block columns, size, size]."""
    return matrix.reshape(len(matrix) // size, size, -1, size).swapaxes(1, 2)


class SciPyTest(manual.TestCase):
    def test_constructors(self):
        for a, expression in (
            (scipy.sparse.csr_array(DENSE), "CSR(data, Pattern.from_csr(indptr, indices, shape))"),
            (
                scipy.sparse.csc_array(DENSE),
                "CSR(data, Pattern.from_csr(indptr, indices, shape[::-1])).T",
            ),
            (
                scipy.sparse.bsr_array(DENSE, blocksize=(2, 3)),
                "BSR(data, Pattern.from_csr(indptr, indices, shape, data.shape[1:]))",
            ),
        ):
            self.check(
                expression, a, data=a.data, indices=a.indices, indptr=a.indptr, shape=a.shape
            )
        coo = {"row": [1, 0, 1], "col": [2, 0, 2], "data": np.float32([1, 2, 4]), "shape": (4, 6)}
        a = scipy.sparse.coo_array((coo["data"], (coo["row"], coo["col"])), coo["shape"])
        self.check("CSR.from_coo(row, col, data, shape)", a, **coo)

    def test_operations(self):
        a, d = scipy.sparse.csr_array(DENSE), normal(6)
        A = follow("CSR.from_scipy(a)", a=a)
        values = {"A": A, "B": 2 * A, "dense": d, "i": 1, "j": 3, "axis": 0, "x": d}
        for expression, expected in {
            "A @ x": scipy.sparse.csr_matrix(a) * d,
            "A + B": a + 2 * a,
            "A * dense": a.multiply(d),
            "A.mean(axis)": a.mean(0),
            "concatenate([A, B])": scipy.sparse.vstack([a, 2 * a]),
            "concatenate([A, B], axis=1)": scipy.sparse.hstack([a, 2 * a]),
            "A[i:j]": a[1:3],
            "A[:, i:j]": a[:, 1:3],
        }.items():
            self.check(expression, expected, **values)
        left, right = scipy.sparse.diags_array(d[:4]) @ a, a @ scipy.sparse.diags_array(d)
        self.check("A * d[:, None]", left, A=A, d=d[:4])
        self.check("A * d[None, :]", right, A=A, d=d)
        for own in (a, scipy.sparse.csr_array((4, 6))):
            self.assertEqual(follow("A.nnz", A=CSR.from_scipy(own)), own.nnz)

    def test_conjugate_gradients_stop_at_the_same_step(self):
        a, b = scipy.sparse.diags_array(np.arange(1.0, 10)), normal(9)
        expression = "jax.scipy.sparse.linalg.cg(A, b, tol=rtol)"
        found, _ = follow(expression, A=CSR.from_scipy(a), b=b, rtol=0.1)
        self.assert_close(found, scipy.sparse.linalg.cg(a, b, rtol=0.1)[0], 1e-5)


class JaxSparseTest(manual.TestCase):
    # Unsorted, with a duplicate and a stored zero. The last entry is padding.
    INDICES = np.int32([[3, 2], [0, 1], [3, 2], [1, 5], [4, 6]])
    DATA = np.float32([1, 2, 4, 0, 0])

    def setUp(self):
        super().setUp()
        self.enterContext(jax.numpy_rank_promotion("allow"))  # BCOO relies on it
        self.a = sparse.BCOO((self.DATA, self.INDICES), shape=(4, 6))

    def test_padding_needs_from_jax_sparse(self):
        expression, shape = "CSR.from_coo(*indices.T, data, shape)", (4, 6)
        self.check(expression, self.a, indices=self.INDICES[:4], data=self.DATA[:4], shape=shape)
        with self.assertRaisesRegex(ValueError, "outside"):
            follow(expression, indices=self.INDICES, data=self.DATA, shape=shape)
        self.check("CSR.from_jax_sparse(a)", self.a, a=self.a)

    def test_data_keeps_its_order_if_the_matrix_is_built_in_the_loss(self):
        indices, x = self.INDICES[:4], normal(6)

        def ours(data):
            A = follow(
                "CSR.from_coo(*indices.T, data, shape)", indices=indices, data=data, shape=(4, 6)
            )
            return (A @ x).sum()

        theirs = jax.jit(sparse.grad(lambda a: (a @ x).sum()))(self.a)
        self.assert_close(jax.jit(jax.grad(ours))(self.DATA[:4]), theirs.data[:4])

    @pytest.mark.slow
    def test_extract_counts_a_duplicate_once(self):
        A = follow("CSR.from_jax_sparse(a.sum_duplicates(remove_zeros=False))", a=self.a)
        expected = jax.jit(sparse.bcoo_extract)(self.a, full := normal(4, 6))
        self.check("A.with_values(values_at(dense, A.pattern))", expected, A=A, dense=full)

    def test_operations(self):
        A, left, right = CSR.from_jax_sparse(self.a), normal(4, 3), normal(3, 6)
        order, contract = np.lexsort(self.INDICES.T[::-1]), (((1,), (0,)), ((), ()))

        @jax.jit
        def theirs(a):
            return {
                "sddmm(a, b, A.pattern).values": sparse.bcoo_dot_general_sampled(
                    left, right, a.indices, dimension_numbers=contract
                )[order],
                "A.values * values_at(jnp.broadcast_to(dense, A.shape), A.pattern)": (
                    sparse.bcoo_multiply_dense(a, right[:1])[order]
                ),
                "A.sum(axis)": sparse.bcoo_reduce_sum(a, axes=(1,)).todense(),
                "concatenate([A, B], axis)": sparse.bcoo_concatenate([a, a], dimension=1).todense(),
                "split_matrix(A, [i, j], axis)[1]": sparse.bcoo_slice(
                    a, start_indices=(0, 2), limit_indices=(4, 5)
                ).todense(),
            }

        values = {"A": A, "B": A, "a": left, "b": right, "dense": right[:1], "i": 2, "j": 5}
        for expression, expected in theirs(self.a).items():
            self.check(expression, expected, axis=1, **values)


class OptaxTest(manual.TestCase):
    @parameterized.parameters(
        ("optim.sgd(lr, momentum=momentum, nesterov=nesterov)", optax.sgd(0.5, 0.9, True)),
        ("optim.adam(lr)", optax.adam(0.5)),
        ("optim.adam(lr, weight_decay=1e-4)", optax.adamw(0.5)),
        ("optim.adagrad(lr, initial_accumulator=0.1 + 1e-7, eps=0)", optax.adagrad(0.5)),
    )
    @pytest.mark.sweep
    def test_defaults(self, expression, theirs):
        self.enterContext(jax.enable_x64())
        param, grads = np.float64(TABLE), np.float64(normal(3, 7, 3))
        found = trained(follow(expression, lr=0.5, momentum=0.9, nesterov=True), param, grads)
        state, update = theirs.init(param), jax.jit(theirs.update)
        for grad in grads:
            updates, state = update(grad, state, param)
            param = param + np.asarray(updates)
        self.assert_close(found, param, 1e-12)


class TorchTest(manual.TestCase):
    def test_embedding_bag_has_an_open_last_bag_and_leaves_padding_out_of_the_mean(self):
        given, offsets = np.int32([1, 6, 2, 6, 3, 4]), np.int32([0, 3, 4])
        ids = follow("jnp.where(ids == p % len(table), -1, ids)", ids=given, p=-1, table=TABLE)
        expected = np.stack([TABLE[[1, 2]].mean(0), np.zeros(3), TABLE[[3, 4]].mean(0)])
        expression = 'embedding_bag(table, ids, jnp.append(offsets, len(ids)), mode="mean")'
        self.check(expression, expected, table=TABLE, ids=ids, offsets=offsets)

    def test_sampled_addmm_adds_its_input(self):
        a, b = normal(4, 3), normal(3, 6)
        expression, expected = "beta * A + alpha * sddmm(a, b, A.pattern)", 2 * DENSE + 3 * a @ b
        values = {"A": CSR.from_dense(DENSE), "a": a, "b": b, "beta": 2, "alpha": 3}
        self.check(expression, expected * (DENSE != 0), **values)

    def test_sparse_adam_adds_eps_before_the_bias_correction(self):
        expression = "optim.adam(lr, b1=b1, b2=b2, eps=eps / (1 - b2 ** (state.step + 1)) ** 0.5)"

        @jax.jit
        def step(table, grad, state):
            opt = follow(expression, lr=0.1, b1=0.9, b2=0.99, eps=0.5, state=state)
            return opt.step(table, grad, state)

        found, state = TABLE, optim.adam(0.1).init(TABLE)
        w, m, v = np.float64(TABLE), np.zeros((7, 3)), np.zeros((7, 3))
        for t, ids in enumerate(([1, 2], [3, 4], [2, 4]), 1):
            found, state = step(found, RowSparse(ids, g := normal(2, 3, seed=t)), state)
            m[ids], v[ids] = 0.9 * m[ids] + 0.1 * g, 0.99 * v[ids] + 0.01 * g**2
            w[ids] -= 0.1 * (1 - 0.99**t) ** 0.5 / (1 - 0.9**t) * m[ids] / (v[ids] ** 0.5 + 0.5)
        self.assert_close(found, w, 1e-5)

    def test_adagrad_decays_its_rate_from_the_second_step(self):
        expression = "optim.adagrad(lambda taken: lr / (1 + taken * d), initial_accumulator=h)"
        found = trained(follow(expression, lr=1, d=0.5, h=9), np.zeros(1), np.float32([[4], [12]]))
        self.assert_close(found, np.array([-4 / 5 - 12 / 13 / 1.5]))


class BlocksparseTest(manual.TestCase):
    # Blocks of 2 on a grid of 2 x 3, in Morton order.
    C, K = np.array([0, 1, 1, 0]), np.array([0, 0, 1, 2])
    WEIGHTS = np.float32([[3, 0, 0, 0], [2, 2, 2, 2], [1, 0, 0, -1], [0, -4, 0, 1]]).reshape(
        4, 2, 2
    )
    GATES = np.float32([0.5, 0, 2, 1])

    def setUp(self):
        super().setUp()
        coordinates = {"c": self.C, "k": self.K}
        self.W = follow("BSR.from_coo(c, k, w, shape)", w=self.WEIGHTS, shape=(4, 6), **coordinates)
        self.reordered = lambda g: follow("g[np.lexsort((k, c))]", g=g, **coordinates)
        self.g = self.reordered(self.GATES)

    def matrix(self, factors=1):
        result = np.zeros((4, 6))
        blocks_of(result)[self.C, self.K] = self.WEIGHTS * np.reshape(factors, (-1, 1, 1))
        return result

    def test_features_first(self):
        expression, x = "(W.T @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])", normal(4, 4, 3)
        self.check(expression, np.einsum("ck,cab->kab", self.matrix(), x), W=self.W, x=x)

    @parameterized.parameters(
        ("gate(W, jax.lax.stop_gradient(g), straight_through=True)", False, False),
        ("gate(W, jax.lax.stop_gradient(g))", True, False),
        ("gate(W, g)", True, True),
    )
    @pytest.mark.sweep
    def test_gate(self, expression, dw_is_gated, has_gate_grad):
        x, dy = normal(3, 4), normal(3, 6)

        @jax.jit
        def run(W, g):
            y, pull_back = jax.vjp(lambda W, g: x @ follow(expression, W=W, g=g), W, g)
            return y, pull_back(dy)

        full = blocks_of(x.T @ dy)[self.C, self.K]
        dw = full * (self.GATES[:, None, None] if dw_is_gated else 1)
        dg = (full * self.WEIGHTS).sum((1, 2)) * has_gate_grad
        expected = x @ self.matrix(self.GATES), self.reordered(dw), self.reordered(dg)
        self.assert_close(run(self.W, self.g), expected)

    def test_pruning_goes_by_the_largest_magnitude(self):
        for expression, expected in {
            'pruning.block_norms(W, norm="max")': [3, 2, 1, 4],
            'pruning.gates_by_magnitude(W, sparsity, norm="max")': [1, 0, 0, 1],
            'pruning.gates_by_threshold(W, threshold, norm="max")': [1, 0, 0, 1],
        }.items():
            expected = self.reordered(np.array(expected))
            self.check(expression, expected, W=self.W, sparsity=0.5, threshold=3)

    def test_prune_and_decay(self):
        values, is_open = {"W": self.W, "g": self.g}, self.GATES != 0
        self.check("pruning.compact(W, g != 0)[0]", self.matrix(is_open), **values)
        shrunk = 1 - is_open * 0.05 / np.linalg.norm(self.WEIGHTS, axis=(1, 2))
        self.check("pruning.group_lasso(W, 0.05, g)", self.matrix(shrunk), **values)

    def test_identity_init(self):
        c, k = np.indices((2, 3)).reshape(2, -1)
        expected = 3 * (c % 3 == k % 2)[:, None, None] * np.eye(2)[None]
        pattern = follow("Pattern.from_mask(layout, (b, b))", layout=np.ones((2, 3)), b=2)
        self.check("init.identity(pattern, scale=scale)", expected, pattern=pattern, scale=3)

    def test_growth_scores_are_a_product_of_each_blocks_peaks(self):
        x, dy = normal(3, 4), normal(3, 6)
        expected = sum(
            blocks_of(abs(np.outer(*pair))).max((2, 3)) for pair in zip(x, dy, strict=True)
        )
        expression = (
            "pruning.dense_gradient(*(abs(t).reshape(len(t), -1, b).max(2) for t in (x, dy)))"
        )
        self.check(expression, expected, x=x, dy=dy, b=2)

    def test_strided_projection_rounds_down_to_32(self):
        expression = "SparseProjection.from_stride(size, stride, multiple_of=32)"
        self.assert_equal(follow(expression, size=200, stride=4).indices, np.arange(0, 128, 4))

    def test_small_world_layouts_have_the_same_counts(self):
        values = {"n": 10, "m": 2, "pct": 30, "seed": 0}
        for expression, count in {
            "layouts.barabasi_albert((n, n), m, seed=seed)": 2 * 2 * 8 + 2**2 + 8,
            "layouts.watts_strogatz((n, n), m, pct / 100, seed=seed)": 10 * 5,
        }.items():
            layout = follow(expression, **values)
            self.assertEqual((layout.sum(), layout.trace()), (count, 10))

    def test_transformer_does_not_scale(self):
        q, k, v = normal(3, 1, 4, 2, 3)
        layout = np.tril(np.ones((2, 2)))
        scores = np.einsum("bqhd,bkhd->bhqk", q, k)
        scores[:, :, :2, 2:] = -np.inf
        expected = np.einsum("bhqk,bkhd->bqhd", scipy.special.softmax(scores, axis=-1), v)
        values = {"q": q, "k": k, "v": v, "pattern": Pattern.from_mask(layout, (2, 2))}
        self.check("attention(q, k, v, pattern, scale=1.0)", expected, **values)


class GraphcoreTest(manual.TestCase):
    def test_split_triplets_cuts_at_a_block_index(self):
        A = follow("BSR.from_dense(dense, (b, b))", dense=(full := normal(8, 4)), b=2)
        parts = follow("split_matrix(A, [i * b], axis)", A=A, i=3, b=2, axis=0)
        self.assert_close([part.to_scipy().toarray() for part in parts], [full[:6], full[6:]])

    def test_density_rounds_up(self):
        expression = (
            "layouts.random(grid, math.ceil(density * math.prod(grid)) / math.prod(grid), "
            "seed=seed)"
        )
        self.assertEqual(follow(expression, grid=(7, 3), density=0.1, seed=0).sum(), 3)

    def test_tied_embedding(self):
        W, ids = CSR.from_dense(DENSE), np.int32([5, 0, 5])
        self.check("embedding_bag(W.T, ids[..., None])", DENSE[:, ids].T, W=W, ids=ids)


class FbttTest(manual.TestCase):
    def test_cores_are_parameters_on_a_gpu(self):
        cores = normal(2, 2, 5), normal(3, 5, 2)  # [p, q, rank] and [p, rank, q]
        tt_cores = [mock.Mock(["detach"]) for _ in cores]
        for tensor, core in zip(tt_cores, cores, strict=True):
            tensor.detach().cpu().numpy.return_value = core.reshape(1, len(core), -1)
        expression = (
            "TTEmbedding.from_fbtt([core.detach().cpu().numpy() for core in tt_cores], E, q)"
        )
        table = follow(expression, tt_cores=tt_cores, E=5, q=[2, 2])
        full = np.einsum("iar,jrb->ijab", *cores).reshape(6, 4)
        self.check("table.to_dense()", full[:5], table=table)
        values = {"table": table, "ids": [4, 0, 3], "offsets": [0, 2, 3]}
        self.check("embedding_bag(table, ids, offsets)", [full[4] + full[0], full[3]], **values)


class HetuTest(manual.TestCase):
    def test_default_bound_holds_back_100_updates(self):
        store = cache.ArrayStore(np.zeros((4, 1), np.float32))
        expression = "cache.EmbeddingCache(store, limit, pull_bound=100, push_bound=100)"
        with follow(expression, store=store, limit=2) as table:
            table.lookup([3])
            for count, stored in ((100, 0), (1, 101)):
                table.update(np.full(count, 3), np.ones((count, 1), np.float32))
                self.assert_equal(store.read([3]), [[stored]])


def caffe2_adagrad(w, h, g, lr, eps, decay=1.0, weight_decay=0.0):
    """The new parameter and moment, the effective rate, and the update."""
    g = np.float64(g) + weight_decay * w
    h = decay * h + g**2
    rate = lr / (np.sqrt(h) + eps)
    return w + rate * g, h, rate, rate * g


class Caffe2Test(manual.TestCase):
    # With gradients this small, eps matters.
    SMALL = 1e-4

    def test_dense_operator(self):
        expression = "optim.adagrad(-lr, eps=1e-5, decay=decay, weight_decay=weight_decay)"
        options = {"lr": -0.5, "decay": 0.9, "weight_decay": self.SMALL}
        w, h, grads = TABLE, 0, self.SMALL * normal(2, 7, 3)
        for grad in grads:
            w, h, _, _ = caffe2_adagrad(w, h, grad, eps=1e-5, **options)
        self.assert_close(trained(follow(expression, **options), TABLE, grads), w)

    def test_effective_rate_is_negative(self):
        moment, grad = np.zeros((7, 3), np.float32), self.SMALL * normal(7, 3, seed=1)
        expression = "optim.adagrad_update(param, moment, grad, -lr, eps=1e-5)"
        new = follow(expression, param=TABLE, moment=moment, grad=grad, lr=-0.5)
        outputs = [follow(own, new=new) for own in ("-new.effective_learning_rate", "new.update")]
        self.assert_close([*new[:2], *outputs], caffe2_adagrad(TABLE, moment, grad, -0.5, 1e-5))

    @parameterized.parameters((7,), (7, 3), (7, 2, 3))
    @pytest.mark.sweep
    def test_sparse_operator_takes_any_rank(self, *shape):
        w, h, indices = normal(*shape), np.zeros(shape, np.float32), np.int64([5, 0, 2])
        grad = self.SMALL * normal(3, *shape[1:])
        values = {"param": w, "moment": h, "lr": -0.5}
        values["grad"] = follow("RowSparse(indices, grad)", indices=indices, grad=grad)
        expression = "optim.adagrad_update(param, moment, grad, -lr, eps=1e-5)"
        found = jax.device_get(jax.jit(lambda: follow(expression, **values)[:2])())
        w[indices], h[indices], _, _ = caffe2_adagrad(w[indices], 0, grad, -0.5, 1e-5)
        self.assert_close(found, (w, h))

    def test_optimizer_class(self):
        for w, expression, weight_decay in (
            (TABLE, "optim.adagrad(alpha, eps=1e-4, weight_decay=weight_decay)", self.SMALL),
            (TABLE[0], "optim.adagrad(alpha, eps=1e-4)", 0),
        ):
            opt = follow(expression, alpha=0.5, weight_decay=self.SMALL)
            grad = self.SMALL * normal(*w.shape, seed=1)
            expected, *_ = caffe2_adagrad(w, 0, grad, -0.5, 1e-4, weight_decay=weight_decay)
            self.assert_close(trained(opt, w, [grad]), expected)

    def test_mean_of_duplicates(self):
        expression = (
            "RowSparse(indices, grad, "
            "weights=1 / jnp.bincount(indices, length=len(param))[indices])"
        )
        values = {"indices": np.int32([1, 0, 1]), "grad": np.float32([[1], [2], [5]])}
        found = jax.jit(lambda: follow(expression, param=TABLE[:2], **values).to_dense(2))()
        self.assert_equal(found, [[2], [3]])

    def test_lengths(self):
        expression = "jnp.cumulative_sum(lengths, include_initial=True)"
        values = {"ids": [1, 2, 6], "offsets": follow(expression, lengths=np.int32([2, 0, 1]))}
        expected = [TABLE[1:3].mean(0), np.zeros(3), TABLE[6]]
        expression = "embedding_bag(table, ids, offsets, mode=mode)"
        self.check(expression, expected, table=TABLE, mode="mean", **values)
