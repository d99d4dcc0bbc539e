"""What nvcc makes of the kernels, and whether the emulator agrees with NVIDIA's own tables."""

import functools
import re
import tempfile
from pathlib import Path

from absl.testing import parameterized

from jsparse._native import libraries

from support import base, emulator, toolkit

ARCHITECTURES = ("sm_80", "sm_90", "sm_100", "sm_120")
TILES = "bsr_(spmm::multiply|sddmm::sample)<TileConfig"
WIDE_LOAD, ASYNC_COPY = r"LDG\.E\.128", r"LDGSTS\.E\.BYPASS\S*\.128"
TENSOR_CORES = (ASYNC_COPY, r"LDSM\.16\.M88\.4")
TRANSPOSED_LOAD = r"LDSM\.16\.MT88\.4"
ATTENTION = r"fused_attention::\w+<fused_attention::Tiles"
HALF_ATTENTION = (*TENSOR_CORES, TRANSPOSED_LOAD, r"MUFU\.EX2", r"STG\.E\.128")

# Kernels, how many of them there are, and the instructions that each must have.
INTENDED = (
    (rf"{TILES}<BFloat16", 10, (*TENSOR_CORES, TRANSPOSED_LOAD, r"HMMA\.16816\.F32\.BF16")),
    (rf"{TILES}<Float16", 10, (*TENSOR_CORES, TRANSPOSED_LOAD, r"HMMA\.16816\.F32$")),
    (rf"{TILES}<float, \d+, true", 10, (*TENSOR_CORES, r"HMMA\.1688\.F32\.TF32")),
    (rf"{TILES}<float, \d+, false", 8, (ASYNC_COPY, r"LDS\.128", "FFMA")),
    (r"ragged::multiply<TileConfig<B?Float16", 4, (*TENSOR_CORES, TRANSPOSED_LOAD, r"HMMA\.16816")),
    (r"ragged::multiply<TileConfig<float, \d+, true", 2, (*TENSOR_CORES, r"HMMA\.1688\.F32\.TF32")),
    (r"ragged::multiply<TileConfig<float, \d+, false", 1, (ASYNC_COPY, r"LDS\.128", "FFMA")),
    (r"merge_path_spmm::multiply<\w+, [248],", 4, (WIDE_LOAD, r"STG\.E\.128")),
    (r"tiled_spmm::multiply<(float|double)>", 2, (ASYNC_COPY, r"LDS\.128", r"STG\.E\.128")),
    (r"tiled_spmm::multiply<B?Float16>", 2, (ASYNC_COPY, r"LDS\.64", r"STG\.E\.64")),
    (r"csr_sddmm::sample<\w+, [248],", 8, (WIDE_LOAD, r"SHFL\.BFLY")),
    (rf"{ATTENTION}<BFloat16", 12, (*HALF_ATTENTION, r"HMMA\.16816\.F32\.BF16")),
    (rf"{ATTENTION}<Float16", 12, (*HALF_ATTENTION, r"HMMA\.16816\.F32$")),
    (rf"{ATTENTION}<float.*false>", 12, (ASYNC_COPY, r"LDS\.128", "FFMA")),
    (rf"{ATTENTION}<float.*true>", 12, (*TENSOR_CORES, r"LDS\.128", r"HMMA\.1688\.F32\.TF32")),
    (r"sum_even_bags<\w+, [248]>", 4, (WIDE_LOAD, r"STG\.E\.128")),
    (r"(update_each_row|sum_pieces)<\w+, true", 6, (WIDE_LOAD, r"STG\.E\.128")),
    (rf"{ATTENTION}<double", 6, (ASYNC_COPY, r"LDS\.128", "DFMA")),
)


def library():
    try:
        return libraries.find("cuda")
    except libraries.LibraryError:
        toolkit.missing("the CUDA library")


@functools.cache
def kernels():
    return [
        function._replace(name=f"{function.name} for {architecture}")
        for architecture in ARCHITECTURES
        for function in toolkit.disassemble(library(), architecture)
    ]


def having(opcode, functions):
    return [f.name for f in functions if any(re.match(opcode, used) for used in f.opcodes)]


class MachineCodeTest(base.TestCase):
    def test_instructions(self):
        # One test, since the disassembly is slow and each test process would repeat it.
        for pattern, count, opcodes in INTENDED:
            with self.subTest(pattern):
                matching = [kernel for kernel in kernels() if re.match(pattern, kernel.name)]
                self.assertLen([kernel.name for kernel in matching], count * len(ARCHITECTURES))
                for opcode in opcodes:
                    self.assertLen(having(opcode, matching), len(matching), opcode)
        with self.subTest("full float32 stays off the tensor cores"):
            self.assertEmpty([name for name in having("HMMA", kernels()) if "false>" in name])
        with self.subTest("no spills, or any other local memory"):
            self.assertEmpty(having("LDL|STL", kernels()))
        with self.subTest("no floating-point atomics"):
            self.assertEmpty(having(r"(RED|ATOM)\S*\.(B?F16|F32|F64|CAS)", kernels()))

    def test_newer_cards_get_ptx(self):
        listing = toolkit.output_of(toolkit.program("cuobjdump"), "--list-ptx", library())
        self.assertIn("sm_80.ptx", listing)


class CuteTest(base.TestCase):
    def nvcc(self, *arguments):
        """Compiles with CuTe's headers, and returns the output's path."""
        output = Path(self.enterContext(tempfile.TemporaryDirectory()), "output")
        folders = (toolkit.cute_headers(), base.ROOT / "csrc", base.ROOT / "tests")
        flags = ("-std=c++20", "-cudart=none", *(f"-I{folder}" for folder in folders))
        toolkit.output_of(toolkit.program("nvcc"), *flags, *arguments, "-o", output)
        return output

    def test_emulated_fragments_follow_its_tables(self):
        runtime = emulator.built("tests/emulator/libemulator.a")
        program = self.nvcc(base.ROOT / "tests/emulator/layouts.cc", runtime, "-cudadevrt=none")
        # Three products of 16 x 8, and two loads of 4 x 8 x 8.
        self.assertEqual(toolkit.output_of(program), "896 right, 0 wrong\n")

    @parameterized.parameters(*ARCHITECTURES)
    def test_inline_ptx_compiles_to_the_same_code_as_its(self, architecture):
        source = base.ROOT / "tests/emulator/ptx_probe.cu"
        cubin = self.nvcc(source, "-cubin", f"-arch={architecture}")
        first, second = toolkit.disassemble(cubin, architecture)
        self.assertEqual(first.instructions, second.instructions)
        self.assertLen([opcode for opcode in first.opcodes if opcode.startswith("HMMA")], 3)
