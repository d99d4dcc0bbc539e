"""NVIDIA's compiler, disassembler and headers, for checks that need no GPU."""

import collections
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import unittest
from pathlib import Path
from typing import NamedTuple

from jsparse._native import libraries


def missing(what):
    """Skips the test, except under `make test-cuda`, which has installed everything."""
    if os.environ.get("JSPARSE_EMULATOR_BUILD"):
        raise AssertionError(f"{what} is missing")
    raise unittest.SkipTest(f"needs {what}: run `make test-cuda`")


def program(name):
    """A program from PyPI's packages, or else from a toolkit."""
    folders = [str(Path(folder, "nvidia", "cu13", "bin")) for folder in sys.path]
    folders += [os.environ["PATH"], os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"]
    return shutil.which(name, path=os.pathsep.join(folders)) or missing(name)


def cuda_library():
    library = libraries.DEFAULTS["cuda"]
    if isinstance(library, libraries.LibraryError):
        missing("the CUDA library")
    return library


def cute_headers():
    try:
        package = importlib.metadata.distribution("nvidia-cutlass")
    except importlib.metadata.PackageNotFoundError:
        missing("the nvidia-cutlass package")
    return package.locate_file("cutlass_library/source/include")


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if result.returncode:
        raise AssertionError(f"{' '.join(map(str, command))} failed:\n{result.stderr[-6000:]}")
    return result.stdout


class Function(NamedTuple):
    name: str  # without arguments and our namespaces
    instructions: list[str]

    @property
    def opcodes(self):
        return collections.Counter(re.sub(r"^@\S+ ", "", i).split()[0] for i in self.instructions)


def disassemble(binary, architecture):
    path = os.pathsep.join([str(Path(program("nvdisasm")).parent), os.environ["PATH"]])
    text = output_of(
        program("cuobjdump"),
        "-sass",
        "-arch",
        architecture,
        binary,
        env={**os.environ, "PATH": path},
    )
    sections = re.split(r"Function : (\S+)", text)
    names = output_of("c++filt", "--no-params", input="\n".join(sections[1::2])).splitlines()
    return [
        Function(
            re.sub(r"jsparse::|cuda::|\(anonymous namespace\)::", "", name),
            re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?) *;", body),
        )
        for name, body in zip(names, sections[2::2], strict=True)
    ]
