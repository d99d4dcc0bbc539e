"""ragged_dot, beside a dense product of the same FLOPs, PyTorch's grouped product and JAX's own."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jsparse
from benchmarks import harness, report


class Workload(NamedTuple):
    rows: int
    groups: int
    k: int
    n: int
    of_dense: float | None = None  # the targets, in percent and as a speed-up
    over_torch: float | None = None


_WORKLOADS = {
    "experts-16": Workload(4096, 16, 512, 1024, of_dense=80),
    "experts-64": Workload(4096, 64, 256, 512, over_torch=1.2),
    "experts-decoding": Workload(32, 16, 512, 1024, over_torch=1),
    "experts-odd": Workload(3001, 7, 333, 777),
}


def _arrays(workload: Workload) -> tuple[np.ndarray, ...]:
    """lhs, rhs, the result's gradient, and uneven group sizes."""
    rng, (rows, groups, k, n, *_) = np.random.default_rng(0), workload
    floats = (rng.standard_normal(s, np.float32) for s in ((rows, k), (groups, k, n), (rows, n)))
    return *floats, np.int32(rng.multinomial(rows, rng.dirichlet(np.full(groups, 2.0))))


def _exact(arrays: Any, step: bool) -> list[np.ndarray]:
    lhs, rhs, dy = map(np.float64, arrays[:3])
    xs, dys = (np.split(x, np.cumsum(arrays[3])[:-1]) for x in (lhs, dy))
    results = [np.concatenate(list(map(np.matmul, xs, rhs)))]
    if step:
        results.append(np.concatenate(list(map(np.matmul, dys, rhs.mT))))
        results.append(np.stack([x.T @ own for x, own in zip(xs, dys, strict=True)]))
    return results


def _jax(product: Callable[..., jax.Array], arrays: Any, step: bool) -> harness.Entrant:
    @jax.jit
    def run(lhs: jax.Array, rhs: jax.Array, dy: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        y, pull_back = jax.vjp(lambda *xs: product(*xs, sizes), lhs, rhs)
        return [y, *pull_back(dy)] if step else [y]

    return harness.Entrant(functools.partial(run, *jax.device_put(arrays)), _exact(arrays, step))


def _dense(arrays: Any, step: bool) -> harness.Entrant:
    """Every row goes to the first expert."""
    lhs, rhs, dy, _ = arrays
    return _jax(lambda lhs, rhs, _: lhs @ rhs[0], (lhs, rhs[:1], dy, np.int32([len(lhs)])), step)


def _torch(arrays: Any, step: bool) -> harness.Entrant | None:
    import torch

    lhs, rhs, dy, sizes = map(torch.tensor, arrays)
    if any(size % 4 for size in rhs.shape[1:]):  # it takes only rows of whole 16-byte packs
        return None
    product = functools.partial(torch._grouped_mm, offs=sizes.cumsum(0).int())

    def run() -> list[Any]:
        gradients = [product(dy, rhs.mT), product(lhs.T, dy)] if step else []
        return [product(lhs, rhs), *gradients]

    return harness.Entrant(run, _exact(arrays, step), lambda xs: [x.numpy() for x in xs])


def _row(name: str, step: bool) -> list[str]:
    workload = _WORKLOADS[name]
    arrays = _arrays(workload)
    times = harness.race(
        {
            "jsparse": lambda: _jax(jsparse.ragged_dot, arrays, step),
            "dense": lambda: _dense(arrays, step),
            "torch": harness.UsesMkl(_torch, arrays, step),
            "jax": lambda: _jax(jax.lax.ragged_dot, arrays, step),
        }
    )
    ours, torch_seconds = times.get("jsparse"), report.best(times, ["torch"])[0]
    of_dense = report.ratio(report.ratio(times.get("dense"), ours), 0.01)
    return [
        name,
        "{} x {} by {} x {} x {}".format(workload.rows, workload.k, *workload[1:4]),
        "step" if step else "product",
        *(report.cell(times, entrant) for entrant in ("jsparse", "dense", "torch", "jax")),
        report.verdict(of_dense, workload.of_dense, "%"),
        report.verdict(
            report.ratio(torch_seconds, ours), None if step else workload.over_torch, "x"
        ),
    ]


def table() -> None:
    report.table(
        "Mixture of experts",
        "The time of `ragged_dot` in milliseconds, with uneven groups. Dense multiplies every row "
        "by one matrix, so it has the same FLOPs but reads fewer weights. torch is `_grouped_mm`. "
        f"{report.UNCHECKED_NOTE}",
        [
            "Workload",
            "Shapes",
            "Pass",
            "jsparse",
            "Dense",
            "torch",
            "`jax.lax`",
            "Speed of dense",
            "Speed-up over torch",
        ],
        (
            _row(name, step)
            for name in filter(harness.selected, _WORKLOADS)
            for step in (False, True)
        ),
    )
