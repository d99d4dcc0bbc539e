"""ragged_dot, beside a dense product of the same FLOPs, PyTorch's grouped product and JAX's own."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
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
    dtype: str = "float32"


_WORKLOADS = {
    "experts-16": Workload(4096, 16, 512, 1024, of_dense=80),
    "experts-64": Workload(4096, 64, 256, 512, over_torch=1.2),
    "experts-decoding": Workload(32, 16, 512, 1024, over_torch=1),
    "experts-odd": Workload(3001, 7, 333, 777),
}
_FIRST_COLUMNS = ("Workload", "Shapes", "Pass", "jsparse", "Dense", "torch", "`jax.lax`")


def _arrays(workload: Workload) -> tuple[np.ndarray, ...]:
    """lhs, rhs, the result's gradient, and uneven group sizes."""
    rng, (rows, groups, k, n, *_) = np.random.default_rng(0), workload
    floats = (rng.standard_normal(s, np.float32) for s in ((rows, k), (groups, k, n), (rows, n)))
    sizes = np.int32(rng.multinomial(rows, rng.dirichlet(np.full(groups, 2.0))))
    return *(x.astype(jnp.dtype(workload.dtype)) for x in floats), sizes


def _exact(arrays: Any, step: bool) -> list[np.ndarray]:
    lhs, rhs, dy = map(np.float64, arrays[:3])
    xs, dys = (np.split(x, np.cumsum(arrays[3])[:-1]) for x in (lhs, dy))
    results = [np.concatenate(list(map(np.matmul, xs, rhs)))]
    if step:
        results.append(np.concatenate(list(map(np.matmul, dys, rhs.mT))))
        results.append(np.stack([x.T @ own for x, own in zip(xs, dys, strict=True)]))
    return results


def _entrant(run: Any, arrays: Any, step: bool, to_numpy: Any) -> harness.Entrant:
    tolerance = max(2e-5, float(jnp.finfo(arrays[0].dtype).eps))
    return harness.Entrant(run, _exact(arrays, step), lambda xs: list(map(to_numpy, xs)), tolerance)


def _jax(product: Callable[..., jax.Array], arrays: Any, step: bool) -> harness.Entrant:
    @jax.jit
    def run(lhs: jax.Array, rhs: jax.Array, dy: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        y, pull_back = jax.vjp(lambda *xs: product(*xs, sizes), lhs, rhs)
        return [y, *pull_back(dy)] if step else [y]

    return _entrant(functools.partial(run, *jax.device_put(arrays)), arrays, step, np.float32)


def _dense(arrays: Any, step: bool) -> harness.Entrant:
    """Every row goes to the first expert."""
    lhs, rhs, dy, _ = arrays
    return _jax(lambda lhs, rhs, _: lhs @ rhs[0], (lhs, rhs[:1], dy, np.int32([len(lhs)])), step)


def _torch(arrays: Any, step: bool, device: str = "cpu") -> harness.Entrant | None:
    import torch

    dtype = getattr(torch, arrays[0].dtype.name)
    lhs, rhs, dy = (torch.tensor(np.float32(x)).to(device, dtype) for x in arrays[:3])
    ends = torch.tensor(np.cumsum(arrays[3])).to(device, torch.int32)
    product = functools.partial(torch._grouped_mm, offs=ends)

    def run() -> list[Any]:
        gradients = [product(dy, rhs.mT), product(lhs.T, dy)] if step else []
        results = [product(lhs, rhs), *gradients]
        if device == "cuda":
            torch.cuda.synchronize()
        return results

    if any(size * dtype.itemsize % 16 for size in rhs.shape[1:]):  # which it refuses
        return None
    return _entrant(run, arrays, step, lambda x: x.float().cpu().numpy())


def _race(arrays: Any, step: bool, torch: harness.Builder) -> dict[str, float]:
    return harness.race(
        {
            "jsparse": lambda: _jax(jsparse.ragged_dot, arrays, step),
            "dense": lambda: _dense(arrays, step),
            "torch": torch,
            "jax": lambda: _jax(jax.lax.ragged_dot, arrays, step),
        }
    )


def _first_cells(name: str, workload: Workload, step: bool, times: dict[str, float]) -> list[str]:
    return [
        name,
        "{} x {} by {} x {} x {}".format(workload.rows, workload.k, *workload[1:4]),
        "step" if step else "product",
        *(report.cell(times, entrant) for entrant in ("jsparse", "dense", "torch", "jax")),
    ]


def _row(name: str, step: bool) -> list[str]:
    workload = _WORKLOADS[name]
    arrays = _arrays(workload)
    times = _race(arrays, step, harness.UsesMkl(_torch, arrays, step))
    ours, torch_seconds = times.get("jsparse"), report.best(times, ["torch"])[0]
    of_dense = report.ratio(report.ratio(times.get("dense"), ours), 0.01)
    return [
        *_first_cells(name, workload, step, times),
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
        [*_FIRST_COLUMNS, "Speed of dense", "Speed-up over torch"],
        (
            _row(name, step)
            for name in filter(harness.selected, _WORKLOADS)
            for step in (False, True)
        ),
    )


def _gpu_rows(workloads: dict[str, Workload], device: str) -> Iterator[list[str]]:
    def torch(arrays: Any, step: bool) -> harness.Entrant | None:
        try:
            if entrant := _torch(arrays, step, device):
                entrant.run()
        except RuntimeError as error:  # not every card has this product
            harness.missing["_grouped_mm"] = str(error)[:200]
            return None
        return entrant

    for name in filter(harness.selected, workloads):
        arrays = _arrays(workloads[name])
        for step in (False, True):
            times = _race(arrays, step, functools.partial(torch, arrays, step))
            over_jax, over_torch = (
                report.ratio(times.get(peer), times.get("jsparse")) for peer in ("jax", "torch")
            )
            speedups = report.verdict(over_jax, 4, "x"), report.number(over_torch, "x")
            yield [*_first_cells(name, workloads[name], step, times), *speedups]


def gpu_table(device: str) -> None:
    """On the CPU it is a rehearsal, with small sizes."""
    rows, k = (16384, 1024) if device == "cuda" else (256, 32)
    workloads = {
        "experts-16": Workload(rows, 16, k, 4 * k, dtype="bfloat16"),
        "experts-64": Workload(rows, 64, k, k, dtype="bfloat16"),
    }
    report.table(
        "Mixture of experts",
        "Bfloat16 milliseconds for `ragged_dot`, with uneven groups. Dense multiplies every row by "
        "one matrix, and torch is `_grouped_mm`. Each call is waited for.",
        [*_FIRST_COLUMNS, "Over `jax.lax`", "Over torch"],
        _gpu_rows(workloads, device),
    )
