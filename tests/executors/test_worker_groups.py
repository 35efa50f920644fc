"""The real processes of the workers on one machine."""

import os
from pathlib import Path

import pytest
from support import LOCAL, check_counter_sweep, make_faulty_task, read_events, run_cli_json, write_task

from sweeps.system.openmp import get_wait_variables

# The driver and the fork servers import this, so both see two GPUs.
MOCK_GPUS = """
import os
from sweeps.executors import connected
from sweeps.system import gpus, memory

def log_event(*words):
    with open("events", "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

connected.get_usable_gpus = lambda _: ["3", "5"]
gpus.create_cuda_context = lambda: log_event("context", os.getpid())
memory.measure_gpu_memory = lambda: memory.MemoryUsage(
    allocated_bytes=1, peak_bytes=1, free_bytes=2**40, total_bytes=2**40
)
log_event("import", os.environ["CUDA_VISIBLE_DEVICES"] or "none", os.environ["OMP_WAIT_POLICY"])
"""


@pytest.mark.parametrize(
    ("options", "sets_cuda_variable"),
    [(LOCAL, False), pytest.param(("--wandb", "off"), True, marks=pytest.mark.slow)],
    ids=["local", "ray"],
)
def test_each_gpu_has_one_fork_server_and_prepares_contexts_unless_trials_configure_cuda(
    tmp_path, options, sets_cuda_variable
):
    trial_code = f"""
        log_event("trial", os.getpid())
        os.environ.update(dict(CUDA_LAUNCH_BLOCKING="1") if {sets_cuda_variable} else ())
        while open("events").read().count("import") < 3:
            time.sleep(0.05)
    """
    task = write_task(tmp_path, MOCK_GPUS + make_faulty_task(trial_code))
    env = {"OMP_WAIT_POLICY": None, "GOMP_SPINCOUNT": None}
    summary = run_cli_json(task, "--trials", 12, "--trials-per-gpu", 3, *options, env=env)
    check_counter_sweep(summary, 12)
    assert "lost" not in {event["outcome"] for event in read_events(summary["dir"], "progress")}
    events = [line.split() for line in Path("events").read_text().splitlines()]
    imports = sorted(words for kind, *words in events if kind == "import")
    assert imports == [["3", "passive"], ["5", "passive"], ["none", "passive"]]
    prepared_pids, trial_pids = ({words[1] for words in events if words[0] == kind} for kind in ("context", "trial"))
    assert not prepared_pids if sets_cuda_variable else prepared_pids & trial_pids
    assert not any(Path("/proc", pid).exists() for pid in prepared_pids)


@pytest.mark.parametrize("name", ["OMP_WAIT_POLICY", "GOMP_SPINCOUNT"])
def test_the_users_openmp_wait_setting_is_not_overridden(name):
    assert get_wait_variables({name: "1"}) == {} != get_wait_variables({"PATH": os.defpath})
