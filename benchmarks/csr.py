"""CSR products beside every peer."""

import functools
import os
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from benchmarks import entrants, harness, matrices, report
from benchmarks.problem import Problem

_DATA = flags.DEFINE_string(
    "data", os.environ.get("JSPARSE_DATA"), "A folder with dlmc/*.smtx and matrices/*.mtx."
)

PEERS = ("torch", "torch-sum", "mkl", "scipy", "bcsr", "bcoo", "dense")


class Workload(NamedTuple):
    matrix: Callable[[], Any]
    width: int
    target: float
    step_target: float | None


WORKLOADS = {
    "pruned-90": Workload(lambda: matrices.uniform(4096, 1024, 0.1), 256, 2, 2),
    "pruned-98": Workload(lambda: matrices.uniform(4096, 4096, 0.02), 64, 2, 2),
    "graph": Workload(lambda: matrices.power_law_graph(170_000, 2_300_000), 128, 1.5, 2),
    "stencil": Workload(lambda: matrices.stencil(64), 1, 1, None),
}


@functools.cache
def _problem(name: str) -> Problem:
    return Problem(WORKLOADS[name].matrix(), WORKLOADS[name].width)


def _rows(step: bool) -> Iterator[list[str]]:
    for name, workload in WORKLOADS.items():
        target = workload.step_target if step else workload.target
        if not harness.selected(name) or target is None:
            continue
        times = harness.race(entrants.builders(("jsparse", *PEERS), _problem(name), step))
        speedup = report.ratio(report.best(times, PEERS)[0], times.get("jsparse"))
        cells = [report.milliseconds(times.get(entrant)) for entrant in ("jsparse", *PEERS)]
        yield [name, *cells, report.verdict(speedup, target, "x")]


_HEADER = ("Workload", "jsparse", *PEERS, "Speed-up over the best (target)")


def forward_table() -> None:
    report.table("CSR product", "`A @ x` in float32. Milliseconds.", _HEADER, _rows(step=False))


def step_table() -> None:
    note = "The product and the gradients of both operands, in float32. Milliseconds."
    report.table("CSR step", note, _HEADER, _rows(step=True))


def _real_rows(folder: Path) -> Iterator[list[str]]:
    for collection, width in (("dlmc", 256), ("matrices", 1), ("matrices", 64)):
        speedups = []
        for path in sorted((folder / collection).glob("*mtx")):
            if not (harness.selected(collection) | harness.selected(path.stem)):
                continue
            problem = Problem(matrices.read(path), width)
            times = harness.race(entrants.builders(("jsparse", *PEERS), problem))
            (peer, peer_cell), own = report.best(times, PEERS), times.get("jsparse")
            speedups.append(report.ratio(peer, own))
            cells = [report.milliseconds(own), peer_cell, report.number(speedups[-1], "x")]
            yield [path.stem, str(problem.matrix.nnz), str(width), *cells]
        if speedups and None not in speedups:
            mean = report.number(statistics.geometric_mean(speedups), "x")
            yield [f"**{collection}, geometric mean**", "", str(width), "", "", f"**{mean}**"]


def real_table() -> None:
    if not _DATA.value or not any(Path(_DATA.value).glob("*/*mtx")):
        print("\nNo real matrices: give their folder with --data or JSPARSE_DATA.")
        return
    report.table(
        "Real matrices",
        "`A @ x` on each file's pattern, in float32. Milliseconds, the call's overhead included.",
        ("Matrix", "Entries", "Width", "jsparse", "Best peer", "Speed-up"),
        _real_rows(Path(_DATA.value)),
    )
