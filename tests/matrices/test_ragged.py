"""ragged_dot, against a loop over the groups in float64, and against JAX's own."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.experimental import checkify

import jsparse
from jsparse import ragged_dot

from support import backends, base
from support.matrices import normal, with_gradients
from support.ragged import Problem, expected

# Of the largest element.
TOLERANCES = {"float64": 1e-14, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}
SMALL = [
    Problem((5, 0, 131, 1), 140, 24, 136),
    Problem((0, 0, 9), 9, 67, 13),
    Problem((2, 3), 5, 1, 1),
]
# More than one block along each axis, on both paths of the CPU's kernel.
LARGE = [
    Problem((300, 3, 0, 8, 9, 530), 900, 530, 250),
    Problem((1, 2, 40), 43, 37, 1101),
    Problem((0,), 3, 8, 8),
]


class KernelTest(base.TestCase):
    def check(self, problem, dtype, tolerance=None, **options):
        with self.subTest(repr(problem)), jax.enable_x64():
            lhs, rhs, dy = problem.arrays(dtype)

            @jax.jit
            def step(lhs, rhs, dy, sizes):
                product = functools.partial(ragged_dot, group_sizes=sizes, **options)
                return with_gradients(product, dy, lhs, rhs)

            result_dtype = options.get("preferred_element_type", dtype)
            actual = step(lhs, rhs, dy.astype(result_dtype), np.int32(problem.sizes))
            self.assertEqual([x.dtype for x in actual], [result_dtype, dtype, dtype])
            exact = expected(lhs, rhs, dy, problem.sizes)
            self.assert_close(actual, exact, tolerance or TOLERANCES[dtype])
            self.assertFalse(np.asarray(actual[2])[np.equal(problem.sizes, 0)].any())
            return actual[0], exact[0]

    @backends.on_each(dtype=TOLERANCES, quick_on_portable=True)
    def test_product_and_gradients(self, dtype):
        for problem in SMALL + LARGE * (self.backend.max_work > 1e9):
            self.check(problem, dtype)

    @backends.on_each(dtype=["bfloat16", "float16"])
    def test_a_float32_result_is_not_rounded(self, dtype):
        self.assert_close(*self.check(SMALL[0], dtype, preferred_element_type="float32"))

    @backends.on_each(backends.CUDA)
    def test_tf32(self):
        actual, exact = self.check(SMALL[0], "float32", TOLERANCES["float16"], precision="high")
        with self.assertRaises(AssertionError):
            self.assert_close(actual, exact)

    @backends.on_each(dtype=["bfloat16", "float64"])
    def test_a_batch_that_shares_the_weights(self, dtype):
        sizes = np.int32([[[3, 0, 70], [0, 0, 0]], [[0, 0, 80], [9, 1, 9]]])
        with jax.enable_x64():
            lhs, rhs, dy = (
                normal(*s).astype(dtype) for s in ((2, 80, 9), (3, 9, 8), (2, 2, 80, 8))
            )
            product = jax.vmap(jax.vmap(ragged_dot, (0, None, 0)), (None, None, 0))
            actual = jax.jit(lambda *xs: with_gradients(lambda *own: product(*own, sizes), *xs))(
                dy, lhs, rhs
            )
        each = [expected(lhs[j], rhs, dy[i, j], sizes[i, j]) for i, j in np.ndindex(2, 2)]
        y, dlhs, drhs = (np.reshape(own, (2, 2, *own[0].shape)) for own in zip(*each, strict=True))
        self.assert_close(actual, (y, dlhs.sum(0), drhs.sum((0, 1))), TOLERANCES[dtype])

    @backends.on_each()
    def test_traced_sizes_are_clamped_and_compile_once(self):
        lhs, rhs, dy = normal(20, 3), normal(4, 3, 5), normal(20, 5)
        step = jax.jit(lambda n: with_gradients(lambda *xs: ragged_dot(*xs, n), dy, lhs, rhs))
        most = 2**31 - 1
        cases = {
            (5, -3, 6, 0): (5, 0, 6, 0),
            (5, 30, 6, 1): (5, 15, 0, 0),
            (2, most, most, 4): (2, 18, 0, 0),
            (-most - 1, 0, 0, 20): (0, 0, 0, 20),
        }
        for given, meant in cases.items():
            self.assert_close(step(np.int32(given)), expected(lhs, rhs, dy, meant))
        self.assertEqual(step._cache_size(), 1)


class DropInTest(base.TestCase):
    def test_has_the_signature_of_jax(self):
        ours, theirs = (inspect.signature(f).parameters for f in (ragged_dot, jax.lax.ragged_dot))
        self.assertEqual(list(ours), list(theirs))

    @parameterized.parameters(
        ("bfloat16", "float32", None),
        ("float32", "float32", "bfloat16"),
        ("int8", "int8", None),
        ("int8", "int8", "int32"),
        ("int8", "float32", None),
        ("int32", "int32", "float32"),
        ("bool", "bool", None),
        ("complex64", "complex64", None),
        ("float8_e4m3fn", "float8_e4m3fn", "float32"),
        ("float16", "bfloat16", None),
        ("float8_e4m3fn", "bfloat16", None),
        ("bfloat16", "int4", None),
        ("int4", "int4", "int32"),
    )
    @pytest.mark.sweep(stride=3)
    def test_dtypes(self, left, right, preferred):
        unit = 1 + 1j if left == "complex64" else 1
        lhs, rhs = (
            jnp.asarray(unit * np.round(normal(*shape) * (1 if left == "bool" else 6))).astype(
                dtype
            )
            for shape, dtype in (((150, 3), left), ((3, 3, 5), right))
        )
        actual, exact = (
            product(lhs, rhs, np.uint8([70, 0, 75]), preferred_element_type=preferred)
            for product in (ragged_dot, jax.lax.ragged_dot)
        )
        self.assertEqual(actual.dtype, exact.dtype)
        self.assert_equal(actual, exact)

    def test_a_weak_type_is_not_narrowed(self):
        lhs, rhs = jnp.full((1, 1), 1.001), jnp.ones((1, 1, 1), "bfloat16")
        self.assert_equal(ragged_dot(lhs, rhs, [1]), np.float32([[1.001]]))

    def test_a_scaled_loss_does_not_overflow_float16(self):
        def loss(lhs, rhs, scale):
            return scale * ragged_dot(lhs, rhs, [2], preferred_element_type="float32").sum()

        for value, scale in ((2.0**-10, 2.0**20), (2.0**15, 2.0**-28)):
            operands = jnp.full((2, 2), value, "float16"), jnp.full((1, 2, 2), value, "float16")
            for gradient in jax.grad(loss, (0, 1))(*operands, scale):
                self.assertEqual(set(gradient.ravel().tolist()), {2 * value * scale})

    def test_export_with_symbolic_groups(self):
        product = jax.jit(functools.partial(ragged_dot, group_offset=1))
        arguments = normal(6, 3), normal(2, 3, 4), np.int32([1, 2, 3])
        shapes = jax.export.symbolic_args_specs(arguments, ("m, k", "g, k, n", "h"))
        export = jax.export.export(product, disabled_checks=jsparse.disabled_export_checks())
        self.assert_close(export(*shapes).call(*arguments), product(*arguments))

    def test_precisions_of_jax(self):
        arguments = normal(4, 3), normal(2, 3, 5), [1, 3]
        presets = jax.lax.DotAlgorithmPreset
        for given, meant in (
            (("highest", "default"), "HIGHEST"),
            (presets.TF32_TF32_F32, "HIGH"),
            (presets.F32_F32_F32, "HIGHEST"),
            ("TF32_TF32_F32", "HIGH"),
            (jax.lax.DotAlgorithm(np.float32, np.float32, np.float32), "HIGHEST"),
        ):
            program = jax.make_jaxpr(functools.partial(ragged_dot, *arguments, precision=given))()
            self.assertRegex(str(program), rf"precision=(Precision\.)?{meant}\b")

    @parameterized.parameters((0, 2, 3, 4), (5, 0, 3, 4), (5, 2, 0, 4), (5, 2, 3, 0))
    def test_empty_sizes(self, rows, groups, k, n):
        lhs, rhs, dy = normal(rows, k), normal(groups, k, n), normal(rows, n)
        sizes = np.full(groups, rows // 2)
        actual = jax.jit(lambda *xs: with_gradients(lambda *own: ragged_dot(*own, sizes), *xs))(
            dy, lhs, rhs
        )
        self.assert_close(actual, (0 * dy, 0 * lhs, 0 * rhs))

    def test_group_offset_gives_those_groups_rows(self):
        lhs, rhs, dy, sizes = normal(20, 3), normal(2, 3, 5), normal(20, 5), np.int32([4, 0, 7, 6])
        step = jax.jit(
            lambda first: with_gradients(
                lambda *xs: ragged_dot(*xs, sizes, group_offset=first), dy, lhs, rhs
            )
        )
        for first in range(-2, 5):  # a traced one may name groups that do not exist
            every = np.zeros((8, 3, 5))
            every[first + 2 : first + 4] = rhs
            y, dlhs, devery = expected(lhs, every, dy, [0, 0, *sizes, 0, 0])
            self.assert_close(step(np.int32([first])), (y, dlhs, devery[first + 2 : first + 4]))

    def test_errors(self):
        cases = [
            (ValueError, r"group_sizes\[1\] is -1", {"group_sizes": [3, -1]}),
            (ValueError, "add up to 6, but lhs has only 5", {"group_sizes": [3, 3]}),
            (ValueError, r"group_sizes\[0\] is 4294967297", {"group_sizes": [2**32 + 1, 0]}),
            (ValueError, "3 group_sizes for the 2 .* group_offset", {"group_sizes": [1, 1, 1]}),
            (ValueError, "2 groups from group 1 on", {"group_offset": 1}),
            (TypeError, "must be integers", {"group_sizes": [1.0, 2.0]}),
            (ValueError, "use jax.vmap", {"lhs": normal(2, 5, 3)}),
            (
                ValueError,
                r"got float32\[5, 3\] and float32\[2, 4, 3\]\.$",
                {"rhs": normal(2, 4, 3)},
            ),
        ]
        valid = {"lhs": normal(5, 3), "rhs": normal(2, 3, 4), "group_sizes": [2, 3]}
        for error, message, wrong in cases:
            with self.subTest(message), self.assertRaisesRegex(error, f"ragged_dot: .*{message}"):
                ragged_dot(**valid | wrong)

    def test_checkify_reports_traced_sizes(self):
        product = functools.partial(ragged_dot, normal(5, 3), normal(2, 3, 4))
        checked = jax.jit(checkify.checkify(product, checkify.index_checks))
        errors = [checked(np.int32(sizes))[0].get() for sizes in ([2, 3], [3, 3], [-1, 3])]
        self.assertEqual([error is not None for error in errors], [False, True, True])


class TransformationTest(base.TestCase):
    sizes = np.int32([3, 0, 5])

    def compare(self, transform, *shapes):
        def dense(lhs, rhs, sizes):
            group = (jnp.arange(len(lhs))[:, None] >= jnp.cumsum(sizes)[None]).sum(1)
            return jnp.einsum("mk,mg,gkn->mn", lhs, jax.nn.one_hot(group, len(rhs)), rhs)

        with jax.enable_x64():
            arrays = [np.float64(normal(*shape)) for shape in shapes]
            actual, exact = (jax.jit(transform(own))(*arrays) for own in (ragged_dot, dense))
        self.assert_close(actual, exact, 1e-13)

    @parameterized.parameters("rr", "fr", "rf", "rrr")
    def test_higher_derivatives(self, modes):
        def transform(product):
            def function(x):
                return jnp.sin(
                    product(x[:18].reshape(9, 2), x[6:].reshape(3, 2, 2), self.sizes)
                ).sum()

            for mode in modes:
                function = {"r": jax.jacrev, "f": jax.jacfwd}[mode](function)
            return function

        self.compare(transform, (18,))

    @parameterized.parameters((0, None, None), (None, 1, None), (None, None, 0), (1, 0, 0))
    def test_vmap_inside_and_outside_the_gradient(self, *axes):
        sizes = self.sizes if axes[2] is None else np.stack([self.sizes, [0, 9, 0]])

        def transform(product):
            def loss(*xs):
                return jnp.sin(product(*xs)).sum()

            inside = jax.grad(lambda *xs: jax.vmap(loss, axes)(*xs).sum(), (0, 1))
            return lambda *xs: (
                inside(*xs, sizes),
                jax.vmap(jax.grad(loss, (0, 1)), axes)(*xs, sizes),
            )

        shapes = zip(([9, 2], [3, 2, 4]), axes, strict=False)
        self.compare(transform, *(s if at is None else [*s[:at], 2, *s[at:]] for s, at in shapes))

    def test_a_step_is_three_kernels_and_copies_nothing(self):
        lhs, rhs = jax.ShapeDtypeStruct((4, 64, 32), "f"), jax.ShapeDtypeStruct((8, 32, 32), "f")

        def step(lhs, rhs, sizes):
            product = jax.vmap(ragged_dot, (0, None, 0))
            return with_gradients(lambda *xs: product(*xs, sizes), lhs, lhs, rhs)

        lowered = jax.jit(step).lower(lhs, rhs, np.ones((4, 8), np.int32))
        calls = re.findall(r"custom_call @jsparse_(\w+)_v1", lowered.as_text())
        self.assertCountEqual(calls, ["ragged_dot", "ragged_dot", "ragged_outer"])
        self.assertLess(lowered.compile().memory_analysis().temp_size_in_bytes, rhs.size)
