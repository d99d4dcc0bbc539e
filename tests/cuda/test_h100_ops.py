"""Every public op and its gradient, through XLA's GPU compiler."""

import jax
from absl.testing import parameterized

import jsparse

from support import h100, public_ops, slicing

BATCH = 1024
USES = public_ops.uses(BATCH)
# These run on the host, only rearrange pytrees, or are types whose work another name covers.
NO_DEVICE_WORK = {
    *("Pattern", "backend", "disabled_export_checks", "merge", "products_saveable", "split", "spy"),
    *("AdagradState", "AdagradUpdate", "AdamState", "Optimizer", "SGDState", "SparseMatrix"),
    *("cache", "init", "layouts", "optim", "pruning", "eye", "hash_ids"),
    "orthogonal",  # its QR decomposition is cuSOLVER's, which cannot be compiled without a card
}
# The most launches and loop iterations of an op with its gradient.
USUAL_LIMITS = (70, 1)
LIMITS = {
    "embedding_bag/train": (320, 9),
    # A radix selection takes a few passes, and then resolves ties over the 32 bits of a word.
    "gates_by_magnitude": (200, 36),
    "prune_and_grow": (550, 92),
    "rigl": (600, 102),
    "TTEmbedding": (620, 76),
}


class OpTest(h100.TestCase):
    def test_every_public_op_is_here(self):
        modules = (jsparse, jsparse.optim, jsparse.pruning, jsparse.init)
        public = {name for module in modules for name in module.__all__}
        self.assertEqual(public - NO_DEVICE_WORK, {name.partition("/")[0] for name in USES})

    @parameterized.parameters(name for name, use in USES.items() if use.kernels)
    def test_no_slice_is_fused_into_a_kernel(self, name):
        use = USES[name]
        function = slicing.on_slices(public_ops.with_gradient(use.function))
        program = h100.compile(function, *slicing.stacked(use.arguments))
        self.assertNotEmpty(program.calls)
        self.assertEmpty(program.sliced_calls)

    @parameterized.parameters(*USES)
    def test_kernels_launches_and_temporaries(self, name):
        small, large = USES[name], public_ops.uses(10 * BATCH)[name]
        has_batch = len({str(jax.tree.map(jax.typeof, u.arguments)) for u in (small, large)}) > 1
        launches, iterations = LIMITS.get(name, USUAL_LIMITS)
        for use in (small, large) if has_batch else (small,):
            program = h100.compile(public_ops.with_gradient(use.function), *use.arguments)
            self.assertEqual(set(program.calls), set(use.kernels.split()))
            self.assertLessEqual(program.cost.launches, launches)
            self.assertLessEqual(program.cost.iterations, iterations)
            self.assertLessEqual(
                program.temporary_bytes, 2 * program.argument_and_result_bytes + use.working_bytes
            )
