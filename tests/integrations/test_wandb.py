"""The real W&B client, against a fake server."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from recorded import record_sweep
from support import (
    COUNTER_TASK,
    ROOT,
    make_faulty_task,
    read_events,
    run_cli,
    run_cli_json,
    start_cli,
    wait_for_exit,
    wait_until,
    write_task,
)
from wandb_server import API_KEY, WandbServer

import sweeps


@pytest.fixture
def server():
    with WandbServer() as server:
        yield server


def check_runs(server, summary):
    runs = {run["summary"]["trial"]: run for run in server.runs.values()}
    assert len(server.runs) == len(runs) == len(summary["trials"])
    for trial in summary["trials"]:
        run, is_best = runs[trial["number"]], trial["number"] == summary["best"]["trial"]
        history = [{key: value for key, value in row.items() if key[0] != "_"} for row in run["history"]]
        config = {key: entry["value"] for key, entry in json.loads(run["config"]).items() if key != "_wandb"}
        assert (history, config) == (trial["history"], trial["params"])
        assert run["displayName"].endswith(f"trial-{trial['number']}")
        assert run["summary"]["state"] == trial["state"]
        assert run["summary"].get(f"best_{summary['metric']}") == trial["best_value"]
        assert (run["summary"].get("best_epoch"), run["summary"]["train_seconds"]) == (
            trial["best_epoch"],
            trial["seconds"],
        )
        assert (run["open"], run["exitcode"]) == (False, trial["state"] == "failed")
        assert ("best" in run["tags"]) == is_best
    assert len({run["groupName"] for run in runs.values()}) == 1
    assert server.unknown_requests == []
    return runs


def check_sweep_and_view(server, max_run_count):
    assert len(server.sweeps) == 1 and {run["sweep"] for run in server.runs.values()} == {"sweep1"}
    (view,) = server.views.values()
    assert re.fullmatch("nw-[0-9a-f]+-v", view["name"])  # other ids may not survive the conversion to a URL
    section = json.loads(view["spec"])["section"]
    view_types = {panel["viewType"] for part in section["panelBankConfig"]["sections"] for panel in part["panels"]}
    assert view_types == {"Run History Line Plot", "Parallel Coordinates Plot", "Parameter Importance", "Run Comparer"}
    assert f'"maxRuns": {max_run_count}' in json.dumps(section)
    assert next(iter(server.runs.values()))["groupName"] in json.dumps(section["runSets"])


@pytest.mark.slow
def test_online_runs_are_live_survive_a_resume_and_obey_the_stop_button(server, tmp_path):
    faults = """
        print(os.environ["WANDB_API_KEY"])
        if trial.number == 1: raise ValueError
        if trial.number == 2: trial.report(train_loss=float("nan"))
        if trial.number == 3: time.sleep(150)
    """
    task = write_task(
        tmp_path, make_faulty_task(faults).replace("+ 1 / counter.steps", "+ 1 / counter.steps - (trial.number == 11)")
    )
    env = server.env | {
        "WANDB_ENTITY": "team",
        "WANDB_PROJECT": "overridden",
        "WANDB_RUN_ID": "one",
        "EPOCH_SECONDS": 0.1,
    }
    process = start_cli(task, "--trials", 8, "--project", "vision", "--out", "out", env=env)
    blocked_run_id = wait_until(lambda: next((name for name in list(server.runs) if name.endswith("-3")), None))
    wait_until(
        lambda: any(run["summary"].get("state") == "pruned" and not run["open"] for run in list(server.runs.values()))
    )
    server.stop_requests.add(blocked_run_id)
    result = wait_for_exit(process)
    assert f"W&B: {server.url}/team/vision?nw=" in result.stderr and "Warning" not in result.stderr
    assert sweeps.show("out").trials[3].error == "Stopped from its W&B page."
    check_runs(server, run_cli_json("show", "out"))

    summary = run_cli_json("resume", "out", "--trials", 12, env=env)
    assert summary["best"]["trial"] == 11
    assert {(run["entity"], run["project"]) for run in check_runs(server, summary).values()} == {("team", "vision")}
    check_sweep_and_view(server, 12)
    assert server.sweep_states == {"sweep1": "FINISHED"} and any(b'"RUNNING"' in body for body in server.request_bodies)
    assert [path for path in Path("out").rglob("*") if path.is_file() and API_KEY.encode() in path.read_bytes()] == []
    names = {Path(name).name for name in server.uploads}
    assert names <= {"config.yaml", "wandb-summary.json", "manifest", "model.json"}
    assert not any(b"EPOCH_SECONDS" in body or bytes(tmp_path) in body for body in server.request_bodies)


@pytest.mark.slow
def test_retrained_trial_with_different_results_supersedes_its_run(server):
    Path("task.py").write_text("""
import os, time, sweeps

@sweeps.task(space={"x": sweeps.Float(0, 1)}, metric="loss", goal="minimize", epochs=2)
def train(trial):
    for _, epoch in enumerate(trial.epochs()):
        if epoch == 2 and not os.path.exists("died"):
            open("died", "w").close()
            time.sleep(5)
            os._exit(1)
        trial.report(loss=trial.params["x"] - time.time() / 1e9)
        time.sleep(1.1)
""")
    first = run_cli_json("task.py", "--trials", 1, "--out", out := "Jo's lr=0.1", env=server.env)
    assert len(first["trials"][0]["history"]) == 2
    superseded_runs = {name: run for name, run in server.runs.items() if "superseded" in run["tags"]}
    ((name, run),) = superseded_runs.items()
    assert (run["open"], run["summary"]["state"], len(run["history"])) == (False, "superseded", 1)
    assert not [key for key in run["summary"] if key.startswith("best_")]
    del server.runs[name]
    check_runs(server, first)
    run_cli("sync", out, env=server.env)
    check_runs(server, first)
    check_sweep_and_view(server, 10)
    (view,) = server.views.values()
    (run_set,) = json.loads(view["spec"])["section"]["runSets"]
    assert '"name": "tags"}, "op": "NIN", "value": ["superseded"]' in json.dumps(run_set)

    Path("died").unlink()
    run_cli("task.py", "--trials", 1, "--out", "offline", "--wandb", "offline")
    assert [path.name[-4:] for path in Path("offline/wandb").glob("offline-run-*")] == ["-0-1"]


def test_sync_uploads_a_moved_sweep_and_can_be_repeated(server, digits_sweep):
    shutil.copytree(digits_sweep["dir"], "moved", ignore=shutil.ignore_patterns("wandb"))
    assert "not logged in" in run_cli("sync", "moved", status=1).stderr
    for _ in range(2):
        assert "Trials on W&B: 10" in run_cli("sync", "moved", env=server.env).stdout
        best_run = check_runs(server, digits_sweep)[digits_sweep["best"]["trial"]]
        check_sweep_and_view(server, 10)
    assert best_run["summary"]["test_accuracy"] == digits_sweep["best"]["test"]["accuracy"]
    (artifact,) = server.artifacts.values()
    assert (artifact["artifactTypeName"], artifact["state"]) == ("model", "COMMITTED")
    assert "best" in [alias["alias"] for alias in artifact["aliases"]]
    assert server.uploads["artifact/model.safetensors"] == Path("moved/best/model.safetensors").read_bytes()


@pytest.mark.slow
def test_deleted_view_is_recreated_and_rejected_view_does_not_affect_runs(server, format_v1_sweep):
    server.UpsertView2 = lambda variables: {"upsertView": None}
    assert "could not be saved" in run_cli("sync", format_v1_sweep, env=server.env).stderr
    check_runs(server, run_cli_json("show", format_v1_sweep))
    del server.UpsertView2
    for _ in range(2):
        server.views.clear()
        run_cli("sync", format_v1_sweep, env=server.env)
        check_sweep_and_view(server, 10)


@pytest.fixture
def format_v1_sweep():
    return shutil.copytree(ROOT / "tests/storage/format-1/sweep", "old")


@pytest.mark.parametrize("status", [410, 409])
@pytest.mark.slow
def test_a_deleted_run_or_sweep_gets_a_new_id(server, format_v1_sweep, status):
    server.deleted_status = status
    run_cli("sync", format_v1_sweep, env=server.env)
    first = min(server.runs)
    server.delete_id(first)
    server.delete_id("sweep1")
    for _ in range(2):
        run_cli("sync", format_v1_sweep, env=server.env)
        assert {run["sweep"] for run in check_runs(server, run_cli_json("show", format_v1_sweep)).values()} == {
            "sweep2"
        }
    assert f"{first}-r1" in server.runs and server.sweep_states["sweep2"] == "FINISHED"


@pytest.mark.slow
def test_transient_rejection_creates_no_duplicate_run(server, format_v1_sweep):
    run_cli("sync", format_v1_sweep, env=server.env)
    names = sorted(server.runs)
    server.transient_failure_counts = {names[0]: 1, names[1]: 2}
    run_cli("sync", format_v1_sweep, env=server.env)
    assert sorted(server.runs) == names and not any(server.transient_failure_counts.values())
    check_runs(server, run_cli_json("show", format_v1_sweep))


@pytest.mark.slow
def test_native_sweep_deleted_during_upload_changes_no_run_id(server, format_v1_sweep):
    run_cli("sync", format_v1_sweep, env=server.env)
    names, get_resume_status = sorted(server.runs), server.RunResumeStatus
    server.RunResumeStatus = lambda variables: server.delete_id("sweep1") or get_resume_status(variables)
    run_cli("sync", format_v1_sweep, env=server.env)
    assert {name: run["sweep"] for name, run in server.runs.items()} == dict.fromkeys(names, "sweep2")
    server.delete_id("sweep2")
    server.error_statuses = {"GetSweep": 403, "GetSweepLegacy": 403}  # only the rejected runs reveal the deletion
    run_cli("sync", format_v1_sweep, env=server.env)
    assert sorted(server.runs) == names


@pytest.mark.slow
def test_rejected_run_or_sweep_does_not_block_other_runs(server, tmp_path):
    server.rejected_run_suffixes, server.rejects_sweeps = ("trial-1",), True
    result = run_cli("sync", directory := record_sweep(tmp_path / "out", 40), env=server.env, status=1)
    assert "no sweep page" in result.stderr and "this run is not acceptable" in result.stderr
    assert sorted(run["summary"]["trial"] for run in server.runs.values()) == [0, *range(2, 40)]
    assert not any(run["open"] for run in server.runs.values()) and sweeps.show(directory).state == "finished"


@pytest.mark.slow
def test_runs_do_not_wait_for_the_native_sweep_and_join_it_later(server, tmp_path):
    server.error_statuses["UpsertSweep"] = 500
    task = write_task(tmp_path, make_faulty_task('while not os.path.exists("go"): time.sleep(0.1)'))
    process = start_cli(task, "--trials", 1, "--epochs", 1, "--out", "out", env=server.env)
    try:
        (run,) = wait_until(lambda: list(server.runs.values()))
        assert not run.get("sweep")
        server.error_statuses.clear()
        wait_until(lambda: run.get("sweep"))
    finally:
        Path("go").touch()
        result = wait_for_exit(process)
    assert "no sweep page yet" in result.stderr and "Warning" not in result.stderr
    check_runs(server, run_cli_json("show", "out"))
    assert server.sweep_states == {"sweep1": "FINISHED"}


@pytest.mark.slow
def test_native_sweep_is_replaced_only_if_the_server_reports_it_missing(server, format_v1_sweep):
    run_cli("sync", format_v1_sweep, env=server.env)
    server.error_statuses = {"GetSweep": 403, "GetSweepLegacy": 403}
    run_cli("sync", format_v1_sweep, env=server.env)
    assert len(server.sweeps) == 1
    server.error_statuses.clear()
    server.GetSweep = server.GetSweepLegacy = lambda _: {"project": {"sweep": None}}  # runs can still use its id
    run_cli("sync", format_v1_sweep, env=server.env)
    assert {run["sweep"] for run in check_runs(server, run_cli_json("show", format_v1_sweep)).values()} == {"sweep2"}


@pytest.mark.slow
def test_failure_to_mark_the_native_sweep_finished_does_not_fail_sync(server, format_v1_sweep):
    server.error_statuses["SweepWithRuns"] = 500
    assert "Trials on W&B: 4" in run_cli("sync", format_v1_sweep, env=server.env).stdout
    assert server.sweep_states == {"sweep1": "PENDING"}


@pytest.mark.slow
def test_wandb_settings_apply_unless_options_override_them(server, tmp_path):
    task = write_task(
        tmp_path, COUNTER_TASK.replace('{"x": sweeps.Float(0, 1)}', '{"x": 0, "a": {"b": sweeps.Int(1, 9)}}')
    )
    env, arguments = {"WANDB_API_KEY": API_KEY, "WANDB_BASE_URL": None}, (task, "--trials", 1, "--epochs", 1, "--out")
    write_task(tmp_path, f"[default]\nbase_url = {server.url}\nproject = filed\nentity = team\n", "wandb/settings")
    subprocess.run([sys.executable, "-m", "wandb", "offline"], check=True, capture_output=True)
    run_cli(*arguments, "out", env=env)
    (tmp_path / "elsewhere").mkdir()
    run_cli("resume", "../out", "--trials", 2, env=env, cwd="elsewhere")
    assert server.request_bodies == [] and len(list(Path("out/wandb").glob("offline-run-*"))) == 2
    assert not [path for path in Path("wandb").iterdir() if path.is_dir()]

    summary = run_cli_json(*arguments, "online", "--wandb", "online", "--entity", "me", env=env)
    (run,), (view,) = server.runs.values(), server.views.values()
    assert (run["entity"], run["project"]) == ("me", "filed")
    assert "config:a.value.b" in view["spec"]
    assert json.loads(run["config"])["a"]["value"]["b"] == summary["best"]["params"]["a.b"]


def test_without_login_each_trial_is_an_offline_run_that_wandb_sync_uploads(server, digits_sweep):
    shutil.copytree(digits_sweep["dir"], "moved")
    runs = [str(path.absolute()) for path in Path("moved/wandb").glob("offline-run-*")]
    assert len(runs) == 10
    env = server.env | {"HOME": str(Path.home()), "WANDB_ERROR_REPORTING": "false"}
    subprocess.run([sys.executable, "-m", "wandb", "sync", *runs], cwd="moved", env=env, check=True, timeout=90)
    check_runs(server, digits_sweep)
    assert "artifact/model.pt2" in server.uploads


@pytest.mark.parametrize(("mode", "time_limit_seconds"), [("reject", 600), ("hang", 40)])
@pytest.mark.slow
def test_failing_server_causes_one_warning_and_a_bounded_delay(server, counter_task, mode, time_limit_seconds):
    server.mode = mode
    options = ("--time", time_limit_seconds, "--executor", "local")  # on a busy machine, Ray can take 30 s to start
    result = run_cli(counter_task, "--trials", 6, *options, "--out", "out", env=server.env)
    assert result.stderr.count("W&B") == 1 and "sweep sync out" in result.stderr
    assert read_events("out", "finished")[0]["t"] < min(time_limit_seconds, read_events("out", "exported")[0]["t"] + 30)
