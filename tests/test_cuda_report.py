"""The runner behind .ci/gpu.py, which must leave a true report whatever its checks do."""

import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from support import base

script = SimpleNamespace(**runpy.run_path(str(base.ROOT / ".ci/gpu.py")))


def python(name, program, **options):
    return script.Check(name, (sys.executable, "-c", program), **options)


class ReportTest(base.TestCase):
    def test_carries_on_after_failures(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        plan = [
            script.Stage(0, [python("hangs", "import time; time.sleep(600)")]),
            script.Stage(600, [python("fails", "exit('why')"), script.Check("absent", ("/none",))]),
            script.Stage(600, [python("card", "print('its name')", quoted=True)]),
        ]
        self.assertFalse(script.run_stages("Title", plan, folder))
        report = (folder / "report.md").read_text()
        rows = ("hangs | timed out", "fails | failed", "absent | failed", "card | passed")
        for expected in (*rows, "why", "its name", script.source_hash()):
            self.assertIn(expected, report)
        self.assertTrue(script.run_stages("Title", plan[-1:], folder))
