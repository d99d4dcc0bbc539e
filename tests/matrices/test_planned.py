"""The CPU's planned products: their results, which plans they make, and how long those live."""

import dataclasses
import gc
import itertools
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jsparse
from jsparse import CSR
from jsparse._native.libraries import INSTRUCTION_SETS
from jsparse._primitives.sorting.column_order import with_column_order

from support import backends, base, plans
from support.kernels import DTYPES
from support.plans import MASKED, OPS, TILED, Problem

PROBLEMS = {"masked": MASKED, "tiled": TILED}
# Without an instruction that expands a vector, a bitmask pays only for wide operands.
EXPANDING = ("avx2", "avx512")
SPMM = OPS[:2]
ALIKE = ((False, False), (True, True))
FEATURES_LAST = ((True, True),)
_seeds = itertools.count(1)


def fresh(problem, **changes):
    """The problem with a pattern that no other test has planned."""
    return dataclasses.replace(problem, seed=next(_seeds), **changes)


class PlannedTestCase(base.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(jax.default_device(jax.devices("cpu")[0]))

    def check(self, problem, products, static=True, arrays=None):
        """Every product must reach the problem's kernel, and be right."""
        arrays = arrays or problem.arrays()
        with self.subTest(str(problem)):
            with plans.counting() as made:
                results = plans.program(products, static)(problem.index, *arrays)
            self.assertEmpty(list(problem.mistakes(results, arrays)))
            self.assertEqual(made, {problem.kernel: len(products)})

    def assert_step(self, results, problem, values, x, tolerance=2e-6):
        """Checks what `plans.step` gave."""
        y = problem.exact(values, np.zeros((problem.shape[0], x.shape[1])), x)["spmm"]
        gradients = problem.exact(values, y, x)
        self.assert_close(results, (y, gradients["sddmm"], gradients["spmm^T"]), tolerance)


class KernelTest(PlannedTestCase):
    @backends.on_each(INSTRUCTION_SETS, kernel=PROBLEMS, dtype=DTYPES)
    def test_every_dtype_and_layout(self, kernel, dtype):
        self.check(dataclasses.replace(PROBLEMS[kernel], dtype=dtype, padding=3), plans.products())

    @backends.on_each(INSTRUCTION_SETS, kernel=PROBLEMS)
    def test_dynamic_patterns_are_planned_in_the_call(self, kernel):
        problem = dataclasses.replace(PROBLEMS[kernel], padding=20_000)
        self.check(problem, plans.products(layouts=ALIKE), static=False)

    @backends.on_each(EXPANDING, dtype=DTYPES)
    def test_masked_vectors(self, dtype):
        # Around a group of rows, a task's rows, a strip, and the reach of one expander.
        shapes = [(127, 1025), (513, 255), (254, 2049), (256, 256)]
        for shape in shapes if dtype == "float32" else shapes[:2]:
            problem = Problem("masked", shape, 1, dtype, padding=shape[0] % 2)
            self.check(problem, plans.products(SPMM, FEATURES_LAST))

    def check_method(self, method, problem, products, static=True):
        arrays = problem.arrays()
        with self.subTest(str(problem)):
            with plans.methods_taken() as taken:
                results = plans.program(products, static)(problem.index, *arrays)
            self.assertEmpty(list(problem.mistakes(results, arrays)))
            self.assertEqual(taken, {method})

    @backends.on_each(EXPANDING, width=(3, 2, 4, 5, 7, 8), dtype=DTYPES)
    @pytest.mark.sweep(stride=5)
    def test_masked_narrow_widths(self, width, dtype):
        # Past a band of rows and the reach of one expander, with an incomplete group of rows.
        for shape in ((127, 1025), (1021, 255)):
            problem = Problem("masked", shape, width, dtype, padding=3)
            self.check_method("masked_narrow", problem, plans.products(SPMM, ALIKE))

    @backends.on_each(INSTRUCTION_SETS, width=(1, 2, 3, 4), dtype=DTYPES, static=(True, False))
    @pytest.mark.sweep(stride=7)
    def test_scattered(self, width, dtype, static):
        width = min(width, 2) if dtype == "float64" else width  # the narrowest vector's lanes
        # Rows of about one unrolled run, several tasks, and a row that tasks share.
        for shape, density in (((5001, 43), 0.4), ((1001, 1333), 0.04), ((3, 2001), 7)):
            problem = Problem("tiled", shape, width, dtype, density, padding=5)
            self.check_method("scattered", problem, plans.products(["spmm^T"]), static)

    @backends.on_each(INSTRUCTION_SETS, width=(1, 3))
    def test_scattered_long_sums_of_equal_terms(self, width):
        problem = Problem("tiled", (60_000, 3), width, density=1)
        values = np.full(problem.index.capacity, 0.1, np.float32)
        dense = [np.ones((size, width), np.float32) for size in problem.shape]
        (product,) = plans.products(["spmm^T"], FEATURES_LAST)
        with plans.methods_taken() as taken:
            results = plans.program([product], static=False)(problem.index, values, *dense)
        self.assert_close(results[product], problem.exact(values, *dense)["spmm^T"], 6e-6)
        self.assertEqual(taken, {"scattered"})

    @backends.on_each(INSTRUCTION_SETS, dtype=DTYPES)
    def test_column_runs(self, dtype):
        # Rows that are mostly empty, about a vector long, and longer than a band.
        cases = [((5001, 43), 0.02, 3), ((333, 301), 0.05, 1), ((301, 333), 0.05, 11)]
        for shape, density, length in [*cases, ((9, 60_000), 0.05, 8)]:
            problem = Problem("runs", shape, 1, dtype, density, length % 2, run_length=length)
            self.check(problem, plans.products(["spmm"], FEATURES_LAST))

    @backends.on_each(EXPANDING, width=(17, 2, 5, 6, 7, 16, 127, 129, 384, 385))
    @pytest.mark.sweep(stride=3)
    def test_masked_widths(self, width):
        ops = OPS if width > 4 else SPMM
        self.check(Problem("masked", (251, 253), width), plans.products(ops, ALIKE))

    @backends.on_each(
        EXPANDING, shape=((641, 127), (127, 641), (128, 256), (2175, 126), (126, 2175), (767, 128))
    )
    @pytest.mark.sweep(stride=3)
    def test_masked_shapes(self, shape):
        for width in (13, 33):
            self.check(Problem("masked", shape, width), plans.products(layouts=FEATURES_LAST))

    @backends.on_each(INSTRUCTION_SETS, width=(193, 33, 47, 48, 63, 64, 65, 128, 255, 257, 321))
    @pytest.mark.sweep(stride=4)
    def test_tiled_widths(self, width):
        problem = Problem("tiled", (67, 261), width, density=2)
        self.check(problem, plans.products(layouts=FEATURES_LAST))

    @backends.on_each(
        INSTRUCTION_SETS,
        shape=((1025, 129), (1, 150), (150, 1), (17, 513), (64, 128), (65, 257), (1024, 127)),
    )
    @pytest.mark.sweep(stride=4)
    def test_tiled_shapes(self, shape):
        # Much of a band of one row is fillers. Its duplicates stay below the limit of a tile.
        density = 25 if 1 in shape else 1
        problem = Problem("tiled", shape, 200, density=density, padding=5)
        self.check(problem, plans.products(layouts=FEATURES_LAST))

    @backends.on_each(INSTRUCTION_SETS)
    def test_tiled_sorted_and_sparse(self):
        problem = Problem("masked", (300, 520), 200, density=0.2)
        arrays, products = problem.arrays(), plans.products(layouts=FEATURES_LAST)
        with plans.counting() as made:
            results = plans.program(products, static=True)(problem.index, *arrays)
        self.assertEmpty(list(problem.mistakes(results, arrays)))
        self.assertEqual(made, {"tiled": 3})

    @backends.on_each(INSTRUCTION_SETS)
    def test_too_many_duplicates_for_a_tile_need_no_plan(self):
        problem = Problem("tiled", (2, 2), 200, density=3000)
        arrays, products = problem.arrays(), plans.products(layouts=FEATURES_LAST)
        with plans.counting() as made:
            results = plans.program(products, static=True)(problem.index, *arrays)
        self.assertEmpty(list(problem.mistakes(results, arrays)))
        self.assertEmpty(made)

    @backends.on_each(
        EXPANDING,
        case=(
            ("masked", (125, 8190), 1, "spmm"),
            ("masked", (8190, 125), 1, "spmm^T"),
            ("masked", (125, 8190), 7, "spmm"),
            ("masked", (8190, 125), 7, "spmm^T"),
            ("masked", (125, 127), 17_000, "sddmm"),
            ("tiled", (9, 40_000), 200, "spmm"),
            ("tiled", (40_000, 9), 200, "spmm^T"),
            ("tiled", (20, 30), 70_000, "sddmm"),
        ),
    )
    @pytest.mark.sweep(stride=5)
    def test_long_sums_of_equal_terms(self, case):
        *sizes, op = case
        problem = Problem(*sizes, density=0.95 if sizes[0] == "masked" else 2)
        values = np.full(problem.index.capacity, 0.1, np.float32)
        dense = [np.ones((size, problem.width), np.float32) for size in problem.shape]
        dense[0 if op == "sddmm" else op == "spmm^T"] *= np.float32(0.1)
        (product,) = plans.products([op], FEATURES_LAST)
        with plans.counting() as made:
            results = plans.program([product], static=True)(problem.index, values, *dense)
        # One sum after another would be off by 5e-5 or more.
        self.assert_close(results[product], problem.exact(values, *dense)[op], 6e-6)
        self.assertEqual(made, {problem.kernel: 1})

    @backends.on_each(EXPANDING, method=plans.METHODS[1:])
    def test_infinity_and_nan_reach_only_what_an_entry_joins_them_to(self, method):
        problem, ops = {
            "masked": (MASKED, OPS),
            "masked_narrow": (Problem("masked", (251, 253), 3), SPMM),
            "runs": (Problem("runs", (301, 333), 1, density=0.05, run_length=3), ["spmm"]),
            "scattered": (Problem("tiled", (1001, 1333), 3, density=0.04), ["spmm^T"]),
            "tiled": (Problem("tiled", (67, 261), 200), OPS),
        }[method]
        run = plans.program(plans.products(ops, FEATURES_LAST), static=True)
        with plans.methods_taken() as taken:
            run(problem.index, *problem.arrays())
        self.assertEqual(taken, {method})
        for spoilt, poison in itertools.product(range(3), (np.inf, np.nan)):
            clean, arrays = problem.arrays(), problem.arrays()
            marks = [np.zeros(array.shape) for array in arrays]
            # Fillers borrow the first slot, and the features 1 meet no entry.
            places = ([0, 1, -1], -1) if spoilt else [0, 777, -1]
            arrays[spoilt][places], marks[spoilt][places] = poison, 1
            ones = [np.ones(array.shape) for array in arrays]
            reached = problem.exact(*ones[:spoilt], marks[spoilt], *ones[spoilt + 1 :])
            exact = problem.exact(*clean)
            for (op, *_), result in run(problem.index, *arrays).items():
                is_used = spoilt != {"sddmm": 0, "spmm": 1, "spmm^T": 2}[op]
                is_reached = (reached[op] > 0) & is_used
                self.assert_equal(~np.isfinite(result), is_reached)
                self.assert_close(result[~is_reached], exact[op][~is_reached])

    @backends.on_each(INSTRUCTION_SETS, kernel=PROBLEMS)
    def test_a_wrong_digest_reads_nothing_out_of_bounds(self, kernel):
        """A serialised program may claim any digest, so the sizes are part of a plan's key."""
        problem = PROBLEMS[kernel]
        run = plans.program(plans.products(layouts=FEATURES_LAST), True, digest=f"forged {kernel}")
        rows, cols = problem.shape
        for changes in ({"padding": 9}, {}, {"shape": (cols, rows)}, {"shape": (rows - 2, cols)}):
            other = dataclasses.replace(problem, **changes)
            with plans.counting() as made:
                results = run(other.index, *other.arrays())
            self.assertEmpty(list(other.mistakes(results, other.arrays())))
            self.assertEqual(set(made), {kernel})
        garbage = jax.tree.map(lambda array: np.full_like(array, 2**31 - 1), other.index)
        for result in run(garbage, *other.arrays()).values():
            self.assertTrue(np.isfinite(result).all())


class TransformationTest(PlannedTestCase):
    @backends.on_each(INSTRUCTION_SETS, kernel=PROBLEMS, dynamic=(False, True))
    def test_gradients(self, kernel, dynamic):
        problem = fresh(PROBLEMS[kernel], padding=4)
        values, _, x = problem.arrays()
        A = CSR(values, problem.pattern().dynamic() if dynamic else problem.pattern())
        with plans.counting() as made:
            results = jax.device_get(jax.jit(plans.step)(A, x))
        self.assert_step(results, problem, values, x)
        # A static pattern has one bitmask, and one tiling for each direction.
        self.assertEqual(made, {kernel: 3 if dynamic else {"masked": 1, "tiled": 2}[kernel]})

    @backends.on_each(INSTRUCTION_SETS, kernel=PROBLEMS, dtype=("bfloat16", "float16"))
    @pytest.mark.sweep(stride=3)
    def test_float32_values_beside_half_operands(self, kernel, dtype):
        problem = fresh(PROBLEMS[kernel], dtype=dtype)
        rounded, dy, x = problem.arrays()
        A = CSR(rounded.astype(np.float32), problem.pattern())

        @jax.jit
        def step(A, x, dy):
            y, pull_back = jax.vjp(lambda A, x: jsparse.spmm(A, x, dtype=dtype), A, x)
            dA, dx = pull_back(dy)
            return y, dx, dA.values

        with plans.counting() as made:
            results = jax.device_get(step(A, x, dy))
        self.assertEqual([result.dtype for result in results], [x.dtype, x.dtype, np.float32])
        results = dict(zip(plans.products(layouts=FEATURES_LAST), results, strict=True))
        self.assertEmpty(list(problem.mistakes(results, (rounded, dy, x))))
        self.assertEqual(set(made), {kernel})

    @backends.on_each(INSTRUCTION_SETS, kernel=PROBLEMS, mapped=("both", "values", "operand"))
    @pytest.mark.sweep(stride=4)
    def test_vmap_shares_a_dynamic_pattern_s_plans(self, kernel, mapped):
        problem = PROBLEMS[kernel]
        values, _, x = problem.arrays()
        axes = (None if mapped == "operand" else 0, None if mapped == "values" else 0)
        items = [
            (values, x),
            (values if axes[0] is None else 2 * values, x if axes[1] is None else -x),
        ]
        stacks = [
            a if axis is None else np.stack([a, b]) for a, b, axis in zip(*items, axes, strict=True)
        ]
        step = jax.vmap(lambda p, values, x: plans.step(CSR(values, p), x), (None, *axes))
        with plans.counting() as made:
            results = jax.device_get(jax.jit(step)(problem.pattern().dynamic(), *stacks))
        for i, item in enumerate(items):
            self.assert_step([result[i] for result in results], problem, *item)
        self.assertEqual(made, {kernel: 3})

    @backends.on_each(INSTRUCTION_SETS)
    def test_vmap_plans_each_pattern(self):
        sizes = {"shape": (125, 127), "width": 1100}
        problems = [
            fresh(MASKED, **sizes),
            fresh(TILED, **sizes, density=2),
            fresh(MASKED, **sizes),
        ]
        x, capacity = problems[0].arrays()[2], problems[1].index.capacity
        matrices = [CSR(own.arrays()[0], own.pattern()).dynamic(capacity) for own in problems]
        stack = jax.tree.map(lambda *leaves: np.stack(leaves), *matrices)
        with plans.counting() as made:
            y, dvalues, dx = jax.device_get(jax.jit(jax.vmap(plans.step, (0, None)))(stack, x))
        for i, own in enumerate(problems):
            used = own.index.capacity
            self.assert_step((y[i], dvalues[i, :used], dx[i]), own, own.arrays()[0], x)
            self.assertFalse(dvalues[i, used:].any())
        self.assertEqual(made, {"masked": 6, "tiled": 3})

    @backends.on_each(INSTRUCTION_SETS, passed=(False, True))
    def test_gates_do_not_change_a_static_pattern_s_plans(self, passed):
        problem = fresh(TILED)
        values, _, x = problem.arrays()
        A, cols = CSR(values, problem.pattern()), problem.index.indices
        gate = jax.jit(jsparse.gate) if passed else jsparse.gate
        product = jax.jit(lambda A, gates, x: (gate(A, gates) @ x, A @ x))
        for closed in (3, 4):
            gates = np.float32(cols != closed)
            spoilt = np.where(np.arange(len(x))[:, None] == closed, np.float32(np.nan), x)
            with plans.counting() as made:
                gated, plain = jax.device_get(product(A, gates, spoilt))
            by_row = np.zeros_like(gated)
            self.assert_close(gated, problem.exact(values * gates, by_row, x)["spmm"])
            self.assertTrue(np.isnan(plain).any())
            self.assertEqual(made, {"tiled": 2 if closed == 3 else 1})


class LifetimeTest(PlannedTestCase):
    def collect(self):
        gc.collect()
        return plans.counts().held

    @backends.on_each(INSTRUCTION_SETS)
    def test_programs_share_plans_and_make_only_those_that_they_use(self):
        problem = fresh(TILED)
        values, by_row, by_col = problem.arrays()

        def plans_made(product):
            with plans.counting() as made:
                function = jax.jit(product)
                for _ in range(2):  # equal patterns, but not the same object
                    function(CSR(values, problem.pattern()), by_row, by_col).block_until_ready()
            programs.append(function)
            return made

        programs = []
        self.assertEqual(plans_made(lambda A, a, b: A @ b), {"tiled": 1})
        self.assertEmpty(plans_made(lambda A, a, b: b.T @ A.T))
        self.assertEmpty(plans_made(lambda A, a, b: jsparse.sddmm(a, b.T, A.pattern).values))
        self.assertEqual(plans_made(lambda A, a, b: A.T @ a), {"tiled": 1})

    @backends.on_each(INSTRUCTION_SETS)
    @pytest.mark.slow
    def test_plans_are_freed_with_their_last_program(self):
        problem = fresh(MASKED)
        values, _, x = problem.arrays()
        A = CSR(values, problem.pattern())
        jax.clear_caches()
        before = self.collect()
        programs = [jax.jit(f).lower(A, x).compile() for f in (lambda A, x: A @ x, plans.step)]
        with plans.counting() as made:
            while programs:
                jax.clear_caches()
                self.assertEqual(self.collect(), before + 1)
                jax.block_until_ready(programs.pop()(A, x))
        jax.clear_caches()
        self.assertEqual(self.collect(), before)
        self.assertEqual(made, {"masked": 1})

    @backends.on_each(INSTRUCTION_SETS, slot=(0, -1))
    def test_the_first_product_does_not_decide_whether_there_is_a_bitmask(self, slot):
        """Padding in the first or last slot of a row is invisible to a transposed product."""
        values, by_row, by_col = MASKED.arrays()
        indices = MASKED.index.indices.copy()
        indices[slot], values[slot] = -1, 0
        index = with_column_order(MASKED.index.indptr, indices, MASKED.shape[1])
        exact = MASKED.exact(values, by_row, by_col)
        exact["sddmm"][slot], values[slot] = 0, np.nan
        run = plans.program(plans.products(layouts=FEATURES_LAST), static=True)
        with plans.counting() as made:
            results = run(index, values, by_row, by_col)
        self.assert_close(list(results.values()), [exact[op] for op in OPS])
        self.assertEqual(made, {"masked": 3})


# Prints how many bitmasks and tilings the step made, and how many programs came from the cache.
IN_A_NEW_PROCESS = """
import sys, jax, numpy as np, jsparse
from support import plans

hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
exported, saved = sys.argv[1:]
problems = plans.MASKED, plans.TILED
arguments = [(own.arrays()[0], own.arrays()[2]) for own in problems]
if exported:
    steps = jax.export.deserialize(bytearray(open(exported, "rb").read())).call
else:
    @jax.jit
    def steps(arguments):
        pairs = zip(problems, arguments)
        return [plans.step(jsparse.CSR(v, own.pattern()), x) for own, (v, x) in pairs]
np.savez(saved, *jax.tree.leaves(steps(arguments)))
print(*plans.counts()[1:3], sum(hits))
"""


class JobTest(PlannedTestCase):
    def run_steps(self, folder, exported="", **environment):
        """Checks the results, and returns the numbers that the process prints."""
        saved = Path(folder, "results.npz")
        arguments = "-c", IN_A_NEW_PROCESS, str(exported), str(saved)
        process = base.run_python(*arguments, JAX_PLATFORMS="cpu", **environment)
        self.assertEqual(process.returncode, 0, process.stderr)
        with np.load(saved) as file:
            results = list(file.values())
        for i, problem in enumerate((MASKED, TILED)):
            self.assert_step(results[3 * i : 3 * i + 3], problem, *problem.arrays()[::2])
        return list(map(int, process.stdout.split()))

    @pytest.mark.slow
    def test_exported_program_plans_in_a_new_process(self):
        @jax.jit
        def steps(arguments):
            pairs = zip((MASKED, TILED), arguments, strict=True)
            return [plans.step(CSR(values, own.pattern()), x) for own, (values, x) in pairs]

        export = jax.export.export(
            steps, platforms=["cpu"], disabled_checks=jsparse.disabled_export_checks()
        )
        exported = export([tuple(own.arrays()[::2]) for own in (MASKED, TILED)])
        folder = self.enterContext(tempfile.TemporaryDirectory())
        Path(folder, "program").write_bytes(exported.serialize())
        self.assertEqual(self.run_steps(folder, Path(folder, "program")), [1, 2, 0])

    @pytest.mark.slow
    def test_program_from_the_persistent_cache_plans_in_a_new_process(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        settings = {
            "JAX_COMPILATION_CACHE_DIR": str(Path(folder, "cache")),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        self.assertEqual(self.run_steps(folder, **settings), [1, 2, 0])
        self.assertEqual(self.run_steps(folder, **settings), [1, 2, 1])

    @backends.on_each(INSTRUCTION_SETS, kernel=PROBLEMS)
    def test_devices_share_plans(self, kernel):
        problem = fresh(PROBLEMS[kernel], width=4 * 256)
        values, _, x = problem.arrays()
        mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ("width",))
        sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec(None, "width")))
        with plans.counting() as made:
            results = jax.device_get(jax.jit(plans.step)(CSR(values, problem.pattern()), sharded))
        self.assert_step(results, problem, values, x)
        self.assertEqual(made, {kernel: {"masked": 1, "tiled": 2}[kernel]})

    @backends.on_each(INSTRUCTION_SETS, kernel=PROBLEMS)
    def test_threads_that_start_together_plan_once(self, kernel):
        problem = fresh(PROBLEMS[kernel])
        values, _, x = problem.arrays()
        arguments = CSR(jnp.asarray(values), problem.pattern()), jnp.asarray(x)
        program, start = jax.jit(plans.step).lower(*arguments).compile(), threading.Barrier(4)

        def call(_):
            start.wait(60)
            return jax.device_get(program(*arguments))

        with plans.counting() as made, ThreadPoolExecutor(4) as pool:
            first, *others = pool.map(call, range(12))
        self.assert_step(first, problem, values, x)
        for other in others:
            self.assert_close(other, first, 0)
        self.assertEqual(made, {kernel: {"masked": 1, "tiled": 2}[kernel]})
