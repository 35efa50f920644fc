"""`--sampler` and `--from` with Optuna's samplers and storages."""

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend
from support import LOCAL_OPTIONS

import sweeps
from sweeps.config.search_setup import load_warm_start_configs, open_earlier_search
from sweeps.config.validation import validate_options
from sweeps.space.space import Space


def create_study(storage, name="first", direction="maximize"):
    study = optuna.create_study(storage=storage, study_name=name, direction=direction)
    distributions = dict.fromkeys("xy", optuna.distributions.FloatDistribution(0, 9))
    for x, state, value in [(1, "COMPLETE", 5), (2, "PRUNED", 9), (3, "COMPLETE", 7), (4, "FAIL", None)]:
        state = optuna.trial.TrialState[state]
        study.add_trial(
            optuna.create_trial(state=state, value=value, params={"x": x, "y": 0}, distributions=distributions)
        )


def read_values(source):
    (source,) = validate_options({"learn_from": source}).learn_from
    configs = load_warm_start_configs(*open_earlier_search(source), Space({"x": sweeps.Float(0, 9)}))
    return [value for params in configs for value in params.values()]


def test_a_storage_gives_its_trials_best_first(tmp_path):
    create_study(f"sqlite:///{tmp_path}/study.db")
    create_study(optuna.storages.JournalStorage(JournalFileBackend(f"{tmp_path}/study.log")))
    contents = (tmp_path / "study.db").read_bytes()
    for source in (f"sqlite:///{tmp_path}/study.db", tmp_path / "study.db", tmp_path / "study.log"):
        assert read_values(source) == [3, 1, 2]
    assert (tmp_path / "study.db").read_bytes() == contents
    create_study(f"sqlite:///{tmp_path}/study.db", "second", "minimize")
    assert read_values(f"{tmp_path}/study.db#second") == [1, 3, 2]
    with pytest.raises(sweeps.InputError, match="after a #: first, second"):
        read_values(tmp_path / "study.db")


def test_an_unreadable_storage_is_refused_and_not_created(tmp_path):
    (tmp_path / "notes.txt").write_text("some\ntext\n")
    for source in (f"sqlite:///{tmp_path}/missing.db", tmp_path / "notes.txt", "unknown://name"):
        with pytest.raises(sweeps.InputError, match="not a sweep directory or a readable Optuna storage"):
            read_values(source)
    assert not (tmp_path / "missing.db").exists()


@pytest.mark.parametrize("value", ["tpee", optuna.samplers.TPESampler])
def test_an_invalid_sampler_is_refused(value):
    with pytest.raises(sweeps.InputError, match="--sampler must be one of auto, tpe, gp"):
        validate_options({"sampler": value})


@pytest.mark.slow
def test_an_instance_is_used_and_a_resume_without_it_warns(tmp_path, capsys):
    @sweeps.task(space={"x": sweeps.Float(0, 1)}, metric="loss", goal="minimize")
    def train(trial):
        trial.report(loss=trial.params["x"])

    options, grid = {"cpus": 1, **LOCAL_OPTIONS}, [0.1, 0.2, 0.3]
    sweeps.run(train, trials=2, out=tmp_path / "out", sampler=optuna.samplers.GridSampler({"x": grid}), **options)
    summary = sweeps.resume(tmp_path / "out", task=train, trials=3, sampler=optuna.samplers.GridSampler({"x": grid}))
    assert sorted(trial.params["x"] for trial in summary.trials) == grid
    assert "an instance of" not in capsys.readouterr().err
    assert len(sweeps.resume(tmp_path / "out", task=train, trials=4).trials) == 4
    assert "an instance of GridSampler, so it continues with --sampler auto" in capsys.readouterr().err
