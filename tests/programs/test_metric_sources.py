"""The monitor's handling of a program's messages, without processes."""

import json
import math
import random
import struct
from pathlib import Path

import pytest
from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event

from sweeps.errors import SweepError
from sweeps.programs.event_files import find_event_files
from sweeps.programs.logged_files import CHUNK_SIZE, export_logged_files, join_logged_path, stage_file
from sweeps.programs.message_router import MessageRouter
from sweeps.programs.site.labsweep_hooks.loggers import extract_scalars
from sweeps.programs.wandb_environment import WandbEnvironment
from sweeps.space.objective import Objective
from sweeps.tasks.tracking import TrackingConfig

RUN_ID = "abc-0"


class FakeProgram:
    """Sends messages as the hooks do, and collects the results."""

    def __init__(self, metric="loss", has_pattern=False, **objective_fields):
        self.metric, self.rows, self.reports, self.warnings = metric, [], [], []
        self.store = Path("store").absolute()
        self.store.mkdir(exist_ok=True)
        self.router = MessageRouter(
            objective=Objective(metric, "minimize", **objective_fields),
            has_pattern=has_pattern,
            environment=WandbEnvironment(TrackingConfig(sweep_id="abc"), 0, {}, Path.cwd(), Path.cwd()),
            staging_directory=self.store,
            write_row=self.write_row,
            send_report=self.reports.append,
            warn=self.warnings.append,
        )

    def write_row(self, row, staged_names):
        self.rows.append(row)
        for name in staged_names:
            (self.store / name).rename(self.store / name.partition(".")[0])

    def send(self, message_type, run_id=RUN_ID, **fields):
        self.router.handle_message({"type": message_type, "run_id": run_id, **fields})

    def start_run(self, run_id=RUN_ID, sweep_id="abc", sync_tensorboard=False):
        self.send("start", run_id, attributes={}, tags=[], config={}, sweep_id=sweep_id)
        self.send("ready", run_id, directory=str(Path(run_id).absolute()), sync_tensorboard=sync_tensorboard)

    def log(self, values, step=None, commit=None, run_id=RUN_ID):
        self.send("log", run_id, values=values, step=step, commit=commit)

    def add_scalar(self, tag, value, step, directory="/logs/run"):
        self.send("tensorboard", directory=directory, step=step, values={tag: value})

    def exit(self):
        self.router.report_remaining_rows()
        self.router.close_runs()

    @property
    def curve(self):
        return [report.values[self.metric] for report in self.reports if self.metric in report.values]

    @property
    def history(self):
        return [(row["step"], row["log"]) for row in self.rows if "log" in row and "run" not in row]


def test_each_step_gives_one_row_and_an_earlier_step_is_dropped():
    (program := FakeProgram()).start_run()
    program.log({"loss": 9, "val": {"a": 1}}, step=5)
    program.log({"loss": 3, "val": {"b": 2}}, step=5)
    assert program.curve == []
    program.log({"loss": 2}, step=7)
    program.log({"loss": 0}, step=6)
    program.exit()
    assert program.history == [(5, {"loss": 3, "val": {"a": 1, "b": 2}}), (7, {"loss": 2})]
    assert [(report.step, report.values) for report in program.reports] == [
        (5, {"val.a": 1, "val.b": 2, "loss": 3}),
        (7, {"loss": 2}),
    ]
    assert "at step 6, after step 7" in program.warnings[0]


@pytest.mark.parametrize("seed", range(20))
def test_recorded_steps_increase_and_reports_equal_the_history(seed):
    rng, program = random.Random(seed), FakeProgram()
    program.start_run()
    for index in range(60):
        if rng.random() < 0.05:
            program.send("finish", exit_code=0)
            program.start_run()
        step, commit = rng.choice([None, rng.randint(0, index + 1)]), rng.choice([None, True, False])
        program.log({rng.choice(["loss", "other"]): index}, step, commit)
    program.exit()
    steps = [step for step, _ in program.history]
    assert steps == sorted(set(steps))
    assert program.curve == [values["loss"] for _, values in program.history if "loss" in values] != []


def test_further_runs_are_recorded_apart_and_give_no_report():
    (program := FakeProgram()).start_run()
    program.start_run("fold", sweep_id="")
    program.log({"loss": 0.1}, run_id="fold")
    assert "only to further W&B runs" in program.router.selector.describe_missing_metric()
    program.log({"loss": 0.5})
    assert program.curve == [0.5]
    assert [row["log"] for row in program.rows if row.get("run") == 1 and "log" in row] == [{"loss": 0.1}]


def test_the_first_run_of_the_sweep_is_the_trials_whatever_its_id():
    program = FakeProgram()
    for run_id, value in (("chosen", 1), ("second", 2)):
        program.start_run(run_id)
        program.log({"loss": value}, run_id=run_id)
    assert program.curve == [1]


@pytest.mark.parametrize(
    ("metric", "logged_name", "kinds", "expected"),
    [
        ("val/loss", "val/loss", None, None),
        ("val/loss", "val/loss", "mean,min", "best"),
        ("val/loss", "val/loss", "last", "last"),
        ("val/loss", "val/loss", "max", "worst"),
        ("val/loss.mean", "val/loss", "mean,min", "mean"),
        ("val/loss.first", "val/loss", None, "first"),
        ("val/loss.mean", "val/loss.mean", None, None),  # the program computes this mean itself
    ],
)
def test_the_suffix_or_else_the_definition_selects_the_summary(metric, logged_name, kinds, expected):
    (program := FakeProgram(metric)).start_run()
    program.send("define_metric", definition={"name": "val/*", "summary": kinds})
    program.log({logged_name: 2})
    assert [report.summary for report in program.reports] == [expected]


@pytest.mark.parametrize(
    ("step", "step_metric", "expected"),
    [("tokens", "epoch", 900), (None, "epoch", 3), (None, None, 70), ("x", None, None)],
)
def test_the_step_is_the_sweep_files_or_else_the_programs(step, step_metric, expected):
    (program := FakeProgram(step=step)).start_run()
    program.send("define_metric", definition={"name": "*", "step_metric": step_metric})
    program.log({"tokens": 900, "epoch": 3})
    program.log({"loss": 2, "global_step": 70})
    assert program.reports[-1].step == expected


def test_a_definition_by_name_takes_precedence_over_a_pattern():
    (program := FakeProgram()).start_run()
    for name, summary in (("loss", "mean"), ("*", "last")):
        program.send("define_metric", definition={"name": name, "summary": summary})
    program.log({"loss": 2})
    assert program.reports[-1].summary == "mean"


def test_an_assigned_summary_counts_unless_it_is_an_initial_value():
    (program := FakeProgram()).start_run()
    program.send("summary", updates=[[["loss"], 0]], removed_keys=[])
    program.log({"loss": 2}, step=4)
    assert program.router.selector.assigned_value is None
    program.send("summary", updates=[[["loss"], 1]], removed_keys=[])
    program.log({"loss": 3}, step=5)
    program.exit()
    assert (program.router.selector.assigned_value, program.curve) == (1, [2, 3])


def test_a_summary_gives_the_metric_if_it_is_never_logged():
    (program := FakeProgram("test.loss")).start_run()
    program.send("summary", updates=[[["test"], {"size": 5}]], removed_keys=[])
    program.send("summary", updates=[[["test", "loss"], 0.25]], removed_keys=[])
    program.exit()
    assert (program.curve, program.rows[-1]["summary"]) == ([0.25], {"test": {"size": 5, "loss": 0.25}})


def test_only_the_metric_may_be_non_finite():
    (program := FakeProgram()).start_run()
    program.log({"loss": 1, "train_loss": math.nan, "image": {"_type": "image-file", "size": 9}, "_timestamp": 1.0})
    program.log({"loss": math.inf})
    assert [report.values for report in program.reports] == [{"loss": 1}, {"loss": math.inf}]


def test_a_metric_that_two_loggers_receive_counts_once():
    program = FakeProgram()
    for step in range(3):
        program.add_scalar("loss", step, step)
        program.send("csv", step=step, values={"loss": step})
    program.exit()
    assert program.curve == [0, 1, 2]
    assert program.history == [(step, {"loss": step, "global_step": step}) for step in range(3)]


@pytest.mark.parametrize("logs_to_wandb", [True, False])
def test_wandb_takes_precedence_over_tensorboard_that_it_does_not_sync(logs_to_wandb):
    (program := FakeProgram()).start_run()
    for step in range(3):
        program.add_scalar("loss", step, step)
    if logs_to_wandb:
        program.log({"loss": 7})
    program.exit()
    assert program.curve == ([7] if logs_to_wandb else [0, 1, 2])


def test_synced_tensorboard_scalars_merge_by_step_and_are_reported_at_once():
    (program := FakeProgram()).start_run(sync_tensorboard=True)
    for tag, value, step in [("loss", 3, 10), ("lr", 1, 10), ("loss", 2, 10), ("lr", 0.5, 20)]:
        program.add_scalar(tag, value, step)
    assert [(report.step, report.values) for report in program.reports] == [
        (10, {"loss": 3, "lr": 1}),
        (10, {"loss": 2}),
    ]


@pytest.mark.parametrize(("metric", "expected", "warning_count"), [("val/loss", 20, 0), ("loss", 10, 1)])
def test_a_directory_in_the_metric_name_chooses_among_equal_tags(metric, expected, warning_count):
    program = FakeProgram(metric)
    for step in range(2):
        program.add_scalar("loss", 10, step, "/logs/train")
        program.add_scalar("loss", 20, step, "/logs/val")
    program.exit()
    assert (program.curve, len(program.warnings)) == ([expected] * 2, warning_count)


def test_a_pattern_is_the_only_source_and_its_values_join_the_history():
    (program := FakeProgram(has_pattern=True)).start_run()
    program.log({"loss": 9, "lr": 1}, step=3)
    program.router.add_output_value(0.5)
    program.add_scalar("loss", 8, 0)
    program.exit()
    assert (program.curve, program.history) == ([0.5], [(3, {"loss": 0.5, "lr": 1})])


def test_event_files_are_read_up_to_a_truncated_record():
    with SummaryWriter("logs") as writer:
        for step in range(3):
            writer.add_scalar("loss", step / 2, step)
    (path,) = find_event_files(Path.cwd(), 0)
    assert find_event_files(Path.cwd(), path.stat().st_mtime + 1) == []
    path.write_bytes(path.read_bytes()[:-1])
    (program := FakeProgram()).router.report_event_files([path])
    assert program.curve == [0, 0.5]


def test_scalars_may_be_tensors():
    event = Event()
    event.summary.value.add(tag="listed", tensor={"dtype": 1, "float_val": [0.5]})
    event.summary.value.add(tag="packed", tensor={"dtype": 2, "tensor_content": struct.pack("<d", 0.1)})
    event.summary.value.add(tag="text", tensor={"dtype": 7, "string_val": [b"x"]})
    event.summary.value.add(tag="vector", tensor={"dtype": 1, "tensor_shape": {"dim": [{"size": 2}]}})
    assert extract_scalars(event) == {"listed": 0.5, "packed": 0.1}


def test_best_gets_the_last_version_of_each_file_and_the_latest_and_best_artifacts():
    (program := FakeProgram()).start_run()
    Path(RUN_ID).mkdir()
    for version, aliases in enumerate([["latest"], ["best", "latest"], ["latest"], ["latest"]]):
        for path in (Path(RUN_ID, "saved.txt"), Path(RUN_ID, "output.log"), Path("weights")):
            path.write_text("v" * (version + 1))
        program.send("files", paths=["saved.txt"])
        entries = [{"path": "inner/weights", "local_path": "weights"}]
        program.send("artifact", artifact={"name": "net", "type": "model", "aliases": aliases, "entries": entries})
    program.exit()
    Path("rows").write_text("".join(f"{json.dumps(row)}\n" for row in program.rows))
    export_logged_files(Path("rows"), program.store, best := Path("best"))
    assert {str(path.relative_to(best)): path.read_text() for path in best.rglob("*") if path.is_file()} == {
        "files/saved.txt": "vvvv",
        "artifacts/net/inner/weights": "vvvv",
        "artifacts/net-best/inner/weights": "vv",
    }
    assert len(list(program.store.iterdir())) == 4


def test_a_staged_text_file_is_redacted_across_chunks_and_a_binary_one_is_unchanged(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", secret := "hf_example0123456789")
    padding = " " * (CHUNK_SIZE - 5)
    for content, expected in ((padding + secret, padding + "[HF_TOKEN]"), (f"\0{secret}",) * 2):
        Path("source").write_text(content)
        assert (tmp_path / stage_file(Path("source"), tmp_path)[1]).read_text() == expected


@pytest.mark.parametrize("logged_path", ["../outside", "/outside", "a/../../outside", ""])
def test_a_logged_path_cannot_leave_its_directory(logged_path):
    with pytest.raises(SweepError, match="not a relative path"):
        join_logged_path(Path("best"), logged_path)


def test_the_client_gets_the_destination_of_the_projects_settings_file(monkeypatch):
    monkeypatch.delenv("WANDB_BASE_URL")
    Path("wandb").mkdir()
    Path("wandb/settings").write_text("[default]\nmode = offline\nproject = filed\nbase_url = http://127.0.0.1:1\n")
    for mode, expected in (("auto", "offline"), ("online", "online")):
        client = WandbEnvironment(TrackingConfig(mode=mode, entity="team"), 3, {}, Path.cwd(), Path.cwd())
        assert client.hook_settings["mode"] == expected
    destination = [client.variables[f"WANDB_{name}"] for name in ("MODE", "ENTITY", "PROJECT", "BASE_URL")]
    assert destination == ["offline", "team", "filed", "http://127.0.0.1:1"]
