"""The CPU kernels on thread pools of several sizes. A pool's size is fixed for a process."""

import pytest

from support import base, threads


def run(cores, pool):
    """The lines that support/threads.py prints. PJRT_NPROC sets the size of XLA's pool."""
    arguments = ("-m", "support.threads", f"--cores={cores}")
    result = base.run_python(*arguments, JAX_PLATFORMS="cpu", PJRT_NPROC=str(pool))
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.slow
class ThreadTest(base.TestCase):
    def test_results_do_not_depend_on_the_pool_or_on_other_callers(self):
        alone, *others = run(cores=1, pool=1), run(cores=2, pool=2), run(cores=7, pool=7)
        self.assertLen(set(alone[1:]), len(threads.CASES) + len(threads.PLANNED) + 4)
        for distinct_results, *digests in (alone, *others):
            self.assertEqual(distinct_results, "1")
            self.assertEqual(digests, alone[1:])

    def test_results_stay_right_when_the_pool_s_queues_are_full(self):
        program = "from support import threads; threads.call_with_full_queues()"
        result = base.run_python("-c", program, JAX_PLATFORMS="cpu", PJRT_NPROC="2")
        self.assertEqual(result.returncode, 0, result.stderr)
        if result.stdout.strip() == "idle":
            self.skipTest("XLA ran no callback on its pool's threads")
        self.assertEqual(result.stdout.strip(), "0")
