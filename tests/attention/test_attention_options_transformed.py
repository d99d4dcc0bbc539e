"""Attention's options under JAX's transformations, against dense attention in float64."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jsparse

from support import attention_options, base
from support.attention_options import Case
from support.matrices import normal
from support.meshes import compile_on, mesh, put

TOLERANCE = 5e-6
EVERYTHING = Case(
    queries=7,
    keys=70,
    dim=3,
    heads=4,
    batch=2,
    causal=True,
    lengths=(70, 60),
    value_dim=2,
    window=(9, 0),
    documents="packed",
    offsets=(61, 30),
    query_lengths=(7, 6),
    mask="bk",
    bias="hqk",
    alibi=True,
    soft_cap=1.5,
    dropout=0.2,
)
CASES = {
    "dense": EVERYTHING,
    "blocks": dataclasses.replace(EVERYTHING, block=(3, 4), mask="blocks", bias="blocks per head"),
    "key_bias": Case(queries=7, keys=9, dim=3, heads=4, batch=2, bias="k"),
    "shared_blocks": Case((3, 4), 7, 9, 3, heads=4, batch=2, bias="blocks"),
}


def dot(xs, ys):
    return sum(map(jnp.vdot, jax.tree.leaves(xs), jax.tree.leaves(ys)))


@pytest.mark.sweep
class DerivativeTest(base.TestCase):
    def prepare(self, name):
        """A case, its arrays and their tangents, and the derivative of its step along those."""
        self.enterContext(jax.enable_x64())
        case, rng = dataclasses.replace(CASES[name], dtype="float64"), np.random.default_rng(7)
        arrays = jax.tree.map(np.nan_to_num, case.arrays)
        tangents = jax.tree.map(lambda x: rng.standard_normal(x.shape), arrays[0]), 0 * arrays[1]
        nudged = jax.tree.map(lambda x, t: x + 1e-30j * t, arrays, tangents)
        out, _, gradients = jax.tree.map(lambda x: x.imag * 1e30, case.expected(*nudged))
        return case, arrays, tangents, out, gradients

    @parameterized.parameters(*CASES)
    def test_forward_mode_and_forward_over_reverse(self, name):
        case, arrays, tangents, *expected = self.prepare(name)
        out, log_sum, gradients = jax.jit(lambda *xs: jax.jvp(case.step, xs, tangents)[1])(*arrays)
        self.assert_close((out, gradients), expected, 1e-12)
        self.assertFalse(log_sum.any())

    @parameterized.product(inner=("reverse", "forward"), name=("key_bias", "dense", "blocks"))
    def test_reverse_over(self, inner, name):
        case, (inputs, dout), (tangents, _), _, expected = self.prepare(name)

        def slope(inputs):
            if inner == "reverse":
                return dot(case.step(inputs, dout)[2], tangents)
            return dot(jax.jvp(case.attend, [inputs], [tangents])[1][0], dout)

        self.assert_close(jax.jit(jax.grad(slope))(inputs), expected, 1e-12)

    @parameterized.parameters("key_bias", "dense")
    def test_the_gradient_transposes_back(self, name):
        case, (inputs, dout), (tangents, _), expected, _ = self.prepare(name)

        @jax.jit
        def tangent(inputs):
            _, pull_back, _ = jax.vjp(case.attend, inputs, has_aux=True)
            return jax.linear_transpose(pull_back, dout)((tangents,))[0]

        self.assert_close(tangent(inputs), expected, 1e-12)


class ReverseModeTest(base.TestCase):
    @parameterized.parameters(*CASES)
    def test_is_one_call_of_each_fused_kernel(self, name):
        text = jax.jit(CASES[name].step).lower(*CASES[name].arrays).as_text()
        calls = re.findall(r"custom_call @jsparse_(\w+)", text)
        self.assertEqual(calls, ["attention_v2", "attention_gradient_v2"])

    def test_options_take_no_more_memory_than_their_gradients(self):
        x, ids = jax.ShapeDtypeStruct((2, 4096, 2, 16), "f"), jax.ShapeDtypeStruct((2, 4096), "i")

        def loss(q, key_bias, slopes, ids):
            options = {"dropout_rate": 0.1, "dropout_key": jax.random.key(0), "segment_ids": ids}
            return jsparse.attention(q, q, q, bias=key_bias, alibi_slopes=slopes, **options).sum()

        program = (
            jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, normal(4096), normal(2), ids).compile()
        )
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 6 * x.size * 4)

    def test_export_with_a_symbolic_batch_and_cache(self):
        def step(q, k, offset, bias):
            options = {"is_causal": True, "local_window_size": k.shape[1] // 4, "q_offset": offset}
            out, pull_back = jax.vjp(
                lambda *xs: jsparse.attention(*xs[:3], bias=xs[3], **options), q, k, k, bias
            )
            return out, pull_back(out)

        arguments = normal(3, 2, 1, 4), normal(3, 20, 1, 4), np.int32([0, 9, 18]), normal(2, 20)
        shapes = jax.export.symbolic_args_specs(arguments, ("b, ...", "b, n, ...", "b", "_, n"))
        export = jax.export.export(jax.jit(step), disabled_checks=jsparse.disabled_export_checks())
        self.assert_close(export(*shapes).call(*arguments), jax.jit(step)(*arguments))


class BatchingTest(base.TestCase):
    @parameterized.parameters("dense", "blocks", "shared_blocks")
    def test_gradient_of_vmap_over_the_sequences(self, name):
        case = dataclasses.replace(CASES[name], dropout=0, mask=None)
        inputs, dout = case.arrays
        axes = {name: 0 if name in "qkv" else None for name in inputs}

        def step(inputs):
            each = jax.vmap(lambda x, options: case.attend(x, **options), (axes, 0))
            out, pull_back, log_sum = jax.vjp(
                lambda x: each(x, case.per_sequence), inputs, has_aux=True
            )
            return out, log_sum, *pull_back(dout)

        attention_options.check(self, case, jax.jit(step)(inputs), TOLERANCE)

    @parameterized.parameters("q", "bias", "slopes", "mask", "dropout_key")
    @pytest.mark.sweep(stride=2)
    def test_vmap_of_the_gradient_over_one_argument(self, name):
        (inputs, dout), case = jax.tree.map(np.nan_to_num, EVERYTHING.arrays), EVERYTHING
        stack = {
            "mask": np.stack([case.mask_values, ~case.mask_values]),
            "dropout_key": jax.random.split(jax.random.key(1)),
        }.get(name)
        stack = np.stack([inputs[name], 2 * inputs[name]]) if stack is None else stack

        def step(x):
            if name in inputs:
                return case.step(inputs | {name: x}, dout)[::2]
            return case.step(inputs, dout, **{name: x})[::2]

        expected = jax.tree.map(lambda *xs: np.stack(xs), *map(jax.jit(step), stack))
        self.assert_close(jax.jit(jax.vmap(step))(stack), expected)

    def test_a_bias_that_skips_a_batch_axis(self):
        q, bias = normal(2, 3, 2, 5, 1, 4), normal(2, 1, 2, 1, 5, 5)

        def gradients(attend):
            return jax.jit(jax.vmap(jax.grad(lambda *xs: jnp.sin(attend(*xs)).sum(), (0, 1))))(
                q, bias
            )

        def dense(q, bias):
            flat = [x.reshape(6, *x.shape[2:]) for x in (q, q, q, bias.repeat(3, 0))]
            return jax.nn.dot_product_attention(*flat)

        actual = gradients(lambda q, bias: jsparse.attention(q, q, q, bias=bias))
        self.assert_close(actual, gradients(dense), TOLERANCE)

    def test_a_bias_that_no_sequence_shares(self):
        attend = jax.vmap(lambda q, bias: jsparse.attention(q, q, q, bias=bias), (0, None))
        gradient = jax.grad(lambda bias: attend(normal(0, 5, 1, 2), bias).sum())(normal(5, 5))
        self.assert_equal(gradient, np.zeros((5, 5)))


@pytest.mark.sweep(stride=3)
class ShardingTest(base.TestCase):
    def placed(self, case, devices):
        (inputs, dout), options = case.arrays, case.per_sequence
        specs = dict.fromkeys("qkv", ("x", None, "y"))
        inputs = {name: put(x, devices, *specs.get(name, ())) for name, x in inputs.items()}
        return inputs, put(dout, devices, "x", None, "y"), put(options, devices, "x")

    @parameterized.product(kinds=("ee", "aa"), name=list(CASES))
    def test_batch_and_heads(self, kinds, name):
        case, devices = CASES[name], mesh(kinds)
        arguments = self.placed(case, devices)
        program = compile_on(devices, lambda *xs: case.step(*xs[:2], **xs[2]), *arguments)
        attention_options.check(self, case, program(*arguments), TOLERANCE)
        for op in ("attention", "attention_gradient"):
            self.assertEqual([shape[:3] for shape in program.kernels(op)], [(1, 7, 2)])

    @parameterized.parameters("ee", "aa")
    def test_second_order(self, kinds):
        case, devices = EVERYTHING, mesh(kinds)

        def second(inputs, dout, options):
            inputs, dout = jax.tree.map(jnp.nan_to_num, (inputs, dout))
            return jax.jvp(lambda x: case.step(x, dout, **options)[::2], [inputs], [inputs])[1]

        arguments = self.placed(case, devices)
        expected = jax.jit(second)(*case.arrays, case.per_sequence)
        self.assert_close(compile_on(devices, second, *arguments)(*arguments), expected, 2e-5)

    def test_shard_map_sums_the_gradients_of_what_is_shared(self):
        case, devices = dataclasses.replace(EVERYTHING, dropout=0, mask=None), mesh("ee")
        inputs, dout = case.arrays
        specs = {name: jax.P("x") if name in "qkv" else jax.P() for name in inputs}
        attend = jax.shard_map(
            lambda x, options: case.attend(x, **options),
            in_specs=(specs, jax.P("x")),
            out_specs=jax.P("x"),
        )

        def step(inputs, dout, options):
            out, pull_back, log_sum = jax.vjp(lambda x: attend(x, options), inputs, has_aux=True)
            return out, log_sum, *pull_back(dout)

        inputs = {name: put(x, devices, *specs[name]) for name, x in inputs.items()}
        arguments = inputs, *put((dout, case.per_sequence), devices, "x")
        attention_options.check(
            self, case, compile_on(devices, step, *arguments)(*arguments), TOLERANCE
        )
