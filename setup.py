"""The parts of the package description that pyproject.toml cannot hold."""

import os

from setuptools import find_packages, setup

PADDLE = {"cpu": "paddlepaddle", "gpu": "paddlepaddle-gpu"}

device = os.environ.get("FLEETX_DEVICE", "cpu").lower()
if device not in PADDLE:
    raise SystemExit(f"FLEETX_DEVICE is {device!r}; use cpu or gpu")

setup(
    packages=[*find_packages(include=["fleetx", "fleetx.*"]), "fleetx.configs"],
    package_dir={"fleetx.configs": "configs"},
    package_data={
        "fleetx": ["py.typed"],
        "fleetx.configs": ["*.yaml"],
        "fleetx.ops": ["csrc/*/*"],
        "fleetx.common": ["*.cc"],
    },
    include_package_data=False,
    install_requires=[
        f"{PADDLE[device]}>=3.2,<3.4",
        "chardet>=7.8,<8",
        "filelock>=3.12",
        "fsspec>=2024.2",
        "gguf>=0.17,<1",
        "huggingface_hub>=0.30",
        "jinja2>=3.1.6",  # earlier sandboxes have holes
        "llguidance>=1.1,<2",
        "matplotlib>=3.7",
        "ml_dtypes>=0.5",  # has MXFP4's types
        "numpy>=1.26",
        "protobuf>=4.22",
        "psutil>=5.9",
        "pyarrow>=21",  # reads Parquet's JSON type
        "pydantic>=2.12,<3",
        "pyyaml>=6",
        "requests>=2.31",
        "rich>=13",
        "safetensors>=0.8",  # lets other threads run while it writes
        "scikit-learn>=1.3",
        "scipy>=1.10",
        "sentencepiece>=0.2",
        "setuptools",  # Paddle imports it without declaring it
        "tokenizers>=0.21,<1",
        "urllib3>=2.2",  # gives what has arrived, without waiting for more
        "visualdl>=2.5.3",
        "xopen>=2.1",  # has zstd built in
        "xxhash>=3",
        "zlib-ng>=0.4",
    ],
)
