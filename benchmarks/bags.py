"""Embedding bags: the lookup, and a training step with Adagrad."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jsparse.nnx
from benchmarks import harness, report
from benchmarks.harness import Entrant

_RATE, _EPS = 0.01, 1e-3
# Calls take these batches in turn, so that only the hot rows stay in the cache.
_BATCHES = 16
# The table repeats this many random rows, so that a reference needs no copy of it.
_PERIOD = 4099
_H100_BYTES_PER_SECOND = 3.0e12


@dataclasses.dataclass(frozen=True)
class Bags:
    """Bags of Zipf(1.05) ids, whose popular rows are scattered over the table.

    A *step* looks them up, takes the gradient of half the squared distance to `target`, and
    applies Adagrad.
    """

    rows: int = 2_000_000
    bags: int = 4096
    dim: int = 64
    length: int = 20
    # The ids name this many different rows at most.
    vocabulary: int = 2_000_000
    batch_count: int = _BATCHES

    @functools.cached_property
    def batches(self) -> np.ndarray:
        rng = np.random.default_rng(0)
        shares = np.cumsum(np.arange(1, self.vocabulary + 1) ** -1.05)
        ranks = np.searchsorted(
            shares / shares[-1], rng.random((self.batch_count, self.bags * self.length))
        )
        return rng.choice(self.rows, self.vocabulary, replace=False)[ranks].astype(np.int32)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        return np.arange(self.bags + 1, dtype=np.int32) * self.length

    @functools.cached_property
    def target(self) -> np.ndarray:
        return np.random.default_rng(1).standard_normal((self.bags, self.dim), np.float32)

    @functools.cached_property
    def period(self) -> np.ndarray:
        return np.random.default_rng(2).standard_normal((_PERIOD, self.dim), np.float32) / 10

    @functools.cached_property
    def touched(self) -> np.ndarray:
        return np.unique(self.batches[0])

    @functools.cached_property
    def pooled(self) -> np.ndarray:
        slots = self.batches[0].reshape(self.bags, self.length).T
        return sum(self.period[ids % _PERIOD].astype(np.float64) for ids in slots)

    @functools.cached_property
    def _gradient(self) -> np.ndarray:
        gradient = np.zeros((len(self.touched), self.dim))
        for ids in self.batches[0].reshape(self.bags, self.length).T:
            np.add.at(gradient, np.searchsorted(self.touched, ids), self.pooled - self.target)
        return gradient

    def stepped(self, row_wise: bool) -> np.ndarray:
        """The touched rows after the first step."""
        squares = self._gradient**2
        squares = squares.mean(1, keepdims=True) if row_wise else squares
        update = _RATE * self._gradient / (np.sqrt(squares) + _EPS)
        return self.period[self.touched % _PERIOD] - update


def _jax_inputs(problem: Bags) -> tuple[jax.Array, Iterator[jax.Array], jax.Array]:
    table = jax.jit(lambda period: period[jnp.arange(problem.rows) % _PERIOD])(problem.period)
    return table, itertools.cycle(map(jnp.array, problem.batches)), jnp.array(problem.offsets)


def _jsparse_lookup(problem: Bags) -> Entrant:
    table, batches, offsets = _jax_inputs(problem)
    lookup = jax.jit(jsparse.embedding_bag)
    return Entrant(lambda: lookup(table, next(batches), offsets), problem.pooled)


def _loss(pooled: Any, target: Any) -> Any:
    return ((pooled - target) ** 2).sum() / 2


def _by_bag(table: jax.Array, ids: jax.Array, offsets: jax.Array, target: jax.Array) -> Any:
    pooled = jsparse.embedding_bag(table, ids, offsets)
    return jsparse.RowSparse(ids, jax.grad(_loss)(pooled, target), offsets)


def _by_row(table: jax.Array, ids: jax.Array, offsets: jax.Array, target: jax.Array) -> Any:
    rows, local_ids, row_ids = jsparse.gather_rows(table, ids)
    gradient = jax.grad(lambda rows: _loss(jsparse.embedding_bag(rows, local_ids, offsets), target))
    return jsparse.RowSparse(row_ids, gradient(rows))


def _jsparse_step(problem: Bags, gradient: Callable[..., Any]) -> Entrant:
    opt = jsparse.optim.adagrad(_RATE, eps=_EPS, row_wise=True)
    table, batches, offsets = _jax_inputs(problem)
    variables, target = [table, opt.init(table)], jnp.array(problem.target)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(table: jax.Array, state: Any, *batch: jax.Array) -> Any:
        return opt.step(table, gradient(table, *batch), state)

    def run() -> jax.Array:
        variables[:] = step(*variables, next(batches), offsets, target)
        return variables[0]

    return Entrant(run, problem.stepped(row_wise=True), lambda table: table[problem.touched])


def _flax_step(problem: Bags, jit: Callable[..., Any], by_hand: bool = False) -> Entrant:
    """A step of a Flax layer, which also gives the loss."""
    table, batches, offsets = _jax_inputs(problem)
    rngs, target = nnx.Rngs(0), jnp.array(problem.target)
    layer = jsparse.nnx.EmbeddingBag(*table.shape, embedding_init=lambda *_: table, rngs=rngs)
    opt = jsparse.optim.adagrad(_RATE, eps=_EPS, row_wise=True)

    def automatic(layer: Any, optimizer: Any, ids: Any, offsets: Any, target: Any) -> Any:
        loss = jsparse.nnx.value_and_grad(lambda layer: _loss(layer(ids, offsets), target))
        value, grads = loss(layer)
        optimizer.update(layer, grads)
        return layer, optimizer, value

    def written_out(layer: Any, state: Any, ids: Any, offsets: Any, target: Any) -> Any:
        value, dpooled = jax.value_and_grad(_loss)(layer(ids, offsets), target)
        gradient = jsparse.RowSparse(ids, dpooled, offsets)
        rows, state = opt.step(layer.embedding[...], gradient, state)
        layer.embedding.set_value(rows)
        return layer, state, value

    step = jit(written_out if by_hand else automatic, donate_argnums=(0, 1))
    optimizer = jsparse.nnx.Optimizer(layer, optax.identity(), tables=opt)
    held = [layer, opt.init(table) if by_hand else optimizer]

    def run() -> jax.Array:
        *held[:], _ = step(*held, next(batches), offsets, target)
        return held[0].embedding.get_value()

    return Entrant(run, problem.stepped(row_wise=True), lambda table: table[problem.touched])


class _Torch:
    """A problem's inputs, on the kind of device that JAX uses."""

    def __init__(self, problem: Bags) -> None:
        import torch

        self.device = "cuda" if jnp.zeros(()).device.platform == "gpu" else "cpu"
        self.wait = torch.cuda.synchronize if self.device == "cuda" else lambda: None
        period, batches, self.offsets, self.target, self.touched = (
            torch.from_numpy(getattr(problem, name)).to(self.device)
            for name in ("period", "batches", "offsets", "target", "touched")
        )
        self.table = period[torch.arange(problem.rows, device=self.device) % _PERIOD]
        self.batches = itertools.cycle(batches)

    def backward(self, layer: Any) -> None:
        pooled = layer(next(self.batches), self.offsets)
        pooled.backward(pooled.detach() - self.target)


def _torch_layer(inputs: _Torch, trainable: bool) -> Any:
    import torch

    return torch.nn.EmbeddingBag.from_pretrained(
        inputs.table, freeze=not trainable, mode="sum", sparse=True, include_last_offset=True
    )


def _torch_lookup(problem: Bags) -> Entrant:
    inputs = _Torch(problem)
    layer = _torch_layer(inputs, trainable=False)

    def run() -> Any:
        pooled = layer(next(inputs.batches), inputs.offsets)
        inputs.wait()
        return pooled

    return Entrant(run, problem.pooled, lambda pooled: pooled.cpu())


def _torch_step(problem: Bags) -> Entrant:
    """torch has no row-wise Adagrad."""
    import torch

    inputs = _Torch(problem)
    layer = _torch_layer(inputs, trainable=True)
    opt = torch.optim.Adagrad(layer.parameters(), _RATE, eps=_EPS)

    def run() -> None:
        opt.zero_grad()
        inputs.backward(layer)
        with torch.sparse.check_sparse_tensor_invariants(False):
            opt.step()
        inputs.wait()

    # Element by element, a gradient near 0 magnifies its own rounding error by rate / eps.
    expected = problem.stepped(row_wise=False)
    return Entrant(run, expected, lambda _: inputs.table[inputs.touched].cpu(), tolerance=2e-4)


def _fbgemm_layer(inputs: _Torch) -> Any:
    with warnings.catch_warnings(action="ignore"):
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    layer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*inputs.table.shape, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=_RATE,
        eps=_EPS,
    )
    inputs.table = layer.split_embedding_weights()[0].copy_(inputs.table)
    return layer


def _fbgemm_lookup(problem: Bags) -> Entrant:
    import torch

    inputs = _Torch(problem)
    layer = torch.no_grad()(_fbgemm_layer(inputs))
    return Entrant(lambda: layer(next(inputs.batches), inputs.offsets), problem.pooled)


def _fbgemm_step(problem: Bags) -> Entrant:
    inputs = _Torch(problem)
    layer, expected = _fbgemm_layer(inputs), problem.stepped(row_wise=True)
    return Entrant(lambda: inputs.backward(layer), expected, lambda _: inputs.table[inputs.touched])


def _race(problem: Bags, builders: Mapping[str, Callable[[Bags], Entrant]]) -> dict[str, float]:
    uses_mkl = ("torch", "fbgemm") if jax.default_backend() == "cpu" else ()
    return harness.race(
        {
            name: (harness.UsesMkl if name in uses_mkl else functools.partial)(build, problem)
            for name, build in builders.items()
        }
    )


_BY_BAG = functools.partial(_jsparse_step, gradient=_by_bag)
_BY_ROW = functools.partial(_jsparse_step, gradient=_by_row)


def _row(name: str, times: Mapping[str, float], own: str, peer: str, target: float) -> list[str]:
    cells = [report.cell(times, entrant) for entrant in (own, "fbgemm", "torch")]
    speedup = report.ratio(report.best(times, [peer])[0], times.get(own))
    return [name, *cells, f"{report.verdict(speedup, target, 'x')} over {peer}"]


def _rows(problem: Bags) -> Iterator[list[str]]:
    if harness.selected("bag-lookup"):
        entrants = {"jsparse": _jsparse_lookup, "fbgemm": _fbgemm_lookup, "torch": _torch_lookup}
        yield _row("bag-lookup", _race(problem, entrants), "jsparse", "torch", 1)
    if harness.selected("bag-step"):
        entrants = {"jsparse/bags": _BY_BAG, "jsparse/rows": _BY_ROW}
        times = _race(problem, {**entrants, "fbgemm": _fbgemm_step, "torch": _torch_step})
        yield _row("bag-step, `RowSparse` with offsets", times, "jsparse/bags", "fbgemm", 3)
        yield _row("bag-step, `gather_rows`", times, "jsparse/rows", "fbgemm", 1)
    if harness.selected("bag-step-10x"):
        larger = dataclasses.replace(problem, rows=10 * problem.rows)
        times = _race(problem, {"jsparse": _BY_BAG, "jsparse/10x": lambda _: _BY_BAG(larger)})
        cost = report.number(report.ratio(times.get("jsparse/10x"), times.get("jsparse")), "x")
        own = report.milliseconds(times.get("jsparse/10x"))
        yield ["bag-step, 20M rows", own, "-", "-", f"takes {cost} the time of 2M rows"]


def _describe(problem: Bags) -> str:
    return (
        f"Times in milliseconds for {problem.bags} bags of {problem.length} ids each, in a "
        f"float32 table of {problem.rows:,} x {problem.dim}. The ids follow a Zipf distribution "
        "with exponent 1.05. A step consists of the lookup, the gradient and a row-wise Adagrad "
        "update. torch has no row-wise Adagrad, so its step uses the element-wise rule."
    )


def table() -> None:
    header = ("Workload", "jsparse", "fbgemm", "torch", "Speed-up (target)")
    note = f"{_describe(Bags())} {report.UNCHECKED_NOTE}"
    report.table("Embedding bags", note, header, _rows(Bags()))


def _flax_rows(problem: Bags) -> Iterator[list[str]]:
    for name, jit in {"jax.jit": jax.jit, "nnx.jit": nnx.jit}.items():
        if harness.selected(name):
            step = functools.partial(_flax_step, jit=jit)
            by_hand = functools.partial(step, by_hand=True)
            times = _race(problem, {"jsparse": step, "jsparse/hand": by_hand})
            own, peer = times.get("jsparse"), times.get("jsparse/hand")
            speedup = report.verdict(report.ratio(peer, own), 1, "x")
            yield [f"`{name}`", *map(report.milliseconds, (own, peer)), speedup]


def flax_table() -> None:
    header = ("Transformation", "Flax step", "Written by hand", "Speed-up (target)")
    report.table("Embedding bags in Flax", _describe(Bags()), header, _flax_rows(Bags()))


def _gpu_rows(problem: Bags) -> Iterator[list[str]]:
    def cells(times: Mapping[str, float], own: str, target: float | None) -> list[str]:
        speedup = report.ratio(times.get("torch"), times.get(own))
        return [
            *(report.milliseconds(times.get(entrant)) for entrant in (own, "torch")),
            report.verdict(speedup, target, "x"),
        ]

    if harness.selected("bag-lookup"):
        times = _race(problem, {"jsparse": _jsparse_lookup, "torch": _torch_lookup})
        # Each id and its row are read, and each bag is written. Hot rows come from the cache.
        moved = 4 * problem.bags * (problem.length * (problem.dim + 1) + problem.dim)
        share = report.ratio(100 * moved / _H100_BYTES_PER_SECOND, times.get("jsparse"))
        yield ["bag-lookup", *cells(times, "jsparse", None), report.verdict(share, 65, "%")]
    if harness.selected("bag-step"):
        entrants = {"jsparse/bags": _BY_BAG, "jsparse/rows": _BY_ROW, "torch": _torch_step}
        times = _race(problem, entrants)
        yield ["bag-step, `RowSparse` with offsets", *cells(times, "jsparse/bags", 3), "-"]
        yield ["bag-step, `gather_rows`", *cells(times, "jsparse/rows", None), "-"]


def gpu_table(problem: Bags) -> None:
    report.table(
        "Embedding bags",
        f"{_describe(problem)} Each call is waited for.",
        ("Workload", "jsparse", "torch", "Speed-up (target)", "Share of 3.0 TB/s (target)"),
        _gpu_rows(problem),
    )
