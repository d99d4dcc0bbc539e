"""Programs that test_threads.py runs in processes of their own: `python -m support.threads`."""

import argparse
import faulthandler
import hashlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jsparse

from support import attention, attention_options, kernels, plans, ragged, tables
from support.kernels import Case

# Each is enough work to be shared among threads.
CASES = [
    Case((4000, 3000), 300_000, width=1, skewed=True),
    Case((9, 3000), 100_000, width=6, skewed=True),
    Case((700, 600), 40_000, width=140, padding=9),
    Case((9000, 9000), 60_000, width=70, dtype="bfloat16"),
    Case((5, 400), 3000, (8, 8), 40, skewed=True),
    Case((40, 40), 800, (32, 32), 2),
    Case((9, 8), 30, (32, 32), 600),
    Case((4000, 3000), 200_000, width=1, dtype="complex64", skewed=True),
    Case((700, 600), 20_000, width=70, dtype="complex128", skewed=True),
    Case((300, 400), 3000, (4, 8), 40, "complex64"),
]
PLANNED = [
    plans.Problem("masked", (1020, 2170), 1),
    plans.Problem("masked", (510, 630), 9, "bfloat16"),
    plans.Problem("masked", (250, 380), 400),
    plans.Problem("runs", (2000, 1000), 1, density=0.05, run_length=3),
    plans.Problem("tiled", (600, 300), 330, density=0.5),
    plans.Problem("tiled", (20, 5000), 200, density=1),
]
# The gradient takes one pass with a pool of 1, two with a pool of 7, and either with a pool of 2.
ATTENTION = [
    attention.Problem((100, 24), 330, 410, 40, heads=4, causal=True, lengths=(300,), per_head=True),
    attention.Problem((8, 8), 300, 300, 20, "bfloat16", key_heads=1),
    attention.Problem((1, 5), 200, 300, 20, key_heads=1),
]
# Rows that are split, and the gradients of a shared bias, of a bias for each key, and of slopes.
ATTENTION_OPTIONS = [
    attention_options.Case(None, 1, 9000, 40, alibi=True, dropout=0.1),
    attention_options.Case(None, 200, 300, 20, batch=2, documents="packed", bias="qk", alibi=True),
    attention_options.Case((8, 8), 300, 300, 20, key_heads=1, bias="k", alibi=True),
    attention_options.Case((8, 8), 300, 300, 20, bias="blocks per head", alibi=True),
]


def digest(results):
    return hashlib.sha256(
        b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(results))
    ).hexdigest()


def print_digests():
    for result in kernels.run([kernels.operands(case) for case in CASES]):
        print(digest(result))
    for problem in PLANNED:
        run = plans.program(plans.products(layouts=[(True, True)]), static=True)
        with plans.counting() as made:
            print(digest(list(run(problem.index, *problem.arrays()).values())))
        assert problem.kernel in made or plans.library().name == "baseline", problem
    print(digest(tables.large_step()))
    problem = ragged.Problem((300, 3, 0, 530), 900, 300, 250)
    y, pull_back = jax.vjp(
        lambda *xs: jsparse.ragged_dot(*xs, problem.sizes), *problem.arrays()[:2]
    )
    print(digest([y, pull_back(y)]))
    print(digest(attention.run(ATTENTION)))
    print(digest([jax.jit(case.step)(*case.arrays) for case in ATTENTION_OPTIONS]))


def call_from_several_threads():
    """Prints how many different results the calls gave."""

    @jax.jit
    def function(index, values, *dense):
        # After large element-wise work, XLA runs a kernel on one of its pool's own threads.
        return kernels.every_variant(index, values, *jax.tree.map(jnp.tanh, dense))

    operands = jax.device_put(
        kernels.both_layouts(kernels.operands(Case((700, 600), 8000, width=140)))
    )
    alone = digest(function(*operands))
    with ThreadPoolExecutor(4) as pool:
        print(len({alone, *pool.map(lambda _: digest(function(*operands)), range(32))}))


def call_with_full_queues():
    """Prints how many calls of a planned product went wrong, in a pool of two busy threads.

    The product's helpers pile up in the pool's queues, which hold 1,024 tasks each. After that, the
    pool runs each new one on the thread that schedules it.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    held, released = threading.Semaphore(0), threading.Event()

    def hold_if_in_pool(value):
        if not threading.current_thread().name.startswith("caller"):
            held.release()
            released.wait()
        return value

    @jax.jit
    def hold(large):
        # After large element-wise work, XLA may run the callback on one of its pool's threads.
        value = jnp.tanh(large)[3:].sum(0).max()
        return jax.pure_callback(hold_if_in_pool, value, value)

    def hold_a_thread():
        while not released.is_set():
            hold(large).block_until_ready()

    problem, large = plans.Problem("masked", (250, 250), 160), jnp.ones((3000, 3000))
    values, _, x = problem.arrays()
    A, product = jsparse.CSR(values, problem.pattern()), jax.jit(lambda A, x: A @ x)
    alone = np.asarray(product(A, x))
    with ThreadPoolExecutor(2, "caller") as callers:
        try:
            for _ in range(2):
                caller = callers.submit(hold_a_thread)
                if not held.acquire(timeout=8):
                    released.set()
                    caller.result()
                    return print("idle")
            print(sum(not np.array_equal(product(A, x), alone) for _ in range(2500)))
        finally:
            released.set()


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)  # in case of a deadlock
    parser = argparse.ArgumentParser()
    parser.add_argument("--cores", type=int, help="how many cores to run on")
    cores = parser.parse_args().cores
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    call_from_several_threads()
    print_digests()
