"""Builds jsparse, then tests, sanitizes and times it on this machine's GPU, in under 8 minutes.

It needs no network and installs nothing: jax, torch, pytest, CMake and the CUDA toolkit must be
there. A failure does not stop it. The results go to report.md, and all output to log.txt.

All stages may not fit in one run. These two are meant to finish everything between them:

    python .ci/gpu.py --stages tests timings graphs
    python .ci/gpu.py --stages sanitizers peers
"""

import argparse
import contextlib
import hashlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 465
# A check is interrupted this long before it is killed, so that pytest can print its failures.
GRACE_SECONDS = 5
KERNEL_SOURCES = ("csrc/core", "csrc/cuda", "csrc/ffi")
# Their cases are small enough for compute-sanitizer, and launch every kernel between them.
SMALL_TESTS = (
    "tests/cuda/test_cuda_attention.py",
    "tests/cuda/test_cuda_buffers.py",
    "tests/cuda/test_cuda_kernels.py",
    "tests/cuda/test_cuda_tiled.py",
    "tests/matrices/test_ragged.py",
    "tests/matrices/test_reductions.py",
    "tests/matrices/test_spgemm.py",
    "tests/embeddings/test_table_kernels.py",
)
CORRUPT_TESTS = ("tests/integration/test_corrupt_indices.py", "tests/integration/test_fuzz.py")
# In the order in which they run. Ours are timed early, since the peers are slow to compile.
STAGES = ("tests", "timings", "graphs", "sanitizers", "peers")


class Check(NamedTuple):
    name: str
    command: tuple[str, ...]
    environment: tuple[tuple[str, str], ...] = ()
    quoted: bool = False  # whether the report holds its output even if it passes


class Stage(NamedTuple):
    """Checks that run at once, for at most `share` of the time that earlier stages have left."""

    share: float
    checks: list[Check]


class Outcome(NamedTuple):
    check: Check
    verdict: str
    seconds: float
    output: str


def conformance_tests() -> list[str]:
    """The files with cases for each back end. Others import packages that may not be installed."""
    paths = sorted(ROOT.glob("tests/**/test_*.py"))
    found = [str(p.relative_to(ROOT)) for p in paths if "backends.on_each" in p.read_text()]
    if not found:
        raise FileNotFoundError(f"No test under {ROOT / 'tests'} uses backends.on_each.")
    return found


def architectures() -> str:
    """Those of this machine's cards, such as "90". Without any, the build's default."""
    query = ("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return ";".join(sorted({line.replace(".", "") for line in listed.stdout.split()}))


def build_stages(build: Path, cards: str) -> list[Stage]:
    options = (f"-DPython_EXECUTABLE={sys.executable}", "-DJSPARSE_CUDA=ON")
    options += (f"-DJSPARSE_CUDA_ARCHITECTURES={cards}",)
    configure = ("cmake", "-S", ".", "-B", str(build), "-G", "Ninja", *options)
    targets = ("--target", "jsparse_baseline", "jsparse_cuda")
    # Everything depends on these two, so they may take most of the time.
    return [
        Stage(0.5, [Check("cmake", configure)]),
        Stage(0.8, [Check("build", ("cmake", "--build", str(build), *targets, "--", "-k0"))]),
    ]


def sanitizer(tool: str, tests: tuple[str, ...], rehearse: bool) -> Check:
    prefix = ("compute-sanitizer", f"--tool={tool}", "--kernel-name=kns=jsparse")
    # XLA probes for features with calls that are meant to fail.
    prefix += ("--report-api-errors=no", "--error-exitcode=1")
    # Collecting the tests delays the first CUDA call beyond the tool's default limit.
    prefix += ("--launch-timeout=120",)
    # A program's arguments and results are then allocations of their own, with bounds that the
    # tool knows. Its temporaries, scratch among them, still share one allocation.
    allocator = (("XLA_PYTHON_CLIENT_ALLOCATOR", "platform"),)
    name = f"{tool} of {', '.join(Path(test).stem.removeprefix('test_') for test in tests)}"
    command = (*pytest(rehearse), *tests)
    return Check(name, command if rehearse else (*prefix, *command), allocator)


def pytest(rehearse: bool) -> tuple[str, ...]:
    options = (
        "-v",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "-k",
        "emulator" if rehearse else "gpu",
    )
    # One process may read a cache entry that another is still writing. It then compiles.
    options += ("-W", "ignore:Error reading persistent compilation cache entry")
    return (sys.executable, "-m", "pytest", *options)


def stages(names: Collection[str], rehearse: bool, cores: int) -> list[Stage]:
    """The chosen stages. They divide the time by weight, and pass on what they do not use."""
    python = sys.executable
    parallel = (*pytest(rehearse), "--numprocesses", str(min(cores, 12)), "--dist", "worksteal")
    card = f"import jax; print(jax.devices('{'cpu' if rehearse else 'cuda'}')[0].device_kind)"
    benchmarks = (python, "-m", "benchmarks.gpu", *["--rehearse"] * rehearse)
    # This asks XLA to capture even a single call in a CUDA graph.
    graphs = (("XLA_FLAGS", "--xla_gpu_graph_min_graph_size=1"),)
    parts = max(1, min(cores // 4, len(SMALL_TESTS)))
    sanitizers = [
        sanitizer(tool, SMALL_TESTS[part::parts], rehearse)
        for tool in ("memcheck", "racecheck", "synccheck")
        for part in range(parts)
    ]
    steps: list[tuple[str, int, list[Check]]] = [
        (
            "tests",
            5,
            [
                Check("card", (python, "-c", card), quoted=True),
                Check("self-check", (python, "-m", "jsparse"), quoted=True),
                Check("demo", (python, "examples/digits.py", "--epochs=5"), quoted=True),
                Check("tests", (*parallel, *conformance_tests())),
            ],
        ),
        ("timings", 3, [Check("timings", (*benchmarks, "--entrants=jsparse"), quoted=True)]),
        ("graphs", 1, [Check("graphs", (*parallel, *SMALL_TESTS), graphs)]),
        # This fills the cache, so that each program is compiled once, and not under each tool.
        ("sanitizers", 1, [Check("compile", (*parallel, *SMALL_TESTS, *CORRUPT_TESTS))]),
        ("sanitizers", 3, [*sanitizers, sanitizer("memcheck", CORRUPT_TESTS, rehearse)]),
        ("peers", 4, [Check("peers", benchmarks, quoted=True)]),
    ]
    chosen = [(weight, checks) for name, weight, checks in steps if name in names]
    return [
        Stage(weight / sum(later for later, _ in chosen[i:]), checks)
        for i, (weight, checks) in enumerate(chosen)
    ]


def signal_group(process: subprocess.Popen, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def run(check: Check, seconds: float) -> Outcome:
    start, grace = time.monotonic(), min(GRACE_SECONDS, seconds / 2)
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                check.command,
                cwd=ROOT,
                env={**os.environ, **dict(check.environment)},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome(check, "failed", 0, str(error))
        try:
            verdict = "failed" if process.wait(seconds - grace) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "timed out"
            signal_group(process, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(grace)
            signal_group(process, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read().decode(errors="replace")
    return Outcome(check, verdict, time.monotonic() - start, output)


def source_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(path for folder in KERNEL_SOURCES for path in (ROOT / folder).rglob("*.*")):
        digest.update(f"{path.relative_to(ROOT)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def pytest_summary(output: str) -> str:
    """Its last line, such as `3 passed, 1 skipped`."""
    return ["", *re.findall(r"^=+ (.*) in [\d.]+s.* =+$", output, re.MULTILINE)][-1]


def excerpts(output: str) -> list[str]:
    """The first failure, the first report of compute-sanitizer, and the end."""
    length = 3000
    # pytest's heading for a failure; or, if it was killed before that, its line or Ninja's.
    failure = re.search(r"^_+ .+ _+$", output, re.MULTILINE) or re.search(
        r"^.*\b(FAILED|ERROR)\b(?! SUMMARY)", output, re.MULTILINE
    )
    # It may follow a test's name. pytest's own rules end as they begin.
    sanitizer = re.search(r"(?<!=)={9} (?!COMPUTE-SANITIZER).*[^=\n]$", output, re.MULTILINE)
    end = max(len(output) - length, 0)
    starts = [match.start() for match in (failure, sanitizer) if match and match.start() < end]
    return [output[start : start + length] for start in (*sorted(starts), end)]


def report(title: str, outcomes: list[Outcome]) -> str:
    lines = [f"# {title}", "", f"Kernel sources: `{source_hash()}`", ""]
    lines += ["| Check | Result | Seconds | Tests |", "|---|---|---|---|"]
    for check, verdict, seconds, output in outcomes:
        lines.append(f"| {check.name} | {verdict} | {seconds:.0f} | {pytest_summary(output)} |")
    for check, verdict, _, output in outcomes:
        if check.quoted and verdict == "passed":
            lines += ["", f"# {check.name}", "", output.strip()]
        elif verdict != "passed":
            lines += ["", f"# {check.name}: {verdict}"]
            for shown in [output] if check.quoted else excerpts(output):
                lines += ["", "```", shown.strip(), "```"]
    return "\n".join(lines) + "\n"


def run_stages(title: str, plan: list[Stage], folder: Path, seconds: float) -> bool:
    """Whether everything passed. The files are rewritten after each stage, in case of a crash."""
    deadline, outcomes = time.monotonic() + seconds, []
    for share, checks in plan:
        limit = share * max(deadline - time.monotonic(), 0)
        print(f"== {', '.join(check.name for check in checks)} (up to {limit:.0f} s)", flush=True)
        with ThreadPoolExecutor(len(checks)) as pool:
            running = [pool.submit(run, check, limit) for check in checks]
        outcomes += [future.result() for future in running]
        (folder / "report.md").write_text(report(title, outcomes))
        logs = (f"#### {o.check.name}: {o.verdict}\n{o.output}\n" for o in outcomes)
        (folder / "log.txt").write_text("".join(logs))
    return all(outcome.verdict == "passed" for outcome in outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--stages", nargs="+", choices=STAGES, default=STAGES, help="after the build"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-report", help="for results")
    parser.add_argument(
        "--build", type=Path, default=ROOT / "build/gpu", help="for the build and caches"
    )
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
    os.environ["JSPARSE_ISA"] = "baseline"  # the only CPU library that is built
    os.environ["JSPARSE_REQUIRE_GPU"] = "1"  # tests must not pass by being skipped
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(build / "jax-cache")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(build / "torch-cache")
    os.environ["PYTHONUNBUFFERED"] = "1"  # a check that is killed keeps its output
    # A shell starts background jobs with SIGINT ignored, and the checks would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    arguments.out.mkdir(parents=True, exist_ok=True)

    title = "jsparse on a GPU"
    if arguments.rehearse:
        title = "A rehearsal on the CPU: no GPU and no compute-sanitizer took part"
    plan = build_stages(build, "90" if arguments.rehearse else architectures())
    plan += stages(arguments.stages, arguments.rehearse, len(os.sched_getaffinity(0)))
    passed = run_stages(
        f"{title}. Stages: {', '.join(arguments.stages)}", plan, arguments.out, TOTAL_SECONDS
    )
    print((arguments.out / "report.md").read_text())
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
