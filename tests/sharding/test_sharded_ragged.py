"""ragged_dot with its rows, its experts or their features sharded, on four host devices."""

import jax
import numpy as np
import pytest
from absl.testing import parameterized

from jsparse import ragged_dot

from support import base
from support.matrices import normal, with_gradients
from support.meshes import compile_on, mesh, put
from support.ragged import Problem, expected

PROBLEM = Problem((5, 0, 17, 2, 0, 0, 9, 1), 40, 8, 12)
SIZES = np.int32(PROBLEM.sizes)
# The specs of lhs and rhs, and one device's shapes of the product and the weights' gradient.
LAYOUTS = {
    "rows": (("x",), (), (10, 12), (8, 8, 12)),
    "experts": ((), ("x",), (40, 12), (2, 8, 12)),
    "columns": ((), (None, None, "x"), (40, 3), (8, 8, 3)),
    "depth": ((None, "x"), (None, "x"), (40, 12), (8, 2, 12)),
    "rows_and_experts": (("x",), ("x",), (40, 12), (2, 8, 12)),
}


def step(product, lhs, rhs, dy, sizes):
    y, pull_back = jax.vjp(lambda *xs: product(*xs, sizes), lhs, rhs)
    return y, *pull_back(y * 0 + dy)


@pytest.mark.sweep(stride=4)
class ShardedRaggedTest(base.TestCase):
    @parameterized.product(layout=list(LAYOUTS), kinds=("e", "a"))
    def test_each_device_does_its_part(self, layout, kinds):
        (lhs, rhs, dy), devices = PROBLEM.arrays(), mesh(kinds)
        lhs_spec, rhs_spec, product, gradient = LAYOUTS[layout]
        arguments = put(lhs, devices, *lhs_spec), put(rhs, devices, *rhs_spec), dy, SIZES
        shardings = {"out_shardings": (None, *(x.sharding for x in arguments[:2]))}
        program = compile_on(devices, lambda *xs: step(ragged_dot, *xs), *arguments, **shardings)
        self.assert_close(program(*arguments), expected(lhs, rhs, dy, SIZES))
        self.assertIn(product, program.kernels("ragged_dot"))
        self.assertEqual(program.kernels("ragged_outer"), [gradient])

    @parameterized.parameters("e", "a")
    def test_a_sharded_batch_sums_the_weights_gradient_once(self, kinds):
        lhs, rhs, dy, devices = normal(4, 40, 8), normal(8, 8, 12), normal(4, 40, 12), mesh(kinds)
        sizes = np.stack([np.roll(SIZES, shift) for shift in range(4)])
        arguments = put(lhs, devices, "x"), put(rhs, devices), *put((dy, sizes), devices, "x")
        product = jax.vmap(ragged_dot, (0, None, 0))
        program = compile_on(devices, lambda *xs: step(product, *xs), *arguments)
        y, dlhs, drhs = map(np.stack, zip(*map(expected, lhs, [rhs] * 4, dy, sizes), strict=True))
        self.assert_close(program(*arguments), (y, dlhs, drhs.sum(0)))
        self.assertEqual([np.prod(s) for s in program.collectives.pop("all-reduce")], [rhs.size])
        self.assertEqual(list(program.collectives), ["all-reduce"])

    def test_experts_under_shard_map(self):
        (lhs, rhs, dy), devices = PROBLEM.arrays(), mesh("e")

        @jax.shard_map(in_specs=(jax.P(), jax.P("x")), out_specs=jax.P())
        def product(lhs, own):
            first = jax.lax.axis_index("x") * len(own)
            return jax.lax.psum(ragged_dot(lhs, own, SIZES, group_offset=first), "x")

        arguments = put(dy, devices), put(lhs, devices), put(rhs, devices, "x")
        program = compile_on(devices, lambda *xs: with_gradients(product, *xs), *arguments)
        self.assert_close(program(*arguments), expected(lhs, rhs, dy, SIZES))

    @parameterized.parameters("e", "a")
    def test_vmap_over_sharded_experts_and_their_offsets(self, kinds):
        (lhs, rhs, dy), devices = PROBLEM.arrays(), mesh(kinds)
        part = jax.vmap(lambda own, first: ragged_dot(lhs, own, SIZES, group_offset=first))
        with jax.set_mesh(devices):
            parts = jax.jit(part)(
                *put((rhs.reshape(4, 2, 8, 12), np.arange(0, 8, 2)), devices, "x")
            )
        self.assert_close(np.asarray(parts).sum(0), expected(lhs, rhs, dy, SIZES)[0])

    def test_out_sharding(self):
        (lhs, rhs, dy), devices = PROBLEM.arrays(), mesh("e")
        with jax.set_mesh(devices):
            y = ragged_dot(lhs, put(rhs, devices, "x"), SIZES, out_sharding=jax.P("x"))
        self.assertEqual(y.sharding.shard_shape(y.shape), (10, 12))
        self.assert_close(y, expected(lhs, rhs, dy, SIZES)[0])
