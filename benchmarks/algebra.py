"""Sparse algebra: the product of two sparse matrices, aggregation, and building a graph."""

import functools
import itertools
import statistics
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jsparse
from benchmarks import csr, harness, matrices, report
from benchmarks.harness import Entrant

# A data loader builds many graphs in a row.
_GRAPHS = 32


def _row(
    name: str, times: Mapping[str, float], own: str, peer: str, target: float | None
) -> list[str]:
    speedup = report.ratio(times.get(peer), times.get(own))
    cells = report.milliseconds(times.get(own)), f"{report.milliseconds(times.get(peer))} {peer}"
    return [name, *cells, report.verdict(speedup, target, "x")]


def _torch_product(matrix: Any, device: str = "cpu") -> Entrant:
    import torch

    warnings.filterwarnings("ignore", "Sparse .* (tensor support|invariant checks)")
    a, b = (
        torch.sparse_csr_tensor(own.indptr, own.indices, own.data, own.shape, device=device)
        for own in (matrix, matrix.T.tocsr())
    )
    ones = np.ones(matrix.shape[0])

    def run() -> Any:
        product = a @ b
        if device == "cuda":
            torch.cuda.synchronize()
        return product

    return Entrant(
        run, matrix @ (matrix.T @ ones), lambda c: c.cpu().double() @ torch.from_numpy(ones)
    )


def _race_products(matrix: Any, device: str = "cpu") -> dict[str, float]:
    matrix = scipy.sparse.csr_array(abs(matrix), dtype=np.float32)
    matrix.sum_duplicates()
    matrix.data = np.random.default_rng(0).uniform(1, 2, matrix.nnz).astype(np.float32)
    ones = np.ones(matrix.shape[0])
    expected, A = matrix @ (matrix.T @ ones), jsparse.CSR.from_scipy(matrix)
    pattern = (A @ A.T).pattern

    def entrant(
        run: Any, read: Any = lambda values: jsparse.CSR(values, pattern).to_scipy()
    ) -> Any:
        return lambda: Entrant(run, expected, lambda output: read(output) @ ones)

    traced = jax.jit(lambda A: jsparse.spgemm(A, A.T, capacity=pattern.capacity).values)
    builders = {
        "jsparse/known": entrant(functools.partial(jax.jit(lambda A: (A @ A.T).values), A)),
        "torch": functools.partial(_torch_product, matrix, device),
    }
    if device == "cpu":
        builders |= {
            "jsparse/new": entrant(lambda: (A @ A.T).values),
            "jsparse/traced": entrant(functools.partial(traced, A.dynamic())),
            "scipy": entrant(lambda: matrix @ matrix.T, lambda product: product),
            "torch": harness.UsesMkl(_torch_product, matrix),
        }
    return harness.race(builders)


def _product_rows() -> Iterator[list[str]]:
    cases = {
        "known pattern": ("known", 2),
        "finding the pattern": ("new", 0.5),
        "traced pattern": ("traced", None),
    }
    groups = {
        "real matrices": [own for own in csr.real_matrices("matrices").values() if own.nnz > 10_000]
    }
    if harness.selected("stencil"):
        groups = {"stencil": [matrices.stencil(40)], **groups}
    for name, group in groups.items():
        if races := list(map(_race_products, group)):
            times = {key: statistics.geometric_mean(own[key] for own in races) for key in races[0]}
            for label, (own, target) in cases.items():
                yield _row(f"`A @ A.T`, {name}, {label}", times, f"jsparse/{own}", "scipy", target)
            times["torch"] = report.best(times, ["torch"])[0]
            yield _row(f"`A @ A.T`, {name}, known pattern", times, "jsparse/known", "torch", None)


def _aggregate_rows(
    edges: int = 1_000_000, nodes: int = 100_000, dim: int = 64
) -> Iterator[list[str]]:
    rng = np.random.default_rng(0)
    rows, messages = (
        np.sort(rng.integers(nodes, size=edges)),
        rng.standard_normal((edges, dim), np.float32),
    )
    pattern = jsparse.Pattern.from_coo(rows, np.zeros(edges, int), (nodes, 1)).dynamic()
    sums = (
        scipy.sparse.csr_array((np.ones(edges), (rows, np.arange(edges))), (nodes, edges))
        @ messages
    )
    segment_sum = functools.partial(
        jax.ops.segment_sum, num_segments=nodes, indices_are_sorted=True
    )

    def entrant(function: Any, index: Any, gradient: bool) -> Entrant:
        def loss(*arguments: Any) -> jax.Array:
            return (function(*arguments) ** 2).sum() / 2

        run = jax.jit(jax.grad(loss) if gradient else function)
        return Entrant(
            functools.partial(run, jnp.asarray(messages), index), sums[rows] if gradient else sums
        )

    for label, gradient, target in (
        ("`aggregate`", False, 1.5),
        ("`aggregate` and its gradient", True, 1),
    ):
        times = harness.race(
            {
                "jsparse": functools.partial(entrant, jsparse.aggregate, pattern, gradient),
                "segment_sum": functools.partial(entrant, segment_sum, jnp.asarray(rows), gradient),
            }
        )
        yield _row(label, times, "jsparse", "segment_sum", target)


def _building_row(edges: int = 5000, nodes: int = 1000) -> list[str]:
    """Each graph has another number of edges, of which the last have no weight."""
    rows, cols = np.random.default_rng(0).integers(nodes, size=(2, 2 * edges))
    weights, shape = np.float32(np.arange(2 * edges) < edges), (nodes, nodes)
    expected, counts = np.bincount(rows, weights, nodes), itertools.cycle(range(edges, edges + 999))

    def ours() -> Any:
        n = next(counts)
        return jsparse.CSR.from_coo(rows[:n], cols[:n], weights[:n], shape, capacity=8192)

    def theirs() -> Any:
        n = next(counts)
        return scipy.sparse.coo_array((weights[:n], (rows[:n], cols[:n])), shape).tocsr()

    def entrant(build: Any) -> Entrant:
        return Entrant(
            lambda: [build() for _ in range(_GRAPHS)], expected, lambda all: all[0].sum(1)
        )

    builders = {"jsparse": ours, "scipy": theirs}
    race = harness.race({name: functools.partial(entrant, own) for name, own in builders.items()})
    times = {name: time / _GRAPHS for name, time in race.items()}
    return _row("Building a graph of 5,000 edges", times, "jsparse", "scipy", None)


def _rows() -> Iterator[list[str]]:
    yield from _product_rows()
    if harness.selected("aggregate"):
        yield from _aggregate_rows()
    if harness.selected("building"):
        yield _building_row()


def table() -> None:
    header = ("Workload", "jsparse", "Peer", "Speed-up (target)")
    report.table("Sparse algebra", "Milliseconds, in float32.", header, _rows())


def gpu_table(device: str) -> None:
    """On the CPU it is a rehearsal, with a small matrix."""

    def rows() -> Iterator[list[str]]:
        if harness.selected("stencil"):
            times = _race_products(matrices.stencil(50 if device == "cuda" else 5), device)
            yield _row("stencil", times, "jsparse/known", "torch", None)

    report.table(
        "Sparse x sparse",
        "Float32 milliseconds for `A @ A.T`. jsparse knows the result's pattern, and cuSPARSE, "
        "which runs through torch, finds it in every call.",
        ("Workload", "jsparse", "Peer", "Speed-up"),
        rows(),
    )
