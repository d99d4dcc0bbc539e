"""Puts each of our Flax layers, and `nnx.Linear` beside them, through what Flax users do."""

import copy
import pickle
import tempfile
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from absl.testing import parameterized
from flax import nnx

import jsparse
from jsparse.nnx import EmbeddingBag, SparseLinear, TTEmbeddingBag, finalize, prune

from support import base
from support.matrices import normal

SIZE = 8
MASK = (
    np.eye(SIZE, dtype=bool) | np.eye(SIZE, k=3, dtype=bool)[::-1] | np.eye(SIZE, k=-5, dtype=bool)
)
X, IDS = normal(3, SIZE), np.array([[1, 5], [0, -1], [4, 4]])
BAGS = EmbeddingBag, TTEmbeddingBag


def linear(rngs, **options):
    return nnx.Linear(SIZE, SIZE, bias_init=nnx.initializers.normal(), rngs=rngs, **options)


def pruned(rngs, final=False, **options):
    prune(layer := linear(rngs, **options), 0.5)
    if final:
        finalize(layer)
    return layer


def on_mask(mask, block=(1, 1), dynamic=False):
    pattern = jsparse.Pattern.from_mask(mask, block)
    pattern = pattern.dynamic(40) if dynamic else pattern
    return lambda rngs, **options: SparseLinear(pattern, rngs=rngs, **options)


def from_matrix(rngs):
    pattern = jsparse.Pattern.from_mask(MASK)
    values = jsparse.init.variance_scaling(rngs.params(), pattern)
    return SparseLinear.from_matrix(jsparse.CSR(values, pattern), jnp.ones(SIZE))


LAYERS = {
    "static": on_mask(MASK),
    "tensor_train": lambda rngs: TTEmbeddingBag(9, SIZE, [2], rngs=rngs),
    "from_linear": lambda rngs, **options: SparseLinear.from_linear(linear(rngs, **options), 0.5),
    "pruned": pruned,
    "flax": linear,
    "blocks": on_mask(MASK[:4, :4], (2, 2)),
    "dynamic": on_mask(MASK, dynamic=True),
    "from_matrix": from_matrix,
    "finalized": lambda rngs, **options: pruned(rngs, final=True, **options),
    "bag": lambda rngs: EmbeddingBag(9, SIZE, rngs=rngs),
}
# These need real weights to find their static patterns.
NOT_ABSTRACT = {"finalized"}
NOT_MAPPED = NOT_ABSTRACT | {"from_linear"}
OPTIMIZERS = {
    "adam": optax.adam(0.1),
    "chain": optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1), optax.ema(0.5)),
    "accumulating": optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 2),
}


def each_layer(leave_out=()):
    """`make test` runs the first four, which differ the most."""

    def decorate(test):
        cases = [(name, name) for name in LAYERS if name not in leave_out]
        return parameterized.named_parameters(cases)(pytest.mark.sweep(first=4)(test))

    return decorate


def build(name, seed=0):
    return LAYERS[name](nnx.Rngs(seed))


def apply(layer, x=X):
    return x + layer(IDS) if isinstance(layer, BAGS) else layer(x)


def loss(layer):
    return (jnp.sin(apply(layer)) ** 2).sum()


def step(layer, optimizer):
    optimizer.update(layer, nnx.grad(loss)(layer))


jitted_step = nnx.jit(step, donate_argnums=(0, 1))
jitted_apply = nnx.jit(apply)


def dense_twin(layer):
    """The layer's parameters as NumPy arrays, and its function of them in plain JAX code."""
    if isinstance(layer, TTEmbeddingBag):
        arrays = layer.embedding.get_value().cores
    else:
        arrays = jax.tree.leaves(nnx.state(layer, nnx.Param))
    if isinstance(layer, SparseLinear):
        basis = jax.vmap(lambda values: layer.matrix.with_values(values).to_dense())
        values = layer.matrix.values
        basis = np.asarray(basis(jnp.eye(values.size).reshape(-1, *values.shape)))
    kind = type(layer)

    def function(arrays):
        if kind is SparseLinear:
            return X @ jnp.tensordot(arrays[1].ravel(), basis, 1) + arrays[0][None]
        if kind is nnx.Linear:
            return X @ arrays[1] + arrays[0][None]
        table = arrays[0]
        if kind is TTEmbeddingBag:
            table = jnp.einsum("iajr,krlb->ikjl", *arrays).reshape(-1, SIZE)
        return X + (table[IDS] * (IDS >= 0)[..., None]).sum(1)

    return list(map(np.array, arrays)), function


def reference_output(layer, tx, steps):
    arrays, function = dense_twin(layer)

    @jax.jit
    def step(arrays, state):
        grads = jax.grad(lambda arrays: (jnp.sin(function(arrays)) ** 2).sum())(arrays)
        updates, state = tx.update(grads, state, arrays)
        return optax.apply_updates(arrays, updates), state

    state = tx.init(arrays)
    for _ in range(steps):
        arrays, state = step(arrays, state)
    return function(arrays)


class TrainingTest(base.TestCase):
    @each_layer()
    def test_each_parameter_is_one_array(self, name):
        for _, variable in nnx.to_flat_state(nnx.state(build(name))):
            self.assertIsInstance(variable.get_value(), jax.Array)

    @parameterized.product(optimizer=list(OPTIMIZERS), name=list(LAYERS))
    @pytest.mark.sweep(first=4)
    def test_steps_match_the_dense_twin(self, optimizer, name):
        layer, tx = build(name), OPTIMIZERS[optimizer]
        expected = reference_output(layer, tx, 4)
        optimizer, traces = nnx.Optimizer(layer, tx, wrt=nnx.Param), []

        @nnx.jit(donate_argnums=(0, 1))
        def counted(layer, optimizer):
            traces.append(None)
            step(layer, optimizer)

        for _ in range(4):
            counted(layer, optimizer)
        self.assert_close(jitted_apply(layer), expected, 2e-5)
        self.assertLen(traces, 1)

    @each_layer()
    @pytest.mark.slow
    def test_steps_without_jit_in_plain_jit_and_in_a_loop(self, name):
        layer, tx = build(name), OPTIMIZERS["adam"]
        expected = reference_output(layer, tx, 6)
        run = layer, nnx.Optimizer(layer, tx, wrt=nnx.Param)

        def returning(run):
            step(*run)
            return run

        for function in (returning, returning, *[jax.jit(returning)] * 2):
            run = function(run)
        run = nnx.fori_loop(0, 2, lambda _, run: returning(run), run)
        self.assert_close(apply(run[0]), expected, 2e-5)

    @each_layer()
    @pytest.mark.slow
    def test_remat(self, name):
        layer = build(name)
        self.assert_close(nnx.jit(nnx.grad(nnx.remat(loss)))(layer), nnx.grad(loss)(layer))

    @each_layer(NOT_MAPPED)
    @pytest.mark.slow
    def test_stack_is_mapped_scanned_and_trained(self, name):
        keys, tx = jax.random.split(jax.random.key(0), 3), OPTIMIZERS["adam"]
        stack = nnx.vmap(lambda key: build(name, key))(keys)
        members = nnx.List(build(name, key) for key in keys)
        self.assert_close(
            nnx.vmap(lambda layer: apply(layer))(stack), np.stack([apply(own) for own in members])
        )

        def scanned(stack):
            return nnx.scan(lambda x, layer: apply(layer, x), out_axes=nnx.Carry)(X, stack)

        def unrolled(members):
            return apply(members[2], apply(members[1], apply(members[0])))

        for model, function in ((stack, scanned), (members, unrolled)):
            optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
            gradient = nnx.jit(nnx.grad(lambda model: jnp.sin(function(model)).sum()))  # noqa: B023
            for _ in range(2):
                optimizer.update(model, gradient(model))
        self.assert_close(scanned(stack), unrolled(members), 1e-4)

    @each_layer(["bag"])  # a Table is in a collection of its own
    @pytest.mark.slow
    def test_as_a_linen_module(self, name):
        model = nnx.bridge.to_linen(lambda rngs: nnx.Sequential(lambda x: x, LAYERS[name](rngs)))
        inputs = IDS if name == "tensor_train" else X
        variables = model.init(jax.random.key(0), inputs)
        doubled = variables | {"params": jax.tree.map(lambda x: 2 * x, variables["params"])}
        factor = 4 if name == "tensor_train" else 2
        self.assert_close(model.apply(doubled, inputs), factor * model.apply(variables, inputs))


def through_orbax(tree, like):
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder, "saved"), tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(Path(folder, "saved"), like)


def by_orbax(saved, fresh):
    nnx.update(fresh, through_orbax(nnx.state(saved), nnx.state(fresh)))
    return fresh


def by_orbax_and_merge(saved, fresh):
    graphdef, state = nnx.split(fresh)
    return nnx.merge(graphdef, through_orbax(nnx.state(saved), state))


def replaced(fresh, pure):
    graphdef, state = nnx.split(fresh)
    nnx.replace_by_pure_dict(state, pure)
    return nnx.merge(graphdef, state)


def pure(tree):
    return nnx.to_pure_dict(nnx.state(tree))


def by_pure_dict_in_orbax(saved, fresh):
    return replaced(fresh, through_orbax(pure(saved), None))


def by_msgpack(saved, fresh):
    data = flax.serialization.to_bytes(pure(saved))
    return replaced(fresh, flax.serialization.msgpack_restore(data))


def by_bytes_and_update(saved, fresh):
    data = flax.serialization.to_bytes(pure(saved))
    nnx.update(fresh, flax.serialization.from_bytes(pure(fresh), data))
    return fresh


def by_merging_a_pure_dict(saved, fresh):
    return nnx.merge(nnx.graphdef(fresh), jax.device_get(pure(saved)))


def by_pickled_state(saved, fresh):
    nnx.update(fresh, pickle.loads(pickle.dumps(nnx.state(saved))))
    return fresh


def by_pickled_split(saved, fresh):
    return nnx.merge(*pickle.loads(pickle.dumps(copy.deepcopy(nnx.split(saved)))))


WAYS = {
    way.__name__: way
    for way in (
        *(by_orbax, by_msgpack, by_orbax_and_merge, by_pure_dict_in_orbax, by_bytes_and_update),
        *(by_merging_a_pure_dict, by_pickled_state, by_pickled_split),
    )
}


class CheckpointTest(base.TestCase):
    @parameterized.product(way=list(WAYS), name=list(LAYERS))
    @pytest.mark.sweep(first=4)
    def test_training_resumes_in_a_layer_with_other_weights(self, way, name):
        def run(seed):
            layer = build(name, seed)
            optimizer = nnx.Optimizer(layer, OPTIMIZERS["adam"], wrt=nnx.Param)
            jitted_step(layer, optimizer)  # so that a program for the wrong pattern is compiled
            return layer, optimizer

        (saved, saved_optimizer), (fresh, fresh_optimizer) = run(0), run(1)
        layer = WAYS[way](saved, fresh)
        optimizer = fresh_optimizer
        if way != "by_pickled_split":  # optax's functions cannot be pickled
            optimizer = WAYS[way](saved_optimizer, fresh_optimizer)
        self.assert_equal(apply(layer), apply(saved))
        self.assertEqual(jax.tree.structure(layer), jax.tree.structure(saved))
        if way != "by_pickled_split":
            layer, optimizer = jax.tree.map(jnp.array, (layer, optimizer))
            for _ in range(2):
                jitted_step(layer, optimizer)
                jitted_step(saved, saved_optimizer)
        self.assert_equal(jitted_apply(layer), jitted_apply(saved))

    @parameterized.product(way=list(WAYS)[:-1], name=[n for n in LAYERS if n not in NOT_ABSTRACT])
    @pytest.mark.sweep(first=4)
    def test_abstract_layer_is_filled(self, way, name):
        saved = build(name)
        layer = WAYS[way](saved, nnx.eval_shape(lambda: build(name, 1)))
        self.assert_equal(jitted_apply(layer), jitted_apply(saved))


class MeshTest(base.TestCase):
    def mesh(self, kind=jax.sharding.AxisType.Auto):
        return jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)

    @each_layer(NOT_ABSTRACT)
    @pytest.mark.slow
    def test_abstract_model_and_optimizer_are_restored(self, name):
        def create(seed=1):
            layer = build(name, seed)
            return layer, nnx.Optimizer(layer, OPTIMIZERS["adam"], wrt=nnx.Param)

        saved, mesh = create(0), self.mesh()
        jitted_step(*saved)
        graphdef, abstract = nnx.get_abstract_model(create, mesh)
        shapes = jax.tree.map(np.shape, (abstract, nnx.state(saved)))
        self.assertEqual(*map(jax.tree.leaves, shapes))
        with jax.set_mesh(mesh):
            in_mesh = nnx.state(nnx.eval_shape(create))
            self.assertEqual(jax.tree.structure(in_mesh), jax.tree.structure(abstract))
        layer, optimizer = nnx.merge(graphdef, through_orbax(nnx.state(saved), abstract))
        for leaf in jax.tree.leaves(layer):
            self.assertEqual(leaf.sharding.mesh, mesh)
        jitted_step(*saved)
        with jax.set_mesh(mesh):
            jitted_step(layer, optimizer)
            result = jitted_apply(layer)
        self.assert_close(result, apply(saved[0]))

    @parameterized.product(
        name=("static", "from_linear", "pruned", "flax", "blocks", "dynamic", "finalized"),
        kind=(jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit),
    )
    @pytest.mark.slow
    def test_sharding_for_a_dense_kernel(self, name, kind):
        init = nnx.initializers.lecun_normal()
        expected = reference_output(LAYERS[name](nnx.Rngs(0), kernel_init=init), optax.adam(0.1), 2)
        with jax.set_mesh(mesh := self.mesh(kind)):
            layer = LAYERS[name](
                nnx.Rngs(0), kernel_init=nnx.with_partitioning(init, (None, "model"))
            )
            self.assertEqual(layer.kernel[...].sharding.mesh, mesh)
            state = nnx.state(layer)
            nnx.update(layer, jax.device_put(state, nnx.get_named_sharding(state, mesh)))
            optimizer = nnx.Optimizer(layer, optax.adam(0.1), wrt=nnx.Param)
            for _ in range(2):
                jitted_step(layer, optimizer)
            self.assert_close(jitted_apply(layer), expected, 2e-5)

    @parameterized.parameters(False, True)
    @pytest.mark.slow
    def test_sharding_for_the_values(self, dynamic):
        init = nnx.with_partitioning(jsparse.init.variance_scaling, ("model",))
        mask = np.eye(SIZE) + np.eye(SIZE)[::-1]
        expected = reference_output(on_mask(mask, dynamic=dynamic)(nnx.Rngs(0)), optax.adam(0.1), 2)
        with jax.set_mesh(self.mesh()):
            layer = on_mask(mask, dynamic=dynamic)(nnx.Rngs(0), kernel_init=init)
            optimizer = nnx.Optimizer(layer, optax.adam(0.1), wrt=nnx.Param)
            for variable in (layer.kernel, optimizer.opt_state[0].mu["kernel"]):
                self.assertEqual(variable[...].sharding.spec, jax.P("model"))
            for _ in range(2):
                jitted_step(layer, optimizer)
            self.assert_close(jitted_apply(layer), expected, 2e-5)
