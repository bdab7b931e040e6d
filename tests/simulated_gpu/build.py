"""Compiles the device's plug-in."""

import importlib.util
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
PADDLE_VERSION = "3.3.1"  # whose private C++ layout the kernels rest on
LIBRARY = "libsimulated_gpu.so"


def build(folder):
    """Returns the environment variables with which a new Python process has the device."""
    paddle = Path(importlib.util.find_spec("paddle").origin).parent
    flags = [
        "-std=c++17",
        "-O1",
        "-w",
        "-fPIC",
        "-fno-access-control",
        "-DPADDLE_NO_PYTHON",
        "-DPADDLE_WITH_CUSTOM_DEVICE",
    ]
    flags += [f"-I{paddle}/include", f"-I{paddle}/include/third_party"]

    def compiled(source):
        target = folder / f"{source.stem}.o"
        subprocess.run(["g++", *flags, "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compiled, HERE.glob("csrc/*.cc")))
    (plugins := folder / "plugins").mkdir(exist_ok=True)
    libraries = [f"-L{paddle}/libs", f"-Wl,-rpath,{paddle}/libs", "-lphi_core", "-lcommon"]
    subprocess.run(["g++", "-shared", *objects, *libraries, "-o", plugins / LIBRARY], check=True)
    return {"SIMULATED_GPU": str(plugins), "PYTHONPATH": f"{HERE / 'site'}:{HERE.parents[1]}"}
