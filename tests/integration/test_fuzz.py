"""Every native handler, on random indices and offsets. CI also runs this with sanitizers."""

import re

import jax
import jax.numpy as jnp
import numpy as np

import jsparse
from jsparse._native import libraries
from jsparse._native.backends import current_backend
from jsparse._primitives.spgemm import structure
from jsparse._primitives.spgemm.product import bind_spgemm

from support import backends, base, plans

NATIVE = [name for name in backends.BACKENDS if name != "portable"]
STATIC = jsparse.Pattern.from_mask(np.random.default_rng(1).random((23, 23)) < 0.3)


def random_indices(rng, like):
    """Mostly near the valid range, where an error of one would show. Sometimes sorted."""
    near = rng.integers(-2, rng.choice([3, 40, 2 * like.size + 3]), like.shape)
    far = rng.choice([-(2**31), 2**31 - 1, 2**30, -(2**30), 2**16], like.shape)
    indices = np.where(rng.random(like.shape) < rng.choice([0, 0.02, 0.5]), far, near)
    return (np.sort(indices) if rng.random() < 0.5 else indices).astype(np.int32)


def everything(pattern, ids, offsets, table):
    """Results that are finite if nothing stray was read, and a table after a step."""
    q = table[: pattern.shape[0], None]

    def loss(table, values):
        A = jsparse.CSR(values, pattern)
        x, index = table[: A.shape[0]], pattern._index("")
        blocks = jnp.broadcast_to(values[:, None, None], (len(values), 2, 2))
        results = [
            jsparse.spmm(A, x, reduce="max"),
            jsparse.embedding_bag(table, ids, offsets, mode="max"),
            jsparse.embedding_bag(table, ids, offsets, mode="mean"),
            jsparse.embedding_bag(table, ids[:100].reshape(25, 4)),
            jsparse.embedding_bag(table, ids[:100].reshape(2, 50)),
            jsparse.ragged_dot(table, table[:11, None] * table[None, :19, :1], offsets[1:]),
            A @ x,
            ((A * 1j) @ (x + 1j)).real,
            ((x[:, 0] + 1j) @ (A * 1j)).real,
            jsparse.CSR(values, STATIC) @ x,
            # The op would sort the rows first, which hides what is wrong with them.
            *(
                bind_spgemm((index,) * 3, own, own, transposed=(False, flag), looked_up="out")
                for own, flag in ((values[:, None, None], False), (blocks, True))
            ),
        ]
        return sum(result.sum() for result in results)

    def attend(q, values):
        options = {
            "q_offset": offsets[1],
            "local_window_size": (offsets[-1], offsets[-2]),
            "segment_ids": ids[: len(q)] // 9,
            "query_seq_lengths": offsets[-3],
            "alibi_slopes": values[:1],
        }
        bias, dense = jsparse.CSR(values, pattern), q[:, 0, :1] * q[None, :, 0, 1]
        return (
            jsparse.attention(q, q, q, pattern)
            + jsparse.attention(q, q, q, pattern, bias=bias, mask=bias.astype(bool), **options)
            + jsparse.attention(q, q, q, bias=dense, mask=dense > 0, **options)
        )

    attended, pull_back = jax.vjp(attend, q, jnp.ones(pattern.capacity))
    opt = jsparse.optim.adagrad(1.0, row_wise=True)
    gradient = jsparse.RowSparse(ids, table[: len(offsets) - 1], offsets)
    finite = [
        jax.value_and_grad(loss, (0, 1))(table, jnp.ones(pattern.capacity)),
        jsparse.CSR.from_coo(ids, ids[::-1], jnp.ones(len(ids)), (9, len(table))) @ table,
        attended,
        structure.traced(*[pattern._index("")] * 2, transposed=(False, True), capacity=99),
    ]
    return finite, opt.step(table, gradient, opt.init(table))[0], pull_back(attended)


class FuzzTest(base.TestCase):
    @backends.on_each(NATIVE)
    def test_random_indices(self):
        rng = np.random.default_rng(0)
        table = rng.standard_normal((37, 19), np.float32)
        indices = STATIC.dynamic(), np.zeros(101, np.int32), np.zeros(12, np.int32)
        lowered = jax.jit(everything).lower(*indices, table)
        library = current_backend()
        library = libraries.DEFAULTS["cuda"] if library == "native" else library
        called = re.findall(r"custom_call @(\w+_v\d)", lowered.as_text())
        self.assertEqual(set(called), set(library.targets.values()))
        program = lowered.compile()
        for _ in range(300 // self.backend.stride**2):
            spoilt = jax.tree.map(
                lambda like: random_indices(rng, like) if rng.random() < 0.7 else like, indices
            )
            finite, stepped, _ = jax.device_get(program(*spoilt, table))
            for result in jax.tree.leaves(finite):
                self.assertTrue(np.isfinite(result).all())
            absent = np.setdiff1d(np.arange(len(table)), spoilt[1])
            self.assert_equal(stepped[absent], table[absent])

    @backends.on_each(libraries.INSTRUCTION_SETS, method=plans.METHODS[1:])
    def test_planned_products_with_a_few_random_indices(self, method):
        """Most of the pattern stays as it is, or no plan would be made."""
        problem = {
            "masked": plans.Problem("masked", (125, 127), 70),
            "masked_narrow": plans.Problem("masked", (251, 253), 3),
            "runs": plans.Problem("runs", (301, 333), 1, density=0.05, run_length=3),
            "scattered": plans.Problem("tiled", (1001, 1333), 3, density=0.04),
            "tiled": plans.Problem("tiled", (37, 140), 70, density=2),
        }[method]
        if problem.kernel == "masked" and plans.library().name == "baseline":
            problem, method = plans.MASKED, "masked"  # narrower ones do not repay a bitmask there
        rng, products = np.random.default_rng(0), plans.products(layouts=[(True, True)])
        arrays = list(map(np.nan_to_num, problem.arrays()))

        def spoil(array):
            # The ends of an array can be wrong and still leave a bitmask possible.
            places = rng.choice([0, -1, *rng.integers(len(array), size=2)], rng.integers(1, 3))
            array = np.array(array)
            array[places] = rng.choice(random_indices(rng, array), len(places))
            return array

        with plans.methods_taken() as taken:
            for name in problem.index._fields * 2:
                # A static pattern's plans are made by a program's first call.
                run = plans.program(products, static=True)
                index = problem.index._replace(**{name: spoil(getattr(problem.index, name))})
                for result in run(index, *arrays).values():
                    self.assertTrue(np.isfinite(result).all())
        self.assertIn(method, taken)
