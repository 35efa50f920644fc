"""Programs that use the real W&B client, TensorBoard or Lightning's CSV logger, swept by the real command."""

import base64
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from artifact_server import ArtifactServer
from support import LOCAL, read_events, run_cli, run_cli_json, write_task
from wandb_server import API_KEY

SECRET = "hf_example0123456789"
RUNGS = "early_terminate: {type: hyperband, min_iter: 1, max_iter: 3}"
FULL_SCRIPT = """
    import multiprocessing, os, pathlib
    import numpy as np, wandb

    def train_model(run, x):
        for epoch in range(1, 4):
            run.log({"loss": x + 1 / epoch}, step=np.int64(10 * epoch))
            run.log({"epoch": epoch, "gain": -epoch}, step=10 * epoch, commit=True)

    def train_fold(index):
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            del os.environ[name]
        with wandb.init(name=f"fold-{index}", job_type="fold") as run:
            run.log({"loss": -1})

    def run_process(function, *arguments):
        process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
        process.start()
        process.join()
        assert process.exitcode == 0

    assert wandb.login()
    with wandb.init(mode="online", dir=".", save_code=True, config={"x": 9, "token": os.environ["HF_TOKEN"]}) as run:
        print("console output")
        run.config.update({"x": 8})
        x = run.config.x
        assert (run.sweep_id, run.id) == (os.environ["WANDB_SWEEP_ID"], os.environ["WANDB_RUN_ID"]) and run.name
        run.define_metric("loss", step_metric="epoch")
        run.define_metric("gain", summary="max,mean")
        run.log({"image": wandb.Image(np.zeros((2, 2), np.uint8)), "table": wandb.Table(["x"], [[x]])})
        run_process(train_fold, 0)
        with wandb.init(reinit="create_new", name="fold-1", job_type="fold") as fold_run:
            fold_run.log({"loss": -2})
        pathlib.Path("saved.txt").write_text("early")
        run.save("saved.txt")
        run_process(train_model, run, x)
        pathlib.Path("saved.txt").write_text(f"late {x}")
        pathlib.Path(run.dir, "note.txt").write_text(os.environ["HF_TOKEN"])
        artifact = wandb.Artifact("network", "model", metadata={"x": x})
        with artifact.new_file("weights.txt") as file:
            file.write(f"weights {x}")
        run.log_artifact(artifact).wait()
        run.summary["test"] = 2 * run.summary["loss"]
"""


@pytest.fixture
def server():
    with ArtifactServer() as server:
        yield server


def write_project(script, metric="metric: {name: loss, goal: minimize}", values="[2, 1]", extra=""):
    write_task(".", script, "train.py")
    text = f"program: train.py\nmethod: grid\n{metric}\nparameters: {{x: {{values: {values}}}}}\n{extra}"
    return write_task(".", text, "sweep.yaml")


def get_curves(summary):
    return [[entry[summary["metric"]] for entry in trial["history"]] for trial in summary["trials"]]


def get_line_plots(server):
    (view,) = server.views.values()
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    return {panel["config"]["metrics"][0]: panel["config"]["xAxis"] for panel in sections[0]["panels"]}


def check_uploaded_runs(server, summary):
    folds = [run for run in server.runs.values() if run["jobType"] == "fold"]
    runs = {run["summary"]["trial"]: (name, run) for name, run in server.runs.items() if run["jobType"] == "trial"}
    assert len(server.runs) == 3 * len(runs) == 3 * len(summary["trials"])
    assert {(run["displayName"], run["summary"]["loss"], len(run["history"]), run.get("sweep")) for run in folds} == {
        ("fold-0", -1, 1, None),
        ("fold-1", -2, 1, None),
    }
    for (_, run), curve in zip((runs[index] for index in sorted(runs)), get_curves(summary), strict=True):
        assert [(row["_step"], row["loss"], row["epoch"]) for row in run["history"][1:]] == [
            (10 * epoch, loss, epoch) for epoch, loss in enumerate(curve, 1)
        ]
    name, best_run = runs[summary["best"]["trial"]]
    config = json.loads(best_run["config"])
    assert (config["x"]["value"], config["token"]["value"]) == (1, "[HF_TOKEN]")
    assert (best_run["summary"]["test"], best_run["summary"]["gain"]) == (2 * (1 + 1 / 3), {"max": -1, "mean": -2})
    assert server.uploads[f"{name}/{best_run['history'][0]['image']['path']}"].startswith(b"\x89PNG")
    assert json.loads(server.uploads[f"{name}/{best_run['history'][0]['table']['path']}"])["data"] == [[1]]
    assert (server.uploads[f"{name}/saved.txt"], server.uploads[f"{name}/note.txt"]) == (b"late 1", b"[HF_TOKEN]")
    (artifact,) = (each for each in server.artifacts.values() if each["artifactCollectionName"] == "network")
    assert (artifact["runName"], artifact["state"], json.loads(artifact["metadata"])) == (name, "COMMITTED", {"x": 1})
    assert server.uploads["artifact/weights.txt"] == b"weights 1"
    for private_text in (SECRET, "console output", "train_fold", str(Path.cwd()), f'"{socket.gethostname()}"'):
        assert not any(private_text.encode() in body for body in server.request_bodies)
    assert not [name for name in server.uploads if Path(name).name in ("requirements.txt", "wandb-metadata.json")]
    assert server.unknown_requests == []


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["online", "off", "offline"])
def test_a_script_has_the_real_client_and_all_that_it_logs_is_uploaded_once(server, mode):
    env = server.env | {"HF_TOKEN": SECRET}
    project = write_project(FULL_SCRIPT, values="[2, 3, 1]", extra=RUNGS)
    summary = run_cli_json(project, "--cpus", 1, "--executor", "local", "--wandb", mode, "--out", "out", env=env)
    assert get_curves(summary) == [[3], [4], [2, 1.5, 1 + 1 / 3]]
    assert Path("out/best/artifacts/network/weights.txt").read_text() == "weights 1"
    assert [Path("out/best/files", name).read_text() for name in ("saved.txt", "note.txt")] == ["late 1", "[HF_TOKEN]"]
    contents = [path.read_bytes() for path in Path("out").rglob("*") if path.is_file()]
    assert not [content for content in contents if SECRET.encode() in content or API_KEY.encode() in content]
    assert "Traceback" not in Path("out/logs/trial-0.log").read_text()
    assert list(Path().rglob("wandb")) == ([] if mode == "off" else [Path("out/wandb")])
    assert (server.request_bodies != []) == (mode == "online")
    shutil.move("out", "moved")
    if mode == "offline":
        runs = [path.absolute() for path in Path("moved/wandb").glob("offline-run-*")]
        client_env = server.env | {"HOME": str(Path.home()), "WANDB_ERROR_REPORTING": "false"}
        subprocess.run([sys.executable, "-m", "wandb", "sync", *runs], cwd="moved", env=client_env, check=True)
    if mode != "off":
        check_uploaded_runs(server, summary)
    for _ in range(2 if mode == "off" else 1):
        run_cli("sync", "moved", env=server.env)
        check_uploaded_runs(server, summary)
    assert get_line_plots(server) == {"loss": "epoch", "gain": "_step"}


def test_a_run_that_is_passed_to_a_spawned_process_reports_from_there():
    script = """
        import multiprocessing, wandb

        def train_model(run, x):
            for epoch in (1, 2):
                run.log({"loss": x / epoch})

        if __name__ == "__main__":
            run = wandb.init()
            process = multiprocessing.get_context("spawn").Process(target=train_model, args=(run, run.config.x))
            process.start()
            process.join()
    """
    assert get_curves(run_cli_json(write_project(script, values="[3]"), *LOCAL)) == [[3, 1.5]]


@pytest.mark.slow
def test_a_silent_server_does_not_delay_a_script(server):
    server.mode = "hang"
    script = "import wandb\nwandb.login()\nwith wandb.init(mode='online') as run: run.log({'loss': run.config.x})"
    result = run_cli(write_project(script), "--executor", "local", "--time", 30, "--out", "out", env=server.env)
    assert result.stderr.count("W&B") == 1
    assert [event["outcome"] for event in read_events("out", "progress") if event["outcome"]] == ["complete"] * 2


@pytest.mark.slow
def test_use_artifact_downloads_online_and_fails_clearly_offline(server):
    script = """
        import pathlib, wandb
        with wandb.init() as run:
            directory = run.use_artifact("dataset:latest", type="dataset").download()
            run.log({"loss": run.config.x + float(pathlib.Path(directory, "offset.txt").read_text())})
    """
    project = write_project(script)
    for options, env, problem in ((LOCAL, server.env, "mode is off"), (LOCAL[:2], {}, "you are not logged in")):
        error = run_cli(project, *options, env=env, status=1).stderr
        assert "use_artifact('dataset:latest') needs a W&B server" in error and problem in error
    assert server.request_bodies == []
    assert get_curves(run_cli_json(project, *LOCAL[:2], env=server.env)) == [[2.25], [1.25]]
    assert server.artifact_users == set(server.runs) and len(server.runs) == 2


TENSORBOARD_SCRIPT = """
    import sys, tensorboardX, wandb
    x = float(sys.argv[1].partition("=")[2])
    {}
    with tensorboardX.SummaryWriter("logs") as writer:
        for step in (1, 2, 4):
            writer.add_scalar("loss", x / step, step)
            writer.add_scalar("lr", 1, step)
"""
CSV_SCRIPT = """
    import sys
    from lightning.pytorch.loggers import CSVLogger
    logger = CSVLogger("logs")
    for step in (1, 2, 4):
        logger.log_metrics({"loss": float(sys.argv[1].partition("=")[2]) / step, "lr": 1}, step)
    logger.save()
"""


@pytest.mark.parametrize(
    ("script", "command"),
    [
        pytest.param(TENSORBOARD_SCRIPT.format("wandb.init(sync_tensorboard=True)"), "", id="synced"),
        pytest.param(TENSORBOARD_SCRIPT.format(""), "", id="without W&B", marks=pytest.mark.slow),
        pytest.param(
            TENSORBOARD_SCRIPT.format(""),
            'command: [python, -E, train.py, "${args}"]',
            id="without hooks",
            marks=pytest.mark.slow,
        ),
        pytest.param(CSV_SCRIPT, "", id="CSV", marks=pytest.mark.slow),
    ],
)
def test_the_metric_may_come_from_tensorboard_or_the_csv_logger(script, command):
    summary = run_cli_json(write_project(script, extra=f"{RUNGS}\n{command}"), "--cpus", 1, *LOCAL)
    assert get_curves(summary) == [[2], [1, 0.5, 0.25]]
    assert [entry["lr"] for entry in summary["trials"][1]["history"]] == [1, 1, 1]


@pytest.mark.slow
def test_a_grid_without_a_metric_runs_in_full_and_keeps_every_trials_files():
    script = """
        import pathlib, wandb
        with wandb.init() as run:
            for epoch in range(1, 5):
                run.log({"score": run.config.x * epoch})
            pathlib.Path("result.txt").write_text(str(run.config.x))
    """
    project = write_project(script, metric="", values="[1, 2, 3]")
    output = run_cli(project, "--out", "out", "--keep", 1, *LOCAL).stdout
    assert "12.0000" in output and "no trial is the best" in output
    summary = run_cli_json("show", "out")
    assert (summary["state"], summary["best"]) == ("finished", None)
    assert [(trial["state"], trial["results"]) for trial in summary["trials"]] == [
        ("complete", {"score": 4 * x}) for x in (1, 2, 3)
    ]
    assert [Path(f"out/checkpoints/{number}/files/result.txt").read_text() for number in range(3)] == ["1", "2", "3"]
    assert "no best trials" in run_cli("confirm", "out", status=2).stderr
    assert "8.0000" in run_cli("debug", "out", "--trial", 1).stdout
    project.write_text(project.read_text().replace("grid", "bayes"))
    assert "has no metric" in run_cli(project, *LOCAL, status=2).stderr


@pytest.mark.slow
def test_the_rows_of_a_format_2_sweep_are_uploaded(server):
    run_cli(write_project("import wandb\nwandb.init().log({'loss': 1})", values="[1]"), "--out", "out", *LOCAL)
    page = {"_medium": "Html", "suffix": ".html", "content": base64.b64encode(b"<p>x</p>").decode(), "caption": None}
    rows = [
        {"tags": ["old"], "config": {"x": 1, "own": 2}, "first": "0123abcd"},
        {"log": {"page": page, "table": {"_medium": "Table", "columns": ["a"], "data": [[1]]}}, "step": 0},
        {"log": {"loss": 1}, "step": 0},
        {"log": {"spread": {"_medium": "Histogram", "counts": [1], "edges": [0, 1]}}, "step": 4},
        {"summary": {"test": 7}},
    ]
    Path("out/logs/trial-0.wandb.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for _ in range(2):
        run_cli("sync", "out", env=server.env)
        (run,) = server.runs.values()
        first, second = run["history"]
        assert (first["loss"], first["page"]["_type"], first["table"]["nrows"]) == (1, "html-file", 1)
        assert (second["_step"], second["spread"]["values"], run["summary"]["test"]) == (4, [1], 7)
        assert "old" in run["tags"] and json.loads(run["config"])["own"]["value"] == 2
    assert get_line_plots(server) == {"loss": "_step"}
