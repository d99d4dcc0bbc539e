"""The attention kernels, against dense attention in float64."""

import numpy as np

from support import attention, backends, base
from support.attention import TOLERANCES, Problem

# Every option at once.
MIXED = {"heads": 4, "batch": 2, "causal": True, "per_head": True}
PROBLEMS = [
    Problem((5, 3), 23, 31, 7, lengths=(17, 0), spare_blocks=1, **MIXED),
    Problem(),
    Problem((1, 1), 19, 150, 20, key_heads=1),
    Problem((16, 16), 40, 40, 32, "bfloat16", lengths=(40, 9), **MIXED),
    Problem((32, 32), 70, 33, 64, "float16", key_heads=1, causal=True),
    Problem((64, 64), 130, 200, 64, heads=1, key_heads=1, lengths=(170,)),
    Problem((64, 64), 150, 150, 64, "bfloat16", heads=1, key_heads=1, causal=True, density=1),
    Problem((128, 128), 140, 250, 16, "float16", heads=1, key_heads=1, density=1),
    Problem((8, 8), 33, 90, 5, "float64", lengths=(90, 1), **MIXED),
    Problem((100, 7), 170, 60, 3, "float64", scale=-0.8, causal=True),
    Problem((2, 150), 5, 280, 130, "bfloat16", key_heads=1),
    Problem((64, 64), 1, 300, 128, heads=4, key_heads=1, lengths=(257,)),
    Problem((4, 4), 9, 9, 1, scale=0.0),
    Problem((3, 1), 8, 1, 19, "float16"),
]


class KernelTest(base.TestCase):
    def check(self, problems):
        for problem, actual in zip(problems, attention.run(problems), strict=True):
            with self.subTest(repr(problem)):
                self.assertEqual({x.dtype for x in actual}, {problem.arrays[0].dtype})
                expected = problem.expected()
                tolerance = TOLERANCES[problem.dtype]
                self.assert_close(actual[::3], expected[::3], tolerance)
                if problem.keys > 1:  # or dq and dk cancel to nothing
                    self.assert_close(actual[1:3], expected[1:3], tolerance)
                blind = ~problem.counts.any(3).swapaxes(1, 2)
                self.assertFalse(np.stack(actual[:2])[:, blind].any())

    @backends.on_each()
    def test_output_and_gradients(self):
        problems = [problem for problem in PROBLEMS if problem.work <= self.backend.max_work]
        self.check(problems[:: self.backend.stride])
