"""Workspaces and their access policy, without running a program."""

import contextlib
import os
import time
from pathlib import Path

import pytest
from support import write_task

from sweeps.programs.files import fill_lock, scanner, snapshot, workspace
from sweeps.programs.files.fill_lock import FillLock, may_fill_shared_paths
from sweeps.programs.files.isolation import IsolationConfig, open_trial_files
from sweeps.programs.files.layout import ProjectLayout
from sweeps.programs.site.labsweep_hooks.file_access import Operation

LARGE_TEXT = "x" * (snapshot.MAX_COPIED_FILE_BYTES + 1)
OPERATIONS = {"w": Operation.OVERWRITE, "a": Operation.APPEND, "r+": Operation.UPDATE}


class Attempt:
    """Makes the requests that the kernel would make for a program."""

    def __init__(self, files):
        self.files, self.directory = files, Path(files.workspace.working_directory)

    def request_access(self, name, operation):
        return self.files._is_permitted(str(self.directory / name), operation)

    def write_text(self, name, text, mode="w"):
        assert self.request_access(name, OPERATIONS[mode])
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.directory / name).open(mode) as file:
            file.write(text)

    def read_text(self, name):
        return (self.directory / name).read_text()

    def report_metric(self):
        return self.files.check_isolation(has_succeeded=True)


@pytest.fixture
def project(tmp_path):
    return write_task(tmp_path, "", "repository/project/train.py").parent


@pytest.fixture
def start_attempt(tmp_path, project):
    (session_directory := tmp_path / "session").mkdir()

    def start(number, shared=()):
        config = IsolationConfig(
            trial_number=number,
            layout=ProjectLayout(root=str(project), shared=shared),
            sources={},
            session_directory=session_directory,
            record_directory=tmp_path / "records",
            output_directory=tmp_path / f"output-{number}",
            start_time=time.time() + 60,
        )
        return Attempt(cleanup.enter_context(open_trial_files(config, FillLock(session_directory))))

    with contextlib.ExitStack() as cleanup:
        yield start


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def create_files(directory, count, suffix=".png"):
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        (directory / f"{index}{suffix}").touch()


def test_code_and_small_files_are_copied_and_the_rest_is_linked(project, start_attempt):
    create_files(project / "src", 1200, ".py")
    create_files(project / "src/assets", 1200)
    for name, text in {"model.pt": LARGE_TEXT, ".env": "A=1", ".venv/pyvenv.cfg": "", "../data/rows": "1"}.items():
        write_task(project, text, name)
    (project / "latest").symlink_to(project / ".env")
    attempt = start_attempt(0)
    links = {str(path.relative_to(attempt.directory)) for path in attempt.directory.rglob("*") if path.is_symlink()}
    assert links == {"src/assets", "model.pt", ".venv", "latest"}
    assert (attempt.directory / "latest").resolve() == attempt.directory / ".env"
    assert (attempt.read_text("../data/rows"), len(list_names(attempt.directory / "src"))) == ("1", 1201)


def test_later_trials_get_the_first_snapshot(project, start_attempt):
    start_attempt(0)
    (project / "train.py").write_text("edited")
    (project / "last.ckpt").touch()
    attempt = start_attempt(1)
    assert (attempt.read_text("train.py"), list_names(attempt.directory)) == ("", ["train.py"])


def test_a_data_set_is_not_walked(project, monkeypatch):
    for index in range(100):
        create_files(project / f"images/train/{index}", 100)
    listed_paths, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed_paths.append(path) or scandir(path))
    tree = scanner.Scanner(required_directories=[str(project)]).scan_directory(str(project))
    assert [entry.name for entry in tree.leaves] == ["train.py", "train"] and len(listed_paths) < 20


def test_the_copied_bytes_are_bounded(project, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_COPIED_BYTES", 250)
    for index in range(5):
        write_task(project, "x" * 100, f"{index}.csv")
    contents = snapshot.capture_tree(str(project), ProjectLayout(root=str(project))).values()
    assert sum(len(each.content) for each in contents if isinstance(each, snapshot.FileCopy)) == 200


@pytest.mark.parametrize(("mode", "expected_end"), [("w", "new"), ("a", "xnew"), ("r+", "xxxx")])
@pytest.mark.parametrize("name", ["model.pt", "images/model.pt", "data/model.pt", "../results/model.pt"])
def test_a_write_through_a_link_changes_a_private_copy(tmp_path, project, start_attempt, name, mode, expected_end):
    create_files(project / "images", 1001)
    original = write_task(project, LARGE_TEXT, name)
    attempt = start_attempt(0)
    attempt.write_text(name, "new", mode)
    attempt.files.collect_outputs()
    (output,) = (path for path in (tmp_path / "output-0").rglob("*") if path.is_file())
    assert output == tmp_path / "output-0" / name.replace("..", "_parent")
    assert output.read_text()[-4:] == expected_end and original.read_text() == LARGE_TEXT


def test_a_resolved_link_is_private_in_the_next_attempt(project, start_attempt):
    original = write_task(project, LARGE_TEXT, "results.db")
    attempt = start_attempt(0)
    assert not attempt.request_access(original, Operation.UPDATE)
    assert ((error := attempt.report_metric()).trials, error.is_fatal) == ({0}, False)
    attempt = start_attempt(0)
    assert not (attempt.directory / "results.db").is_symlink() and attempt.read_text("results.db") == LARGE_TEXT
    assert not attempt.request_access(original, Operation.UPDATE)
    assert (error := attempt.report_metric()).is_fatal and str(original) in str(error)


def test_a_file_in_a_directory_that_is_too_large_is_not_removed(project, start_attempt, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_EXPANDED_ENTRIES", 10)
    create_files(project / "images", 1001)
    for is_fatal in (False, True):
        attempt = start_attempt(0)
        assert not attempt.request_access("images/0.png", Operation.REMOVE)
        assert attempt.report_metric().is_fatal == is_fatal


def test_kept_files_have_no_link_to_a_file_that_may_change(tmp_path, project, start_attempt):
    write_task(project, LARGE_TEXT, "model.pt")
    attempt = start_attempt(0)
    attempt.write_text("out/3.ckpt", "weights")
    (attempt.directory / "out/last.ckpt").symlink_to(attempt.directory / "out/3.ckpt")
    (attempt.directory / "model.pt").rename(attempt.directory / "out/old.pt")
    attempt.files.collect_outputs()
    assert list_names(tmp_path / "output-0/out") == ["3.ckpt", "last.ckpt"]
    assert (tmp_path / "output-0/out/last.ckpt").readlink() == Path("3.ckpt")


@pytest.mark.parametrize("name", ["data/rows.csv", "../data/raw/rows.csv", "features/rows.csv"])
def test_a_download_is_published_at_the_first_report(project, start_attempt, name):
    first = start_attempt(0, shared=("features",))
    first.write_text(name, "rows")
    assert not (project / name).exists()
    assert first.report_metric() is None
    assert (project / name).read_text() == start_attempt(1, shared=("features",)).read_text(name) == "rows"


def test_a_failed_download_is_not_published(project, start_attempt):
    (attempt := start_attempt(0)).write_text("data/rows.csv", "half")
    attempt.files.check_isolation(has_succeeded=False)
    assert not (project / "data").exists()


@pytest.mark.parametrize(("writer", "expected_trials"), [(0, {1, 2}), (2, {1, 2})])
def test_a_published_file_that_changes_is_withdrawn(project, start_attempt, writer, expected_trials):
    attempts = [start_attempt(0)]
    for name in ("data/rows.csv", "data/state/last.pkl"):
        attempts[0].write_text(name, "first")
    for number in range(3):
        attempts += [start_attempt(number)] if number else []
        assert attempts[number].report_metric() is None
    attempts[writer].write_text("data/rows.csv", "first")
    attempts[writer].write_text("data/state/last.pkl", "second")
    assert (error := attempts[writer].report_metric()).trials == expected_trials and not error.is_fatal
    (attempt := start_attempt(3)).write_text("data/other.pkl", "")
    assert attempt.report_metric() is None and attempts[0].report_metric() is None
    assert list_names(project / "data") == ["rows.csv"] and not (attempt.directory / "data/state").exists()


def test_a_published_file_that_the_user_has_replaced_stays(project, start_attempt):
    (attempt := start_attempt(0)).write_text("data/rows.csv", "first")
    attempt.report_metric()
    (project / "data/rows.csv").unlink()
    (project / "data/rows.csv").write_text("the user's")
    attempt.write_text("data/rows.csv", "second")
    assert attempt.report_metric() is None and (project / "data/rows.csv").read_text() == "the user's"


@pytest.mark.parametrize("shared_path", ["logs/all.csv", "logs"])
def test_listed_paths_take_the_appends_of_all_trials(project, start_attempt, shared_path):
    attempts = [start_attempt(number, shared=(shared_path,)) for number in range(2)]
    for attempt, text in zip(attempts * 2, "abcd", strict=True):
        (attempt.directory / "logs").mkdir(exist_ok=True)
        attempt.write_text("logs/all.csv", text, "a")
        assert attempt.report_metric() is None
    assert (project / "logs/all.csv").read_text() == "abcd"


def test_an_absolute_path_may_hold_an_input_but_no_output_that_others_read(tmp_path, start_attempt):
    first, second, path = start_attempt(0), start_attempt(1), tmp_path / "last.pkl"
    first.write_text(path, "first")
    assert first.report_metric() is None
    assert second.request_access(path, Operation.READ) and first.request_access(path, Operation.READ)
    assert not first.request_access(path, Operation.OVERWRITE)
    assert ((error := first.report_metric()).trials, error.is_fatal) == ({1}, True) and str(path) in str(error)


def test_trials_may_overwrite_and_read_back_an_absolute_path_in_turn(tmp_path, start_attempt):
    for number in range(3):
        (attempt := start_attempt(number)).write_text(tmp_path / "model.pt", str(number))
        assert attempt.request_access(tmp_path / "model.pt", Operation.READ) and attempt.report_metric() is None


def test_the_fill_lock_passes_on_after_a_failure_and_opens_after_a_report(tmp_path):
    first, second, third = (FillLock(tmp_path) for _ in range(3))
    first.acquire(pytest.fail)
    second.acquire(lambda: first.release(is_filled=False))
    heartbeats = []
    third.acquire(lambda: heartbeats.append(second.release(is_filled=True)))
    first.acquire(pytest.fail)
    assert len(heartbeats) == 1


def test_the_fill_lock_opens_if_the_first_trial_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(fill_lock, "IDLE_TIMEOUT_SECONDS", -1)
    (first := FillLock(tmp_path)).acquire(pytest.fail)
    FillLock(tmp_path).acquire(pytest.fail)
    first.record_write()
    heartbeats = []
    FillLock(tmp_path).acquire(lambda: heartbeats.append(first.release(is_filled=True)))
    assert len(heartbeats) == 1


@pytest.mark.parametrize(
    ("source", "is_expected"),
    [
        ("MNIST('../data')", True),
        ("root: data", True),
        ("wget -P data/ $URL", True),
        ("import torch.utils.data", False),
    ],
)
def test_only_a_program_that_names_a_shared_path_may_fill_one(source, is_expected):
    assert may_fill_shared_paths({"train.py": source.encode()}) == is_expected
