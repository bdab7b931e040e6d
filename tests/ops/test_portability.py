"""Builds for other processors give the same results as this machine's build."""

import ctypes
import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from fleetx.common import quantized
from fleetx.common.compiler import processor_flags
from fleetx.ops.runtime import build
from tests.helpers import relative_error
from tests.ops.test_quantized import awkward_weights

pytestmark = pytest.mark.portability

FILES = [
    Path(__file__).with_name("portable_check.cc"),
    *build.SOURCES.glob("cpu/*.cc"),
    build.SOURCES / "optimizer/cpu.cc",
]
ARM = ["-static", "-march=armv8.2-a+dotprod"]  # without dotprod, integers take the code of sse2
AMX = ["-include", Path(__file__).with_name("simulated_amx.h")]
VNNI = ["-include", Path(__file__).with_name("simulated_vnni.h")]
ZEN_3 = "-D__znver3__"  # its matmul has other blocks
SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def declarations():
    """Of all kernels, as their definitions have them. Pointers to their own types become void*."""
    sources = "".join(path.read_text() for path in FILES)
    kernels = re.findall(r"^FLEETX_KERNEL (\w+\([^)]*\)) \{", sources, re.MULTILINE)
    lines = "".join(f'extern "C" void {kernel};\n' for kernel in kernels)
    plain = re.sub(r"\b(?!float|Index)[\w:]+\*", "void*", lines)
    return f"#include <cstdint>\nusing Index = std::int64_t;\n{plain}"


def results(folder, compiler, flags, emulator=()):
    (folder / "kernels.h").write_text(declarations())
    start = [compiler, *build.CXX_FLAGS, *flags, f"-I{build.SOURCES}", f"-I{folder}"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda f: subprocess.run([*start, "-c", f], cwd=folder, check=True), FILES))
    subprocess.run([*start, *folder.glob("*.o"), "-ocheck"], cwd=folder, check=True)
    lines = subprocess.check_output([*emulator, folder / "check"], text=True).splitlines()
    return [(name, np.array(values, float)) for name, *values in map(str.split, lines)]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return results(tmp_path_factory.mktemp("native"), "g++", processor_flags())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compares from an x86-64 machine")
@pytest.mark.parametrize(
    ("compiler", "flags", "emulator"),
    [
        pytest.param("g++", ["-march=haswell"], [], id="avx2"),
        pytest.param("g++", ["-march=x86-64"], [], id="sse2"),
        pytest.param("aarch64-linux-gnu-g++", ARM, ["qemu-aarch64"], id="arm"),
        pytest.param("g++", ["-march=native", *SANITIZERS], [], id="sanitizers"),
        pytest.param(
            "g++",
            ["-march=haswell", ZEN_3, *AMX, *VNNI, *SANITIZERS],
            [],
            id="simulated amx and vnni",
        ),
    ],
)
def test_another_build_agrees(compiler, flags, emulator, expected, tmp_path):
    if not all(map(shutil.which, [compiler, *emulator])):
        pytest.skip(f"needs {compiler} and {' '.join(emulator)}")
    found = results(tmp_path, compiler, flags, emulator)
    assert len(found) == 174
    for (name, values), (_, wanted) in zip(found, expected, strict=True):
        # Attention rounds values that it has computed, and one next to a tie may go either way.
        assert relative_error(values, wanted) < (2e-4 if "rounded" in name else 2e-6), name


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
@pytest.mark.parametrize(("source", "instruction"), [("tiles", "vdpbf16ps"), ("amx", "tdpbf16ps")])
def test_a_processor_with_bfloat16_gets_its_instructions(source, instruction):
    command = ["g++", "-std=c++17", "-O1", "-march=sapphirerapids", "-S", "-o-"]
    assert instruction in subprocess.check_output(
        [*command, build.SOURCES / f"cpu/{source}.cc"], text=True
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_the_quantizer_gives_the_same_bytes_with_narrow_vectors(monkeypatch, tmp_path):
    expected, library = quantized.quantize(awkward_weights(), "int4"), tmp_path / "sse2.so"
    command = ["g++", *quantized.CXX_FLAGS, "-march=x86-64", quantized.SOURCE, "-o", library]
    subprocess.run(command, check=True)
    monkeypatch.setattr(quantized, "_library", lambda: ctypes.CDLL(library))
    np.testing.assert_array_equal(quantized.quantize(awkward_weights(), "int4"), expected)
