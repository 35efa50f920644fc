"""Sweep directories written by a release must open in every later one. Never regenerate the fixture."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sweeps
from sweeps.commands.export import export
from sweeps.reporting.report import write_report
from sweeps.storage.journal import has_writer
from sweeps.storage.output_directory import check_unused
from sweeps.storage.state import Study
from sweeps.storage.sweep_directory import SweepDirectory
from sweeps.storage.writer import Writer

FIXTURE = Path(__file__).with_name("format-1")
JOURNAL = (FIXTURE / "sweep/journal.jsonl").read_bytes()


@pytest.fixture
def sweep_directory():
    return Path(shutil.copytree(FIXTURE, "project"), "sweep")


def test_format_1_opens_reports_exports_and_resumes(sweep_directory):
    before = sweeps.show(sweep_directory)
    assert (before.state, len(before.trials), before.epochs_run) == ("finished", 4, 8)
    assert (before.best.trial, before.best.value) == (3, pytest.approx(0.035258023975202946))
    assert "Learning curves" in write_report(SweepDirectory(sweep_directory)).read_text()
    weight = torch.load(export(sweep_directory, format="pth"), weights_only=True)["weight"]
    assert (weight.item() - 2) ** 2 == pytest.approx(before.best.value, rel=1e-4)
    after = sweeps.resume(sweep_directory, trials=12)
    assert (after.state, len(after.trials)) == ("finished", 12)
    for old, new in zip(before.trials, after.trials, strict=False):
        assert (new.params, new.history[: len(old.history)]) == (old.params, old.history)


def test_a_built_in_task_resumes_in_its_recorded_space_after_a_release_changes_it():
    sweep_directory = shutil.copytree(FIXTURE.with_name("digits-0.1.0"), "digits-sweep")
    before, after = sweeps.show(sweep_directory), sweeps.resume(sweep_directory, trials=6, executor="local")
    assert (after.state, len(after.trials), after.searched) == ("finished", 6, before.searched)
    assert [trial.history[0] for trial in after.trials[:3]] == [trial.history[0] for trial in before.trials]
    assert all(trial.history and "first_share" not in trial.params for trial in after.trials)


def test_an_export_starts_a_new_sweep_though_its_sizes_are_not_searched():
    weights = FIXTURE.with_name("digits-0.1.0") / "best/model.safetensors"
    assert sweeps.debug("digits", init=weights, epochs=0).best.params["width"] == 2


def test_a_failed_reopen_releases_the_journal_lock(sweep_directory):
    sweep = SweepDirectory(sweep_directory)
    sweep.reader.path.write_bytes(JOURNAL + b"damaged\n" + JOURNAL)
    with pytest.raises(sweeps.InputError, match="is damaged"):
        Writer.reopen(sweep, 0)
    assert not has_writer(sweep.reader.path)


@pytest.mark.parametrize(
    ("export_format", "to", "expected"),
    [
        ("yaml", "v1.2/", "v1.2/params.yaml"),
        ("pth", "v1.2/", "v1.2/model.pth"),
        (None, "new.yaml/", "new.yaml/model.safetensors"),
        (None, "existing.pt", "existing.pt/model.safetensors"),
    ],
)
def test_the_suffix_of_an_export_directory_is_not_a_format(sweep_directory, export_format, to, expected):
    Path("existing.pt").mkdir()
    assert export(sweep_directory, format=export_format, to=to).samefile(expected)


def test_a_later_format_asks_for_an_upgrade(sweep_directory):
    (sweep_directory / "journal.jsonl").write_bytes(JOURNAL.replace(b'"format":1', b'"format":99'))
    with pytest.raises(sweeps.InputError, match="Upgrade labsweep"):
        sweeps.show(sweep_directory)


@settings(max_examples=150, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(cut=st.integers(0, len(JOURNAL) - 1), padding=st.sampled_from([b"", b"\0\0\0\n"]))
def test_a_truncated_journal_opens_with_its_complete_lines(tmp_path, cut, padding):
    (tmp_path / "journal.jsonl").write_bytes(JOURNAL[:cut] + padding)
    complete_lines = JOURNAL[:cut].split(b"\n")[:-1]
    if complete_lines:
        summary = sweeps.show(tmp_path)
        assert (summary.state, summary.epochs_run) == (
            "interrupted",
            sum(line.count(b'"metrics"') for line in complete_lines),
        )
    elif not padding:
        check_unused(tmp_path)  # no sweep had begun, so the directory may be used again


@pytest.mark.parametrize("damage", [b"junk", b"[]", b"{}"])
def test_damage_in_the_middle_names_the_line(sweep_directory, damage):
    lines = JOURNAL.split(b"\n")
    (sweep_directory / "journal.jsonl").write_bytes(b"\n".join([*lines[:3], damage, *lines[3:]]))
    with pytest.raises(sweeps.InputError, match=r"Line 4 of .* is damaged"):
        sweeps.show(sweep_directory)


def test_an_internal_error_is_not_reported_as_damage(sweep_directory, monkeypatch):
    monkeypatch.setattr(Study, "apply_event", lambda *_: {}["oops"])
    with pytest.raises(sweeps.SweepError, match=r"KeyError: 'oops'.*fault in labsweep") as error:
        sweeps.show(sweep_directory)
    assert "delete" not in str(error.value) and "damaged" not in str(error.value)


def test_a_sweep_of_format_1_keeps_its_splits_pixels_and_metric():
    """Its images are dim, 16-bit, uneven in their classes and saved twice, all of which new sweeps treat otherwise."""
    sweep_directory = Path(shutil.copytree(FIXTURE.with_name("images-0.3.0"), "project"), "sweep")
    runpy.run_path("project/make_images.py", {"ROOT": Path("project")})
    repeated, after = sweeps.debug(sweep_directory, trial=0), sweeps.resume(sweep_directory, trials=2, executor="local")
    assert (after.state, after.metric) == ("finished", "val_accuracy")
    assert repeated.trials[0].history[0]["val_loss"] == pytest.approx(after.trials[0].history[0]["val_loss"], rel=1e-2)
    assert "balance" not in after.trials[1].params
