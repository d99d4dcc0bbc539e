"""Builds jsparse, then tests, sanitizes and times it on this machine's GPU, in under 8 minutes.

It needs no network and installs nothing: jax, torch, pytest, CMake and the CUDA toolkit must be
there. A failure does not stop it. The results go to report.md, with a log of each check beside it.
"""

import argparse
import hashlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
KERNEL_SOURCES = ("csrc/core", "csrc/cuda", "csrc/ffi")
# Their cases are small enough for compute-sanitizer, and launch every kernel between them.
SMALL_TESTS = ("tests/test_cuda_kernels.py", "tests/test_table_kernels.py")


class Check(NamedTuple):
    name: str
    command: tuple[str, ...]
    environment: tuple[tuple[str, str], ...] = ()
    quoted: bool = False  # whether the report holds its output even if it passes


class Stage(NamedTuple):
    """Checks that run at once, until at most `deadline` seconds after the start of the first."""

    deadline: float
    checks: list[Check]


class Outcome(NamedTuple):
    check: Check
    verdict: str
    seconds: float
    output: str


def stages(build: Path, rehearse: bool) -> list[Stage]:
    python = sys.executable
    backend = "emulator" if rehearse else "gpu"
    pytest = (python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", backend)
    options = (f"-DPython_EXECUTABLE={python}", "-DJSPARSE_CUDA=ON")
    configure = ("cmake", "-S", ".", "-B", str(build), "-G", "Ninja", *options)
    card = f"import jax; print(jax.devices('{'cpu' if rehearse else 'cuda'}')[0].device_kind)"
    small = (*pytest, *SMALL_TESTS)

    def sanitizer(tool: str) -> Check:
        prefix = ("compute-sanitizer", f"--tool={tool}", "--kernel-name=kns=jsparse")
        # XLA probes for features with calls that are meant to fail.
        prefix += ("--report-api-errors=no", "--error-exitcode=1")
        # Each buffer is then an allocation of its own, with bounds that the tool knows.
        allocator = (("XLA_PYTHON_CLIENT_ALLOCATOR", "platform"),)
        return Check(tool, small if rehearse else (*prefix, *small), allocator)

    workers = str(max(1, min(8, len(os.sched_getaffinity(0)) // 2)))
    tests = [
        Check("self-check", (python, "-m", "jsparse"), quoted=True),
        Check("tests", (*pytest, "--numprocesses", workers, "tests")),
        # Even a single call is then captured in a CUDA graph.
        Check("graphs", small, (("XLA_FLAGS", "--xla_gpu_graph_min_graph_size=1"),)),
    ]
    benchmarks = (python, "-m", "benchmarks.gpu", *["--rehearse"] * rehearse)
    return [
        Stage(40, [Check("card", (python, "-c", card), quoted=True), Check("cmake", configure)]),
        Stage(140, [Check("build", ("cmake", "--build", str(build), "--", "-k0"))]),
        Stage(230, tests),
        Stage(310, [sanitizer(tool) for tool in ("memcheck", "racecheck", "synccheck")]),
        Stage(465, [Check("benchmarks", benchmarks, quoted=True)]),
    ]


def run(check: Check, seconds: float, folder: Path) -> Outcome:
    start, log = time.monotonic(), folder / f"{check.name}.log"
    with log.open("w") as file:
        try:
            process = subprocess.Popen(
                check.command,
                cwd=ROOT,
                env={**os.environ, **dict(check.environment)},
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome(check, "failed", 0, str(error))
        try:
            verdict = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    return Outcome(check, verdict, time.monotonic() - start, log.read_text(errors="replace"))


def source_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(path for folder in KERNEL_SOURCES for path in (ROOT / folder).rglob("*.*")):
        digest.update(f"{path.relative_to(ROOT)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def report(title: str, outcomes: list[Outcome]) -> str:
    lines = [f"# {title}", "", f"Kernel sources: `{source_hash()}`", ""]
    lines += ["| Check | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {o.check.name} | {o.verdict} | {o.seconds:.0f} |" for o in outcomes]
    for check, verdict, _, output in outcomes:
        if check.quoted and verdict == "passed":
            lines += ["", f"# {check.name}", "", output.strip()]
        elif verdict != "passed":
            shown = output if check.quoted else output[-3000:]
            lines += ["", f"# {check.name}: {verdict}", "", "```", shown.strip(), "```"]
    return "\n".join(lines) + "\n"


def run_stages(title: str, plan: list[Stage], folder: Path) -> bool:
    """Whether everything passed. The report is rewritten after each stage, in case of a crash."""
    start, outcomes = time.monotonic(), []
    for deadline, checks in plan:
        seconds = max(deadline - (time.monotonic() - start), 0)
        print(f"== {', '.join(check.name for check in checks)}", flush=True)
        with ThreadPoolExecutor(len(checks)) as pool:
            running = [pool.submit(run, check, seconds, folder) for check in checks]
        outcomes += [future.result() for future in running]
        (folder / "report.md").write_text(report(title, outcomes))
    return all(outcome.verdict == "passed" for outcome in outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-report", help="for results")
    parser.add_argument("--build", type=Path, default=ROOT / "build/gpu", help="for the build")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="run on the CPU, with the emulator that JSPARSE_EMULATOR_BUILD names",
    )
    arguments = parser.parse_args()
    if arguments.rehearse and not os.environ.get("JSPARSE_EMULATOR_BUILD"):
        parser.error("--rehearse needs JSPARSE_EMULATOR_BUILD; `make test-cuda` builds one")
    build = arguments.build.resolve()
    os.environ["JSPARSE_LIBRARY_DIR"] = str(build / "lib")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share the card
    arguments.out.mkdir(parents=True, exist_ok=True)

    title = "jsparse on a GPU"
    if arguments.rehearse:
        title = "A rehearsal on the CPU: no GPU and no compute-sanitizer took part"
    passed = run_stages(title, stages(build, arguments.rehearse), arguments.out)
    print((arguments.out / "report.md").read_text())
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
