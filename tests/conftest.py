import logging
import os
import sys
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import settings

IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
if IS_WORKER:  # OpenMP's threads would spin against the other worker's
    os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive")
os.environ["FLEETX_BFLOAT16"] = "off"  # so that the processor does not decide what a test checks

from fleetx.common.machine import hush_paddle_import  # noqa: E402
from fleetx.config.fields import Section  # noqa: E402

hush_paddle_import()
import paddle  # noqa: E402, F401

from tests.helpers import TEXT  # noqa: E402
from tests.parallel import traps  # noqa: E402
from tests.parallel.processes import ranks_of  # noqa: E402
from tests.parallel.standing_job import StandingJob  # noqa: E402

# The import sets these, and the tests' own processes would inherit them.
for name in ("OMP_NUM_THREADS", "GLOG_minloglevel"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("reliability", "simulated_gpu"):
            item.add_marker(item.path.parent.name)


@pytest.fixture(scope="session", autouse=True)
def own_cache(request, tmp_path_factory):
    """The user's cache is left alone. Only the kernels are kept, keyed by their source."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if IS_WORKER else own) / "cache"
    folder.mkdir(exist_ok=True)
    if "SIMULATED_GPU" not in os.environ:  # the key does not cover the simulation's own source
        with suppress(FileExistsError):
            (folder / "kernels").symlink_to(request.config.cache.mkdir("kernels"))
    os.environ["FLEETX_CACHE"] = str(folder)


@pytest.fixture(scope="session", autouse=True)
def fleetx_never_edits_a_configuration():
    assign = Section.__setattr__

    def checked(section, name, value):
        caller = sys._getframe(1).f_globals["__name__"]
        assert name.startswith("_") or not caller.startswith("fleetx."), f"{caller} sets {name}"
        assign(section, name, value)

    Section.__setattr__ = checked


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def without_curves(request, monkeypatch):
    if not request.node.get_closest_marker("draws"):
        traps.no_curves(monkeypatch)


@pytest.fixture(autouse=True)
def without_collections(monkeypatch):
    traps.no_collections(monkeypatch)


@pytest.fixture(scope="session")
def standing_job():
    with closing(StandingJob()) as job:
        yield job


@pytest.fixture(params=["one process", "two ranks"])
def any_ranks(request, monkeypatch, standing_job):
    """Decides where `helpers.train` runs. `set_trap` takes a name in parallel/traps.py."""
    if request.param == "one process":
        return SimpleNamespace(set_trap=lambda name: getattr(traps, name)(monkeypatch))
    monkeypatch.setattr("tests.helpers.standing_job", standing_job)
    return SimpleNamespace(set_trap=lambda name: monkeypatch.setattr(standing_job, "trap", name))


@pytest.fixture
def started():
    """Takes the processes that a test starts, and ends those that it leaves."""
    Path("text.txt").write_text(TEXT)
    processes = []
    yield processes
    for process in processes:
        for victim in [*ranks_of(process), process] if process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        process.communicate()


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each replayed pass."""
    from fleetx.ops.runtime.native import Recording

    runs, run = [], Recording.run
    monkeypatch.setattr(Recording, "run", lambda *a: runs.append(run(*a)))
    return runs


@pytest.fixture
def kernels():
    from fleetx.ops.runtime import native

    assert native._library(), "these tests need a C++ compiler"


@pytest.fixture
def bfloat16_on_any_cpu(kernels, monkeypatch):
    monkeypatch.setenv("FLEETX_BFLOAT16", "emulate")


@pytest.fixture(params=["kernels", "references"])
def both_paths(request, monkeypatch):
    if request.param == "references":
        monkeypatch.setenv("FLEETX_KERNELS", "off")
    else:
        request.getfixturevalue("kernels")


@pytest.fixture
def logged(caplog):
    logger = logging.getLogger("fleetx")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def public_data(pytestconfig):
    if not os.environ.get("FLEETX_DATA"):
        pytest.skip("set FLEETX_DATA to the folder of public data sets (see docs/development.md)")
    return Path(pytestconfig.invocation_params.dir, os.environ["FLEETX_DATA"])
