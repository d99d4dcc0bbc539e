"""Whole training steps and programs, through XLA's GPU compiler."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import parameterized

import jsparse
from jsparse import RowSparse, optim
from jsparse._native import backends

from support import examples, h100, public_ops, slicing, stored_cuda
from support.public_ops import floats, ints

# For each example: the ops that its step calls, and its most launches and loop iterations.
EXAMPLES = {
    "digits": ("marked_spmm marked_sddmm sddmm", 45, 0),
    "char_lstm": ("marked_spmm sddmm", 1100, 2 * 32),  # both passes go through 32 characters
    "rigl": ("spmm sddmm", 1000, 175),  # nearly all are in the branch that rewires
    "gcn": ("marked_spmm", 50, 0),
    "gat": ("marked_spmm marked_sddmm row_max", 280, 1),
    "transformer": ("attention_v2 attention_gradient_v2 ragged_dot ragged_outer", 300, 0),
    "recommender": ("bag_sum update_rows", 75, 0),
}
ROWS = 20_000_000


class ExampleTest(h100.TestCase):
    def test_every_example_is_here(self):
        scripts = [p.stem for p in examples.FOLDER.glob("*.py") if "app.run" in p.read_text()]
        # prune_gpt2 needs Flax, which does not always import with the newest jax.
        self.assertCountEqual(scripts, [*EXAMPLES, "poisson", "prune_gpt2"])

    def test_poisson_assembles_and_solves_on_our_kernels(self):
        with examples.step("poisson", 1) as (step, *arguments):
            program = h100.compile(step, *arguments)
        self.assertEmpty(program.sliced_calls)
        self.assertContainsSubset({"spmm", "marked_spmm", "marked_sddmm"}, set(program.calls))

    @parameterized.product(name=list(EXAMPLES), scale=(1, 10))
    def test_training_step(self, name, scale):
        kernels, launches, iterations = EXAMPLES[name]
        if (name, scale) == ("digits", 10):
            kernels += " spmm"  # this batch reaches the tiled kernel, which needs no marks
        with examples.step(name, scale) as (step, *arguments):
            program = h100.compile(step, *arguments)
        self.assertEmpty(program.sliced_calls)
        self.assertEqual(set(program.calls), set(kernels.split()))
        self.assertLessEqual(program.cost.launches, launches)
        self.assertLessEqual(program.cost.iterations, iterations)
        if name == "recommender":
            self.assertEqual(program.writers(arguments[0]["users"].shape), ["update_rows"])


class SlicingTest(h100.TestCase):
    @parameterized.parameters(*slicing.PROGRAMS)
    def test_no_slice_is_fused(self, name):
        function, argument, _ = slicing.PROGRAMS[name]
        program = h100.compile(function, argument)
        self.assertNotEmpty(program.calls)
        self.assertEmpty(program.sliced_calls)

    @parameterized.parameters(*slicing.PROGRAMS)
    def test_without_the_barriers_slices_are_fused(self, name):
        if jax.__version_info__ >= (0, 12):
            self.skipTest("which slices XLA fuses varies, and these were chosen for jax 0.11.2")
        function, argument, _ = slicing.PROGRAMS[name]
        jax.clear_caches()
        self.addCleanup(jax.clear_caches)
        with mock.patch.object(backends, "_own_buffer", lambda array: array):
            self.assertNotEmpty(h100.compile(function, argument).sliced_calls)


def step_by_bag(opt, table, state, ids, offsets, target):
    error = jsparse.embedding_bag(table, ids, offsets) - target
    return opt.step(table, RowSparse(ids, error, offsets), state)


def step_by_row(opt, table, state, ids, offsets, target):
    rows, local_ids, row_ids = jsparse.gather_rows(table, ids, offsets)

    def loss(rows):
        return jnp.square(jsparse.embedding_bag(rows, local_ids, offsets) - target).sum()

    return opt.step(table, RowSparse(row_ids, jax.grad(loss)(rows)), state)


def steps_in_a_scan(opt, table, state, *batch):
    def body(carry, own):
        return step_by_bag(opt, *carry, *own), None

    return jax.lax.scan(body, (table, state), [jnp.stack([x, x + 1]) for x in batch])[0]


class TableTest(h100.TestCase):
    def compile_step(self, step, table, bags, **options):
        opt = optim.adam(0.1)
        batch = ints(20 * bags), ints(bags + 1), floats(bags, table.shape[1], dtype=table.dtype)
        state = jax.eval_shape(opt.init, table)
        return h100.compile(functools.partial(step, opt), table, state, *batch, **options)

    # A dim of 50 is no whole number of packs, so an operand of that width is usually staged.
    @parameterized.parameters(
        (step_by_bag, 64, "float32"),
        (step_by_bag, 50, "bfloat16"),
        (step_by_row, 50, "float32"),
        (steps_in_a_scan, 64, "float32"),
    )
    def test_donated_table_is_not_copied(self, step, dim, dtype):
        table, bags = floats(ROWS, dim, dtype=dtype), 4096
        program = self.compile_step(step, table, bags, donate_argnums=(0, 1))
        self.assertEqual(program.writers(table.shape), ["update_rows"])
        arrays_of_rows = 2.5 if step is step_by_row else 0.5
        self.assertLess(program.temporary_bytes, arrays_of_rows * 20 * bags * dim * 4)

    def test_a_copy_would_be_seen(self):
        table = floats(ROWS, 64)
        self.assertGreater(len(self.compile_step(step_by_bag, table, 8).writers(table.shape)), 1)

    def test_gradient_of_weights_does_not_copy_the_table(self):
        def loss(weights, table, ids):
            return jnp.sin(jsparse.embedding_bag(table, ids, weights=weights)).sum()

        program = h100.compile(jax.grad(loss), floats(64, 20), floats(ROWS, 50), ints(64, 20))
        self.assertLess(program.temporary_bytes, 1 << 20)

    @parameterized.parameters(
        (1, ints(4096, 20)),
        (1, ints(131_072, 200)),
        (4, ints(2, 100_000)),
        (4, ints(81_920), ints(4097)),
        (5, ints(2_621_440), ints(131_073)),
    )
    def test_lookup_launches_nothing_of_xla(self, launches, *bags):
        for dim in (64, 50):
            program = h100.compile(jsparse.embedding_bag, floats(ROWS, dim), *bags)
            self.assertEqual(program.cost, h100.Cost(ours=launches))

    @parameterized.parameters(131_072, 1_310_720)
    def test_tensor_train_has_few_chunks(self, bags):
        step = jax.grad(lambda table, ids: jnp.sin(jsparse.embedding_bag(table, ids)).sum())
        program = h100.compile(step, *public_ops.train(bags))
        # An id's partial products take 11 times its row, and there is a loop for each pass.
        self.assertEqual(program.cost.iterations, 2 * 11)
        self.assertLess(program.cost.launches, 850)
        self.assertLess(program.temporary_bytes, public_ops.rows_of(bags, 5))


def export(function, *arguments):
    checks = jsparse.disabled_export_checks()
    return jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)(
        *arguments
    )


def sample_heads(q, k):
    return jax.vmap(lambda q, k: jsparse.sddmm(q, k.T, public_ops.pattern()).values)(q, k)


def train_gradient(table, ids):
    return jax.grad(lambda table: jnp.sin(jsparse.embedding_bag(table, ids)).sum())(table)


class ExportTest(h100.TestCase):
    @parameterized.product(dim=(64, 50), ragged=(False, True))
    def test_symbolic_batch_reserves_little(self, dim, ragged):
        table = floats(ROWS, dim)

        def arguments(bags):
            return (table, ints(20 * bags), ints(bags + 1)) if ragged else (table, ints(bags, 20))

        exported = export(jsparse.embedding_bag, *arguments(*jax.export.symbolic_shape("bags")))
        self.assertLess(h100.compile(exported.call, *arguments(8)).temporary_bytes, 5 << 20)
        large = h100.compile(exported.call, *arguments(100_000))
        self.assertLess(large.temporary_bytes, 100_000 * 20 * dim * 4 / 4)

    @parameterized.parameters(
        (sample_heads, lambda n: [floats(n, public_ops.SIDE, 10)] * 2, 1024),
        (jsparse.embedding_bag, lambda n: [floats(n, 50), ints(8, 20)], 50_000_000),
        (jsparse.embedding_bag, lambda n: [floats(n, 64), ints(8, 20)], 200_000_000),
        (jsparse.embedding_bag, lambda n: [floats(100_000_000, 128), ints(n, 20)], 1000),
        (train_gradient, public_ops.train, 4096),
    )
    def test_symbolic_sizes_do_not_overflow(self, function, arguments, size):
        exported = export(function, *arguments(*jax.export.symbolic_shape("n")))
        direct = h100.compile(function, *arguments(size)).temporary_bytes
        reserved = h100.compile(exported.call, *arguments(size)).temporary_bytes
        self.assertLess(reserved, 4 * direct + (64 << 20))

    def test_released_program_compiles(self):
        program = stored_cuda.released_program()
        compiled = h100.compile(program.call, *stored_cuda.arguments())
        self.assertEqual(set(compiled.calls), set(stored_cuda.OPS))


class StaticPatternTest(h100.TestCase):
    def test_vector_product_in_a_loop_is_two_launches(self):
        def iterate(values, x):
            return jax.lax.fori_loop(0, 50, lambda _, x: public_ops.matrix(values) @ x, x)

        program = h100.compile(iterate, public_ops.values(), floats(public_ops.SIDE))
        self.assertEqual(program.cost.ours, 2 * 50)
