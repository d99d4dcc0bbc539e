"""Pruning by magnitude, the dense gradient, and moving an optimizer's state."""

import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized

import jsparse
from jsparse import BSR, CSR, Pattern, pruning
from jsparse.pruning import _magnitude

from support import base
from support.matrices import Sample, normal

LIVE = np.arange(11) < 9
ORDERS = {"l1": 1, "l2": 2, "max": np.inf}


def spoiled(sample):
    """The matrix, with NaN for padding."""
    values = sample.values.copy()
    values[~LIVE] = np.nan
    return sample.sparse(values)


def norms(sample, norm="l2"):
    return LIVE * np.linalg.norm(sample.values.reshape(11, -1), ORDERS[norm], axis=1)


class MagnitudeTest(base.TestCase):
    @parameterized.product(block=((1, 1), (2, 3)), norm=list(ORDERS))
    @pytest.mark.sweep(stride=3)
    def test_norms_and_thresholds(self, block, norm):
        sample = Sample(block)
        sample.values[3] = 0
        expected = norms(sample, norm)
        middle = np.sort(expected)[6:8].mean()

        @jax.jit
        def run(A):
            gates = [pruning.gates_by_threshold(A, least, norm=norm) for least in (0, middle)]
            grad = jax.grad(lambda A: pruning.block_norms(A, norm=norm).sum())(A)
            return pruning.block_norms(A, norm=norm), gates, grad.values.reshape(11, -1)

        flat, size = sample.values.reshape(11, -1), np.where(expected, expected, np.inf)[:, None]
        slopes = {
            "l1": np.sign(flat),
            "l2": flat / size,
            "max": np.sign(flat) * (abs(flat) == size),
        }
        gates = [LIVE, expected >= middle]
        self.assert_close(run(spoiled(sample)), (expected, gates, LIVE[:, None] * slopes[norm]))

    def test_gates_by_magnitude(self):
        sample = Sample((2, 3))
        sample.values[[2, 5, 7]] = sample.values[0]
        sample.values[4] = np.nan
        A, traced = spoiled(sample), jax.jit(pruning.gates_by_magnitude)
        ranks = np.argsort(np.argsort(-norms(sample)[:9], stable=True))
        for sparsity, kept in {0: 9, 0.1: 8, 0.3: 6, 0.5: 5, 0.6: 4, 0.8: 2, 0.95: 0, 1: 0}.items():
            expected = np.append(ranks < kept, [False, False])
            self.assert_equal(pruning.gates_by_magnitude(A, sparsity), expected)
            self.assert_equal(traced(A, float(sparsity)), expected)

    @parameterized.parameters(((1, 1), False), ((2, 3), True))
    @pytest.mark.sweep
    def test_an_absolute_schedule_ends_at_its_last_sparsity(self, block, dynamic):
        def prune(A, sparsity):
            return pruning.compact(A, pruning.gates_by_magnitude(A, sparsity, absolute=True))[0]

        blocks = normal(4, block[0], 5, block[1])
        A = BSR.from_dense(blocks.reshape(4 * block[0], -1), block)
        A, step = (A.dynamic(), jax.jit(prune)) if dynamic else (A, prune)
        for sparsity in (0.3, 0.5, 0.7, 0.9, 0.5):  # the last is already met
            A = step(A, sparsity)
        A = pruning.compact(A.static(), np.ones(A.pattern.capacity))[0]
        sizes = np.linalg.norm(blocks, axis=(1, 3), keepdims=True)
        expected = blocks * (sizes >= np.sort(sizes, axis=None)[-2])
        self.assert_equal(A.to_scipy().toarray(), expected.reshape(A.shape))
        self.assertEqual(A.values.shape, (2, *block))

    def test_an_absolute_sparsity_needs_countable_positions(self):
        A = CSR.from_coo([0], [0], [1.0], (2, 2**30))
        with self.assertRaisesRegex(ValueError, "gates_by_magnitude: .* 32-bit counts"):
            pruning.gates_by_magnitude(A, 0.5, absolute=True)

    @parameterized.parameters(15, 50)
    @pytest.mark.slow
    def test_half_way_counts_round_up_traced_or_not(self, count):
        A = CSR.from_dense(np.arange(1, count + 1, dtype=np.float32)[None])
        traced = jax.jit(pruning.gates_by_magnitude)
        for percent in range(101):
            kept = math.floor(count * (1 - Fraction(percent, 100)) + Fraction(1, 2))
            for gates in (pruning.gates_by_magnitude, traced):
                self.assertEqual(np.count_nonzero(gates(A, percent / 100)), kept, percent)

    def test_counts_are_exact_for_the_largest_matrices(self):
        rng = np.random.default_rng(0)
        counts = np.append(rng.integers(2**31, size=5000), [2**31 - 1] * 3)
        shares = np.append(rng.integers(10**7, size=5000), [0, 10**7 // 2, 10**7])
        expected = [
            math.floor(int(count) * (1 - Fraction(int(share), 10**7)) + Fraction(1, 2))
            for count, share in zip(counts, shares, strict=True)
        ]
        kept = _magnitude._kept(np.int32(counts), np.float32(shares / 10**7))
        np.testing.assert_array_equal(kept, expected)

    @parameterized.parameters(((1, 1), False), ((2, 3), False), ((2, 3), True))
    @pytest.mark.sweep
    def test_compact(self, block, dynamic):
        sample = Sample(block, dynamic=dynamic)
        A = spoiled(sample)
        for gates in (np.float32([1, 0, 0, 0.5, 1, 0, 1, 1, 0, 1, 1]), np.zeros(11, np.float32)):
            compact = jax.jit(pruning.compact) if dynamic else pruning.compact
            result, source = compact(A, gates)
            kept = np.flatnonzero(gates * LIVE)
            kept = kept[np.lexsort((sample.cols[kept], sample.rows[kept]))]
            padding = (11 if dynamic else max(len(kept), 1)) - len(kept)
            self.assert_equal(source, np.append(kept, [-1] * padding))
            self.assertEqual(result.pattern.is_dynamic, dynamic)
            gated = (sample.values.T * gates).T
            self.assert_equal(result.values, pruning.remap(gated, source))
            self.assert_close(result.to_scipy().toarray(), sample.dense(gated))

    @parameterized.parameters(((1, 1),), ((2, 3),))
    def test_group_lasso(self, block):
        sample, gates = Sample(block), np.arange(11) % 3
        rate = np.median(norms(sample))
        factors = 1 - np.minimum(rate / np.sqrt(norms(sample) ** 2 + 1e-12), 1)
        for given, own in ((None, factors), (gates, np.where(gates, factors, 1))):
            result = jax.jit(pruning.group_lasso)(spoiled(sample), rate, given)
            self.assert_close(result, (sample.values.T * own * LIVE).T)


class DenseGradientTest(base.TestCase):
    def test_is_the_gradient_of_a_dense_layer(self):
        x, dy = normal(2, 3, 4), normal(2, 3, 6)
        self.assert_close(pruning.dense_gradient(x, dy), np.einsum("abi,abj->ij", x, dy))

    @parameterized.parameters(
        ("sum", (4, 6), 3, "float32"),
        ("mean", (4, 6), 0, "float32"),
        ("max", (4, 6), 3, "float16"),
        ("mean", (250, 9000), 3, "float32"),  # in strips
        ("sum", (4, 9000), 130, "bfloat16"),  # a few examples at a time
        ("max", (4, 70_005), 47, "float32"),  # a few columns at a time too
    )
    @pytest.mark.sweep(stride=3)
    def test_pooled(self, pool, shape, batch, dtype):
        x, dy = (normal(batch, size).astype(jnp.dtype(dtype)) for size in shape)
        exact = np.abs(x.astype(np.float64).T @ dy.astype(np.float64))
        expected = getattr(np, pool)(exact.reshape(-1, 2, shape[1] // 3, 3), axis=(1, 3))
        self.assert_close(pruning.dense_gradient(x, dy, (2, 3), pool=pool), expected)


OPTAX = {
    "chain": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1), optax.trace(0.5)),
    "wrapped": optax.MultiSteps(optax.inject_hyperparams(optax.adam)(0.1), 2),
    "masked": optax.masked(optax.adam(0.1), lambda tree: {**dict.fromkeys(tree, True), "b": False}),
    "momentum": optax.sgd(0.1, momentum=0.9),
    "partitioned": optax.multi_transform(
        {"sparse": optax.adam(0.1), "dense": optax.sm3(0.1)},
        {"w": "sparse", "b": "dense", "inner": "dense"},
    ),
}
OURS = {
    "sgd": jsparse.optim.sgd(0.1, momentum=0.9),
    "adam": jsparse.optim.adam(0.1, row_wise=True, state_dtype=jnp.bfloat16),
    "adagrad": jsparse.optim.adagrad(0.1),
    "row_wise": jsparse.optim.adagrad(0.1, row_wise=True, counter_halflife=10),
}


def numbered(state):
    """The state, with every element of a leaf different from the others and from zero."""
    return jax.tree.map(lambda x: np.arange(1, x.size + 1).astype(x.dtype).reshape(x.shape), state)


class RemapTest(base.TestCase):
    @parameterized.named_parameters({**OPTAX, **OURS}.items())
    def test_only_that_matrixs_state_moves(self, *optimizer):
        """The other parameters have its shape, and one has its name."""
        optimizer = (
            optimizer[0] if len(optimizer) == 1 else optax.GradientTransformation(*optimizer)
        )
        A = BSR(normal(3, 2, 2), Pattern.from_mask(np.eye(3), (2, 2)))
        params = {"w": A, "b": A.values, "inner": {"w": A.values}}
        state, source = numbered(jax.eval_shape(optimizer.init, params)), np.array([2, -1, 0])
        result = jax.jit(pruning.remap_state)(state, {"w": source, "b": None}, params)
        self.assertEqual(jax.tree.structure(result), jax.tree.structure(state))
        moved = 0
        for (path, old), new in zip(
            jax.tree.leaves_with_path(state), jax.tree.leaves(result), strict=True
        ):
            name = jax.tree_util.keystr(path)
            if "['w']" in name and "['inner']" not in name:
                old, moved = np.stack([old[2], 0 * old[0], old[0]]), moved + 1
            self.assert_equal(new, old)
        self.assertGreater(moved, 0)

    @parameterized.parameters(tuple, list)
    def test_trees_whose_paths_end_alike(self, kind):
        old, source = np.float32([1, 2, 3]), np.array([2, -1, 0])
        new, key = np.float32([3, 0, 1]), np.uint32([5, 6])
        params = [old, [old, old]]
        for sources, tree in (
            ([source, [None, None]], [new, [old, old]]),
            ([None, [source, None]], [old, [new, old]]),
        ):
            result = pruning.remap_state([kind([params, params]), key], sources, params)
            np.testing.assert_equal(jax.device_get(result), [kind([tree, tree]), key])

    def test_state_that_cannot_be_moved_is_refused(self):
        values, source = normal(3, 2, 2), np.array([2, -1, 0])
        A = BSR(values, Pattern.from_mask(np.eye(3), (2, 2)))
        flat, sm3 = optax.flatten(optax.adam(0.1)), optax.sm3(0.1)
        for optimizer, params, sources, message in (
            (sm3, {"w": values}, {"w": source}, "nested state"),
            (sm3, {"w": A}, {"w": source}, "nested state"),
            (flat, {"w": values}, {"w": source}, "no tree shaped like params"),
            (flat, (values, values), (None, source), "no tree shaped like params"),
            (flat, values, source, "for each slot"),
        ):
            with self.assertRaisesRegex(ValueError, f"{message}.*remap"):
                pruning.remap_state(optimizer.init(params), sources, params)

    def test_lookahead_takes_the_fast_parameters(self):
        params = optax.LookaheadParams.init_synced({"w": jnp.ones(3)})
        state = numbered(optax.lookahead(optax.adam(0.1), 5, 0.5).init(params))
        sources = {"w": np.array([2, -1, 0])}
        with self.assertRaisesRegex(ValueError, "params.fast"):
            pruning.remap_state(state, optax.LookaheadParams(sources, sources), params)
        state = pruning.remap_state(state, sources, params.fast)
        self.assert_equal(state.fast_state[0].mu["w"], [3, 0, 1])

    def test_a_masked_matrix_can_be_compacted(self):
        params = {"w": CSR.from_dense(np.float32([[1, 2]])), "b": jnp.ones(2)}
        optimizer = optax.masked(optax.adam(0.1), lambda p: jax.tree.map(lambda _: False, p))
        state = optimizer.init(params)
        params["w"], source = pruning.compact(params["w"], [0, 1])
        state = pruning.remap_state(state, {"w": source}, params)
        self.assertEqual(jax.tree.structure(state), jax.tree.structure(optimizer.init(params)))

    def test_training_goes_on_after_compacting_a_static_matrix(self):
        A, optimizer = CSR.from_dense(np.float32([[1, 2], [3, 4]])), optax.adam(0.1)
        _, state = optimizer.update(A, optimizer.init(A))
        smaller, source = pruning.compact(A, [0, 1, 0, 1])
        state = pruning.remap_state(state, source, smaller)
        self.assertEqual(state[0].mu.pattern, smaller.pattern)
        self.assert_close(optimizer.update(smaller, state)[1][0].mu, np.array([0.38, 0.76]))

    def test_grown_slots_can_start_afresh(self):
        optimizer = jsparse.optim.adagrad(0.1, initial_accumulator=0.5)
        params = [CSR.from_dense(np.eye(3, dtype=np.float32)).dynamic()]
        fresh = optimizer.init(params)
        state = pruning.remap_state(numbered(fresh), [np.array([2, -1, 0])], params, fill=fresh)
        self.assert_equal(state.accumulator[0], [3, 0.5, 1])

    @parameterized.parameters(((3,), ()), ((2, 3), (2, 2)))
    def test_a_stack_takes_a_stack_of_sources(self, stack, block):
        optimizer, values = optax.adagrad(0.1, 0.5), normal(*stack, 4, *block)
        source = np.random.default_rng(0).integers(-1, 4, (*stack, 4))
        fresh = optimizer.init({"w": values})
        state = numbered(fresh)
        moved = jax.jit(pruning.remap_state)(state, {"w": source}, {"w": values}, fill=fresh)
        expected = np.full(values.shape, 0.5)
        for *layer, slot in np.argwhere(source >= 0):
            expected[*layer, slot] = state[0].sum_of_squares["w"][*layer, source[*layer, slot]]
        self.assert_equal(moved[0].sum_of_squares["w"], expected)

    def test_a_stack_of_matrices_is_compacted_under_vmap(self):
        layers = [CSR.from_dense(np.float32(own)).dynamic() for own in ([[1, 5, 3]], [[6, 4, 2]])]
        stack = jax.tree.map(lambda *leaves: np.stack(leaves), *layers)

        @jax.jit
        def prune(stack, state):
            stack, source = jax.vmap(pruning.compact)(stack, stack.values > 2)
            return pruning.remap_state(state, {"w": source}, {"w": stack})

        (moved,) = prune(stack, [{"w": stack}])
        self.assert_equal(jax.vmap(CSR.to_dense)(moved["w"]), [[[0, 5, 3]], [[6, 4, 0]]])

    def test_a_stack_sharded_by_layer_stays_so(self):
        mesh = jax.make_mesh((2,), ("layers",))
        sharding = jax.NamedSharding(mesh, jax.P("layers", None))
        with jax.set_mesh(mesh):
            slots = jax.device_put(np.float32([[1, 2], [3, 4]]), sharding)
            moved = jax.jit(pruning.remap)(slots, np.array([[1, 0], [-1, 0]]))
        self.assert_equal(moved, [[2, 1], [0, 3]])
        self.assertEqual(moved.sharding, sharding)

    def test_state_for_another_stack_is_refused(self):
        source, values = np.zeros((3, 4), int), normal(3, 4)
        for state, message in ((normal(3), "for each slot"), (normal(2, 4), "stack's axes")):
            with self.assertRaisesRegex(ValueError, message):
                pruning.remap_state([{"w": state}], {"w": source}, {"w": values})

    def test_a_traced_source_out_of_range_is_filled(self):
        remap = jax.jit(functools.partial(pruning.remap, fill=True))
        self.assert_equal(remap(np.zeros(3, bool), np.array([3, -2, 0])), [True, True, False])
