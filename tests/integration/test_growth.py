"""The benchmark of growth covers every public function."""

import inspect

import pytest

import jsparse
import jsparse.nnx

from support import base

SCRIPT = "from benchmarks.growth_cases import CASES; print(*CASES)"
# These do no work that has a size, or are timed through another name.
LEFT_OUT = {
    *("backend", "disabled_export_checks", "products_saveable", "SparseMatrix"),
    *("AdagradState", "AdagradUpdate", "AdamState", "Optimizer", "SGDState"),
    *("ArrayStore", "RedisStore", "Store", "StoreError", "CacheStats"),
    *("Table", "PatternVariable", "rewire", "attention_fn"),
}


@pytest.mark.slow
class GrowthTest(base.TestCase):
    def test_every_public_function_has_a_case(self):
        result = base.run_python("-c", SCRIPT)
        self.assertEqual(result.returncode, 0, result.stderr)
        covered = {name.partition("/")[0].partition(".")[0] for name in result.stdout.split()}
        modules = [
            jsparse,
            jsparse.nnx,
            *filter(inspect.ismodule, map(vars(jsparse).get, jsparse.__all__)),
        ]
        public = {
            name
            for own in modules
            for name in own.__all__
            if not inspect.ismodule(getattr(own, name))
        }
        self.assertEqual(public - LEFT_OUT, covered)
