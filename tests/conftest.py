import json
import os
import secrets
import tempfile
from pathlib import Path

import filelock
import numpy as np
import pytest
from PIL import Image
from support import COUNTER_TASK, run_cli, write_task


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Hide the developer's W&B login, cache, cluster and GPUs, and disable downloads."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "RAY_", "XDG_", "NETRC"))]:
            patch.delenv(name)
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(Path.home() / ".cache/huggingface"))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HOME", str(home))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("LABSWEEP_CACHE", str(home / "cache"))
        patch.setenv("LABSWEEP_LEASE_DIR", str(home / "leases"))  # for fixtures that outlive one test
        patch.setenv("LABSWEEP_MIRROR", "http://127.0.0.1:1")
        patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")
        yield


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def lease_directory(isolated_environment, monkeypatch):
    """Keep each test's sweeps from sharing the machine with those of other tests, or with the developer's."""
    directory = Path(os.environ["LABSWEEP_LEASE_DIR"], secrets.token_hex(8))
    monkeypatch.setenv("LABSWEEP_LEASE_DIR", str(directory))
    return directory


@pytest.fixture(scope="session")
def digits_sweep(tmp_path_factory, isolated_environment):
    """A finished sweep with default settings. Copy its directory before modifying it."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "digits"
    shared.mkdir(exist_ok=True)
    with filelock.FileLock(shared / "lock"):  # all xdist workers share one sweep
        if not (summary := shared / "summary.json").exists():
            summary.write_text(
                run_cli("digits", "--trials", 10, "--epochs", 6, "--seed", 1, "--json", cwd=shared).stdout
            )
    return json.loads(summary.read_text())


@pytest.fixture(params=["runs/out", "/dev/shm"], ids=["beside", "on another file system"])
def output_directory(request):
    """A value for `--out`: inside the project, or on another file system."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield directory if request.param == "/dev/shm" else request.param


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LABSWEEP_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def counter_task(tmp_path):
    return write_task(tmp_path, COUNTER_TASK)


@pytest.fixture
def lab_data(tmp_path):
    """A directory with two classes of random images for each of the tasks `cifar` and `fashion`."""
    rng = np.random.RandomState(0)
    for path in (Path(task, name, f"{i}.png") for task in ("cifar", "fashion") for name in "ab" for i in range(8)):
        (tmp_path / "data" / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.randint(0, 256, (32, 32, 3), np.uint8)).save(tmp_path / "data" / path)
    return tmp_path / "data"
