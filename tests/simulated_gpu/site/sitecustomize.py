"""With this folder on its path, any Python process that imports Paddle finds GPUs."""

import importlib.machinery
import os
import sys


class AfterPaddle:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "paddle":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            from tests.simulated_gpu.cuda_build import install

            install()

        spec.loader.exec_module = execute_and_install
        return spec


if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    os.environ.pop("CUSTOM_DEVICE_ROOT", None)
else:
    os.environ["CUSTOM_DEVICE_ROOT"] = os.environ["SIMULATED_GPU"]
    os.environ["FLAGS_selected_simulateds"] = os.environ.get("FLAGS_selected_gpus", "0")  # noqa: SIM112
    os.environ["PADDLE_DISTRI_BACKEND"] = "xccl"
    sys.meta_path.insert(0, AfterPaddle)
