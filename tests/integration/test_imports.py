"""The layers of docs/architecture.md: imports point down, and JAX's internals have one home."""

import ast
import graphlib
import re

from absl.testing import parameterized

from support import base

# Lowest first. A module may import from its own entry and from any lower line, and a module belongs
# to the longest entry that its name starts with.
LAYERS = (
    "_native.compat",
    "_common",
    "_native",
    "_sharding",
    "_primitives",
    "_primitives.sorting",
    "_primitives.products",
    "_primitives.tables",
    "_primitives.reductions",
    "_primitives.attention _primitives.spgemm",
    "_formats",
    "_ops",
    "init layouts optim",
    "pruning",
    "cache nnx _interop _spy",
    "__init__",
    "__main__",
)
HEIGHTS = {entry: height for height, line in enumerate(LAYERS) for entry in line.split()}

# jax.experimental.sparse is public, and we only convert from it.
JAX_INTERNALS = re.compile(
    r"^jax\.(_src|core|extend|interpreters|config|experimental(?!\.sparse))\b"
    r"|\.(module_context|manual_axis_type|_to_xla_hlo_sharding)$"
)


def sources():
    """Each module's text, by its name within jsparse."""
    root = base.ROOT / "jsparse"
    return {
        ".".join(path.relative_to(root).with_suffix("").parts): path.read_text()
        for path in root.rglob("*.py")
    }


def imported_names(source):
    """The full name of all that is imported, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Relative imports would escape these checks."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(source, modules):
    for name in imported_names(source):
        package, *parts = name.split(".")
        if package == "jsparse":
            prefixes = [parts[:size] for size in range(len(parts), -1, -1)]
            files = (".".join([*own, *end]) for own in prefixes for end in ([], ["__init__"]))
            yield next(file for file in files if file in modules)


def entry_of(module):
    entries = [entry for entry in HEIGHTS if f"{module}.".startswith(f"{entry}.")]
    assert entries, f"Give {module} a place in LAYERS."
    return max(entries, key=len)


def upward_imports(modules):
    return [
        f"{module} imports {other}"
        for module, source in modules.items()
        for other in own_imports(source, modules)
        if entry_of(other) != entry_of(module)
        and HEIGHTS[entry_of(other)] >= HEIGHTS[entry_of(module)]
    ]


def check_no_cycle(modules):
    graph = {module: set(own_imports(source, modules)) for module, source in modules.items()}
    graphlib.TopologicalSorter(graph).prepare()


def jax_internals(source):
    attributes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    names = [*imported_names(source), *map(ast.unparse, attributes)]
    return [name for name in names if JAX_INTERNALS.search(name)]


def with_line(module, line):
    modules = sources()
    return modules | {module: f"{modules[module]}\n{line}"}


class ImportsTest(base.TestCase):
    def test_imports_point_down(self):
        self.assertEqual(upward_imports(sources()), [])

    def test_no_module_imports_itself_through_others(self):
        check_no_cycle(sources())

    def test_only_compat_uses_jax_internals(self):
        users = {module for module, source in sources().items() if jax_internals(source)}
        self.assertEqual(users, {"_native.compat"})

    def test_kernels_include_only_lower_layers(self):
        allowed = {
            "core": {"core"},
            "cpu": {"core", "cpu"},
            "cuda": {"core", "cuda"},
            "ffi": {"core", "cpu", "cuda", "ffi", "xla"},
        }
        for folder, expected in allowed.items():
            files = (base.ROOT / "csrc" / folder).rglob("*.[ch]*")
            text = "".join(file.read_text() for file in files)
            found = set(re.findall(r'#include ["<](core|cpu|cuda|ffi|xla)/', text))
            self.assertEqual(found, expected, folder)

    @parameterized.parameters(
        ("_formats.matrix", "from jsparse._ops.spmm import spmm", "_ops.spmm"),
        ("_common.host", "def late():\n from jsparse._native import backends", "_native.backends"),
        ("_ops.spmm", "import jsparse", "__init__"),
        ("layouts._masks", "from jsparse import optim", "optim.__init__"),
    )
    def test_finds_an_import_that_points_up_or_sideways(self, module, line, other):
        self.assertEqual(upward_imports(with_line(module, line)), [f"{module} imports {other}"])

    def test_finds_a_cycle(self):
        with self.assertRaises(graphlib.CycleError):
            check_no_cycle(with_line("_formats.pattern", "import jsparse._formats.matrix"))

    @parameterized.parameters(
        "from jax._src import core",
        "from jax import interpreters",
        "isinstance(x, jax.core.Tracer)",
        "ctx.module_context.platforms",
    )
    def test_finds_a_jax_internal(self, line):
        self.assertNotEmpty(jax_internals(line))
