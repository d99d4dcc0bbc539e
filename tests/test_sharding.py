"""Gradients under `shard_map`, and types under explicit meshes, on four host devices."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jsparse

from support import base
from support.matrices import Sample, normal

BACKENDS = ("native", "portable")


def mesh(kind, shape=(4,), names=("data",)):
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu")[:4])


def step(function, dy, *inputs):
    y, pull_back = jax.vjp(function, *inputs)
    return y, *pull_back(dy)


class ShardingTest(base.TestCase):
    def setUp(self):
        super().setUp()
        self.sample = Sample((2, 3))
        self.x, self.dy = normal(12, 8), normal(12, 15)
        dense, x = self.sample.dense(), self.x.astype(float)
        self.expected = x @ dense, self.sample.sample(x.T @ self.dy), self.dy @ dense.T

    @parameterized.product(backend=BACKENDS, check_vma=(True, False))
    def test_shard_map_sums_the_gradient_of_a_replicated_matrix(self, backend, check_vma):
        product = jax.shard_map(
            lambda A, x: x @ A,
            mesh=mesh(AxisType.Auto),
            in_specs=(P(), P("data")),
            out_specs=P("data"),
            check_vma=check_vma,
        )
        with jsparse.backend(backend):
            actual = jax.jit(step, static_argnums=0)(product, self.dy, self.sample.sparse(), self.x)
        self.assert_close(actual, self.expected)

    def test_shard_map_over_heads_and_batch(self):
        sample = self.sample

        def attend(head, x):
            scores = jsparse.sddmm(head[0], x.T @ x @ np.ones((8, 15)), sample.pattern)
            return (x @ scores)[None]

        def dense_attend(head, x):
            return x @ sample.dense(sample.sample(head @ (x.T @ x @ np.ones((8, 15)))))

        sharded = jax.shard_map(
            attend,
            mesh=mesh(AxisType.Auto, (2, 2), ("heads", "data")),
            in_specs=(P("heads"), P("data")),
            out_specs=P("heads", "data"),
        )

        def looped(heads, x):
            return jnp.stack(
                [jnp.vstack([dense_attend(h, s) for s in (x[:6], x[6:])]) for h in heads]
            )

        run, inputs = jax.jit(step, static_argnums=0), (normal(2, 12, 15), normal(2, 8, 8), self.x)
        self.assert_close(run(sharded, *inputs), run(looped, *inputs))

    def test_shard_map_with_a_pattern_per_device(self):
        rng = np.random.default_rng(0)
        rows, cols, values = (
            rng.integers(3, size=(4, 6)),
            rng.integers(12, size=(4, 6)),
            normal(4, 6),
        )
        dense = np.zeros((12, 12))
        np.add.at(dense, (rows + 3 * np.arange(4)[:, None], cols), values)
        product = jax.shard_map(
            lambda *coo_and_x: (
                jsparse.CSR.from_coo(*(a[0] for a in coo_and_x[:3]), (3, 12)) @ coo_and_x[3]
            ),
            mesh=mesh(AxisType.Auto),
            in_specs=(P("data"), P("data"), P("data"), P()),
            out_specs=P("data"),
        )
        dy = normal(12, 8, seed=1)
        actual = jax.jit(lambda x: step(lambda x: product(rows, cols, values, x), dy, x))(self.x)
        self.assert_close(actual, (dense @ self.x, dense.T @ dy))

    @parameterized.product(backend=BACKENDS, kind=(AxisType.Explicit, AxisType.Auto))
    def test_sharded_batch_under_jit(self, backend, kind):
        devices = mesh(kind)
        x, dy = jax.device_put((self.x, self.dy), NamedSharding(devices, P("data")))
        with jax.set_mesh(devices), jsparse.backend(backend):
            y, dA, dx = jax.jit(lambda *xs: step(lambda A, x: x @ A, *xs))(
                dy, self.sample.sparse(), x
            )
        self.assert_close((y, dA, dx), self.expected)
        if kind == AxisType.Explicit:
            specs = [jax.typeof(array).sharding.spec for array in (y, dA.values, dx)]
            self.assertEqual(specs, [P("data", None), P(None, None, None), P("data", None)])

    def test_explicit_types_keep_batch_and_width_axes(self):
        devices = mesh(AxisType.Explicit, (2, 2), ("data", "model"))
        sharding = NamedSharding(devices, P("data", None, "model"))
        x = jax.ShapeDtypeStruct((4, 15, 6), np.float32, sharding=sharding)
        A, types = self.sample.sparse(), []

        def record(x):
            per_example = jax.vmap(jax.grad(lambda A, x: (A @ x).sum()), (None, 0))(A, x)
            types.extend(jax.typeof(array).sharding.spec for array in (A @ x, per_example.values))

        with jax.set_mesh(devices):
            jax.jit(record).trace(x)
        self.assertEqual(types, [P("data", None, "model"), P("data", None, None, None)])

    def test_results_stay_on_the_operands_device(self):
        device = jax.devices("cpu")[2]
        y = jax.device_put(self.x, device) @ self.sample.sparse()
        self.assertEqual(y.devices(), {device})
        self.assert_close(y, self.expected[0])
