"""The public API, which is a promise: names and arguments may be added, but never taken away."""

import importlib

import jsparse

from support import api, base


class ApiTest(base.TestCase):
    def test_reference_lists_every_name_and_signature(self):
        self.assertEqual(api.page(), api.PAGE.read_text(), "Run `python tests/support/api.py`.")

    def test_every_other_module_is_private(self):
        paths = (base.ROOT / "jsparse").rglob("*.py")
        names = (path.relative_to(base.ROOT).with_suffix("").parts for path in paths)
        modules = {".".join(parts).removesuffix(".__init__") for parts in names}
        public = {name for name in modules if "._" not in name}
        self.assertEqual(public, {f"jsparse{suffix}" for suffix in api.MODULES})

    def test_packages_expose_only_what_they_list(self):
        for name in ("", ".optim", ".pruning", ".layouts", ".cache", ".nnx"):
            package = importlib.import_module(jsparse.__name__ + name)
            exposed = {name for name in vars(package) if not name.startswith("_")}
            self.assertEqual(exposed - {"nnx"}, set(package.__all__))
