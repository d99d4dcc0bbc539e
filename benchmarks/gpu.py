"""Prints the GPU tables as Markdown: jsparse beside cuSPARSE, cuBLAS and torch's Triton kernels.

python -m benchmarks.gpu
python -m benchmarks.gpu --entrants=jsparse
python -m benchmarks.gpu --tables=bsr --workloads=tenth-32
"""

import functools
import os
import statistics
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

# JAX and torch share the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import torch
from absl import app, flags, logging

import jsparse
from benchmarks import algebra, bags, gpu_attention, harness, matrices, ragged, report, tensor_train
from benchmarks.harness import Entrant

_REHEARSE = flags.DEFINE_bool("rehearse", False, "Run small sizes on the CPU, to test this script.")

# Launched back to back, so that the time is the card's and not that of the wait for it.
_CALLS = 10
_OPS = ("A @ x", "x @ A.T", "sddmm")
# About this many of a product's columns are compared with float64.
_CHECKED_COLUMNS = 32

# The rows and tables that raised an error.
_failures: list[str] = []


def _size(full: int, small: int) -> int:
    return small if _REHEARSE.value else full


def _device() -> str:
    return "cpu" if _REHEARSE.value else "cuda"


def _repeated(call: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        for _ in range(_CALLS):
            output = call()
        if isinstance(output, torch.Tensor) and output.is_cuda:
            torch.cuda.synchronize()
        return output

    return run


def _to_numpy(output: torch.Tensor) -> Any:
    dense = output if output.layout == torch.strided else output.values()
    return dense.to(torch.promote_types(dense.dtype, torch.float32)).cpu().numpy()


def _torch_op(op: str, matrix: torch.Tensor, x: torch.Tensor, dy: torch.Tensor) -> Any:
    """A call of `op`, with its operands laid out as jsparse gets them, and so its result."""
    if op == "A @ x":
        return lambda: matrix @ x
    if op == "x @ A.T":
        rows = x.T.contiguous()
        if matrix.layout == torch.sparse_csr:
            return lambda: (matrix @ rows.T).T.contiguous()
        return lambda: torch.nn.functional.linear(rows, matrix)
    if op == "x @ A":
        rows = dy.T.contiguous()
        if matrix.layout == torch.sparse_csr:
            transposed = matrix.t().to_sparse_csr()  # outside the timing, as is our column order
            return lambda: (transposed @ rows.T).T.contiguous()
        return lambda: rows @ matrix
    if matrix.layout == torch.strided:
        return lambda: dy @ x.T
    if matrix.layout == torch.sparse_csr:
        return lambda: torch.sparse.sampled_addmm(matrix, dy, x.T, beta=0)
    from torch.sparse._triton_ops import sampled_addmm

    return lambda: sampled_addmm(matrix, dy, x.T, beta=0)


class Operands:
    """A matrix, x [columns, width] and dy [rows, width], for both libraries."""

    def __init__(self, matrix: Any, width: int, dtype: str) -> None:
        self.matrix, self.dtype, self.blocked = matrix, dtype, matrix.format == "bsr"
        self.tolerance = max(2e-5, float(jnp.finfo(dtype).eps))
        own = {"device": _device(), "dtype": getattr(torch, dtype)}
        torch.manual_seed(0)
        self.dy, self.x = (torch.randn(features, width, **own) for features in matrix.shape)
        # An odd step reaches every place within a tile.
        self.checked = slice(None, None, width // _CHECKED_COLUMNS | 1)
        self.values = torch.from_numpy(matrix.data).to(**own)
        self.index = [torch.from_numpy(a).to(_device()) for a in (matrix.indptr, matrix.indices)]

    def _sparse(self, values: torch.Tensor) -> torch.Tensor:
        build = torch.sparse_bsr_tensor if self.blocked else torch.sparse_csr_tensor
        return build(*self.index, values, self.matrix.shape, check_invariants=False)

    def _to_jax(self, tensor: torch.Tensor) -> jax.Array:
        return jnp.asarray(_to_numpy(tensor)).astype(self.dtype)

    @functools.cached_property
    def _ours(self) -> Any:
        kind = jsparse.BSR if self.blocked else jsparse.CSR
        return kind.from_scipy(self.matrix).with_values(self._to_jax(self.values))

    @functools.cached_property
    def _our_x(self) -> jax.Array:
        return self._to_jax(self.x)

    def _checked_part(self, op: str, output: Any) -> Any:
        if op == "sddmm" or output.ndim == 1:
            return output
        return output[:, self.checked] if op == "A @ x" else output[self.checked]

    def _read(self, op: str, output: torch.Tensor) -> Any:
        if op == "sddmm" and output.layout == torch.strided:
            indptr, cols = (array.long() for array in self.index)
            blocks = output.view(len(indptr) - 1, self.values.shape[1], -1, self.values.shape[2])
            output = blocks[torch.repeat_interleave(indptr.diff()), :, cols]
        return _to_numpy(output)

    def _jsparse(self, op: str, expected: Any) -> Entrant:
        A, x = self._ours, self._our_x
        if op == "sddmm" and self.blocked:
            # The kernel reads b in place, whereas a transpose under jit would be a copy.
            function = jax.jit(lambda A, dy, b: jsparse.sddmm(dy, b, A.pattern).values)
            arguments = (A, self._to_jax(self.dy), x.T)
        elif op == "sddmm":
            function = jax.jit(lambda A, dy, x: jsparse.sddmm(dy, x.T, A.pattern).values)
            arguments = (A, self._to_jax(self.dy), x)
        elif op == "A @ x":
            function, arguments = jax.jit(lambda A, x: A @ x), (A, x)
        elif op == "x @ A":
            function, arguments = jax.jit(lambda A, x: x @ A), (A, self._to_jax(self.dy).T)
        else:
            function, arguments = jax.jit(lambda A, x: x @ A.T), (A, x.T)
        run = _repeated(functools.partial(function, *arguments))
        return Entrant(
            run, expected, lambda y: self._checked_part(op, y).astype("float32"), self.tolerance
        )

    def _peer(self, name: str, op: str, matrix: torch.Tensor, expected: Any) -> Entrant | None:
        x = self.x.squeeze(1) if op == "A @ x" else self.x  # a vector gets cuSPARSE's SpMV
        try:
            run = _repeated(_torch_op(op, matrix, x, self.dy))
            run()
        except Exception as error:  # a peer that cannot run must not cost the rest of the table
            harness.missing[f"{name}, {op}"] = f"{type(error).__name__}: {error}"[:200]
            return None

        def read(output: torch.Tensor) -> Any:
            return self._read(op, self._checked_part(op, output)).reshape(expected.shape)

        return Entrant(run, expected, read, self.tolerance)

    def race(self, op: str, with_dense: bool) -> dict[str, float]:
        """Seconds per call. The reference is torch's in float64."""
        exact = self._sparse(self.values.double())
        exact = exact.to_dense() if self.blocked else exact
        x, dy = (dense if op == "sddmm" else dense[:, self.checked] for dense in (self.x, self.dy))
        expected = self._read(op, _torch_op(op, exact, x.double().contiguous(), dy.double())())
        peers = {"torch": self._sparse(self.values)}
        if with_dense:
            peers["dense"] = exact.to_dense().to(self.values.dtype)
        builders = {"jsparse": functools.partial(self._jsparse, op, expected)}
        for name, matrix in peers.items():
            builders[name] = functools.partial(self._peer, name, op, matrix, expected)
        return {name: seconds / _CALLS for name, seconds in harness.race(builders).items()}


def _fail(name: str, error: Exception) -> str:
    """Records an error, for the exit status, and describes it."""
    _failures.append(f"{name}:\n{''.join(traceback.format_exception(error, limit=-3))}")
    return f"**Failed:** {type(error).__name__}: {error}"[:300]


def _missing_peers() -> list[str]:
    """The reasons that have not been printed yet."""
    reasons = [f"Missing peer: {name} ({reason})." for name, reason in harness.missing.items()]
    harness.missing.clear()
    return reasons


def _races(
    name: str,
    matrix: Callable[[], Any],
    width: int,
    dtype: str,
    ops: Sequence[str],
    *,
    with_dense: bool = False,
) -> Iterator[tuple[str, dict[str, float], str]]:
    """Each op with its times, and a cell that says why any are absent."""
    operands = None
    for op in ops if harness.selected(name) else ():
        times, notes = {}, []
        try:
            operands = operands or Operands(matrix(), width, dtype)
            times = operands.race(op, with_dense)
        except Exception as error:
            notes.append(_fail(f"{name}, {op}", error))
        yield op, times, " ".join(" ".join(notes + _missing_peers()).replace("|", "/").split())


def _speedup(times: Mapping[str, float], peer: str) -> float | None:
    return report.ratio(times.get(peer), times.get("jsparse"))


def _milliseconds(times: Mapping[str, float], *names: str) -> list[str]:
    return [report.milliseconds(times.get(name)) for name in names]


def _csr_rows() -> Iterator[list[str]]:
    side, batch, nodes = _size(4096, 128), _size(4096, 16), _size(1_700_000, 500)
    workloads = {
        "pruned-90": (lambda: matrices.uniform(side, side // 4, 0.1), batch, _OPS),
        "pruned-98": (lambda: matrices.uniform(side, side, 0.02), batch, _OPS),
        "stencil": (lambda: matrices.stencil(_size(100, 5)), 1, _OPS[:1]),
        "graph": (lambda: matrices.power_law_graph(nodes, nodes * 230 // 17), 128, _OPS[::2]),
    }
    speedups = []
    for name, (matrix, width, ops) in workloads.items():
        for op, times, notes in _races(name, matrix, width, "float32", ops):
            speedups.append(_speedup(times, "torch"))
            cells = _milliseconds(times, "jsparse", "torch")
            yield [name, str(width), f"`{op}`", *cells, report.number(speedups[-1], "x"), notes]
    if speedups and None not in speedups:
        mean = report.verdict(statistics.geometric_mean(speedups), 1.2, "x")
        yield ["**Geometric mean (target)**", "", "", "", "", mean, ""]


def csr_table() -> None:
    header = ("Workload", "Width", "Op", "jsparse", "cuSPARSE", "Speed-up", "Notes")
    note = "Float32 milliseconds. cuSPARSE runs through torch. Results are row-major for both."
    report.table("CSR", note, header, _csr_rows())


def _pruned_rows() -> Iterator[list[str]]:
    shape, batch = (_size(768, 48), _size(3072, 192)), _size(4096, 16)
    for sparsity in (50, 70, 90):
        name = f"layer-{sparsity}"
        matrix = functools.partial(matrices.uniform, *shape, 1 - sparsity / 100)
        ops = ("x @ A", "x @ A.T")
        for op, times, notes in _races(name, matrix, batch, "float32", ops, with_dense=True):
            speedups = (report.number(_speedup(times, peer), "x") for peer in ("torch", "dense"))
            cells = _milliseconds(times, "jsparse", "torch", "dense")
            yield [name, f"`{op}`", *cells, *speedups, notes]


def pruned_table() -> None:
    peers = ("cuSPARSE", "cuBLAS", "Over cuSPARSE", "Over cuBLAS")
    report.table(
        "Pruned weights",
        "Milliseconds in full float32, for a 768 x 3072 CSR matrix and a batch of 4096. The "
        "workload's name gives the sparsity in percent. `x @ A` is a layer, and `x @ A.T` is the "
        "gradient of its input.",
        ("Workload", "Op", "jsparse", *peers, "Notes"),
        _pruned_rows(),
    )


def _bsr_rows() -> Iterator[list[str]]:
    # With a smaller batch, Triton's Python wrappers would take longer than the card.
    side, batch = _size(4096, 512), _size(32768, 64)
    for block in (16, 32, 64, 128):
        name, matrix = f"tenth-{block}", functools.partial(matrices.uniform, side, side, 0.1, block)
        for op, times, notes in _races(name, matrix, batch, "bfloat16", _OPS, with_dense=True):
            yield [
                name,
                f"`{op}`",
                *_milliseconds(times, "jsparse", "torch", "dense"),
                report.verdict(_speedup(times, "torch"), 1, "x"),
                report.verdict(_speedup(times, "dense"), 1.5 if block >= 32 else None, "x"),
                notes,
            ]


def bsr_table() -> None:
    report.table(
        "Block-sparse",
        "Bfloat16 milliseconds, at 10% density and a batch of 32768. The workload's name gives "
        "the block size. In `sddmm`, the right operand is row-major for jsparse and a `.T` view "
        "for torch, so that neither copies it.",
        ("Workload", "Op", "jsparse", "Triton", "cuBLAS", "Over Triton", "Over cuBLAS", "Notes"),
        _bsr_rows(),
    )


def bag_table() -> None:
    rows = _size(2_000_000, 500)
    bags.gpu_table(bags.Bags(rows, bags=_size(131_072, 16), vocabulary=rows))


def train_table() -> None:
    tensor_train.table({"tt-step": tensor_train.Train(bags=_size(4096, 4))})


_ALL_TABLES = {
    "bsr": bsr_table,
    "bags": bag_table,
    "csr": csr_table,
    "pruned": pruned_table,
    "ragged": lambda: ragged.gpu_table(_device()),
    "tensor-train": train_table,
    "spgemm": lambda: algebra.gpu_table(_device()),
    # Last, since FlexAttention is slow to compile.
    "attention": lambda: gpu_attention.table(_device()),
}
_TABLES = flags.DEFINE_list("tables", list(_ALL_TABLES), "Tables to print.")
flags.adopt_module_key_flags(harness)


def main(argv: list[str]) -> None:
    if len(argv) > 1 or not set(_TABLES.value) <= set(_ALL_TABLES):
        raise app.UsageError(f"The tables are {', '.join(_ALL_TABLES)}; see --help.")
    logging.set_verbosity(logging.WARNING)
    try:
        jax.config.update("jax_default_device", jax.devices(_device())[0])
    except RuntimeError as error:
        raise app.UsageError(f"JAX has no GPU ({error}). --rehearse runs without one.") from None
    # The portable lowering's times must not pass for the kernels'.
    warnings.filterwarnings("error", "jsparse is using")
    warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta")
    if _REHEARSE.value:
        print("A rehearsal on the CPU, whatever the columns say. The figures mean nothing.\n")
    print(report.environment(("jax", "torch", "triton")))
    for name in _TABLES.value:
        try:
            _ALL_TABLES[name]()
        except Exception as error:
            print(f"\nThe {name} table: {_fail(name, error)}", flush=True)
        for reason in _missing_peers():
            print(f"\n{reason}", flush=True)
    if _failures:
        raise SystemExit("\n".join(["\nThese failed.\n", *_failures]))
    if unmatched := harness.unmatched_flags():
        raise app.UsageError("\n".join(unmatched))


if __name__ == "__main__":
    app.run(main)
