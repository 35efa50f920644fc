"""The publisher's decisions, with a mock in place of the W&B client."""

import json
from concurrent.futures import wait
from pathlib import Path
from unittest import mock

import pytest
from recorded import record_sweep

from sweeps.storage.sweep_directory import LOGGED_FILES, SweepDirectory

DIGEST = "0" * 64
FOLD_ROWS = [{"first": "a"}, {"run": 1, "log": {"loss": 1}, "step": 0}]


class MockedPublisher:
    """Publishes one running trial. The `finish` of a run times out if its timeout is below `upload_seconds`."""

    def __init__(self, monkeypatch):
        from sweeps.integrations.wandb import publisher

        self.sweep = SweepDirectory(record_sweep(Path("out").absolute(), 1))
        self.trial = self.sweep.study.trials[0]
        self.trial.state = "running"
        self.runs, self.errors, self.upload_seconds = [], [], 0
        self.save_view = mock.Mock(return_value="url")
        monkeypatch.chdir("out")
        monkeypatch.setattr(publisher.wandb, "init", self.start_run)
        monkeypatch.setattr(publisher.wandb, "Api", mock.MagicMock())
        monkeypatch.setattr(publisher, "NativeSweep", lambda *_: mock.Mock(id=None))
        monkeypatch.setattr(publisher, "save_view", self.save_view)
        destination = publisher.Destination(mode="online", project="p", entity="e", scratch_directory=Path())
        self._publisher = publisher.Publisher(
            self.sweep, destination, mock.Mock(), self.errors.append, skip_uploaded=True
        )

    def start_run(self, *, id, settings, **_):
        run = mock.MagicMock(id=id, dir=f"runs/{id}/files", resumed=False, tags=(), timeout=settings.finish_timeout)

        def finish_run(**_):
            if run.timeout < self.upload_seconds:
                raise TimeoutError

        run.finish.side_effect = finish_run
        self.runs.append(run)
        return run

    def publish_rows(self, rows, state):
        with self.sweep.open_raw_log(self.sweep.get_logged_rows_path(0).name) as file:
            file.writelines(f"{json.dumps(row)}\n".encode() for row in rows)
        self.trial.state = state
        self.sweep.changed_trials.add(0)
        for _ in range(2):  # the second call collects the upload's error
            self._publisher.publish_changes(is_final=False)
            wait(self._publisher._uploads.values())


@pytest.fixture
def publisher(monkeypatch):
    return MockedPublisher(monkeypatch)


def test_a_new_revision_has_its_own_further_runs_and_supersedes_the_earlier_ones(publisher):
    publisher.publish_rows(FOLD_ROWS, "paused")
    publisher.trial.revision = 1
    publisher.publish_rows([], "complete")
    tags = {run.id.partition("-")[2]: list(run.tags) for run in publisher.runs}
    assert tags == {"0": ["superseded"], "0-run1": ["superseded"], "0-1": [], "0-1-run1": []}
    assert publisher.errors == []


@pytest.mark.parametrize(("upload_seconds", "error_count"), [(100, 0), (1000, 1)])
def test_a_file_that_is_saved_after_the_run_opened_extends_the_timeout(publisher, upload_seconds, error_count):
    publisher.publish_rows(FOLD_ROWS, "running")
    LOGGED_FILES.mkdir()
    (LOGGED_FILES / DIGEST).write_bytes(bytes(10_000_000))
    publisher.upload_seconds = upload_seconds
    publisher.publish_rows([{"file": "model.pt", "sha256": DIGEST}], "complete")
    assert [run.timeout for run in publisher.runs] == [15, 115, 115][: 3 - error_count]
    assert len(publisher.errors) == error_count and publisher.runs[1].save.call_count == 1


def test_the_view_follows_the_logged_rows_until_the_first_epoch(publisher):
    publisher.sweep.study.epochs_run = 0  # as in a sweep without a metric, until a trial completes
    publisher.publish_rows([{"first": "a"}], "running")
    publisher.publish_rows([{"log": {"score": 1}, "step": 0}], "running")
    assert publisher.save_view.call_count == 2
    publisher.sweep.study.epochs_run = 1
    for step in (1, 2):
        publisher.publish_rows([{"log": {"score": 1}, "step": step}] * 10**step, "running")
    assert publisher.save_view.call_count == 3
