import pickle

import pytest
from support import COUNTER_TASK, LOCAL, make_faulty_task, run_cli_json, write_task

import sweeps
from sweeps import InputError
from sweeps.tasks.loader import find_task


def test_only_imported_sources_are_collected(tmp_path):
    for name in ("nets/small.py", "lazy.py", "unrelated.py", ".env", "runs/old/task.py", ".venv/lib/library.py"):
        write_task(tmp_path, "", name)
    write_task(tmp_path, "from . import small", "nets/big.py")
    task = write_task(tmp_path, "import nets.big\ndef later():\n    import lazy\n" + COUNTER_TASK)
    assert list(find_task(task).sources) == ["lazy.py", "nets/big.py", "nets/small.py", "task.py"]


def test_edited_modules_are_imported_again(tmp_path):
    task = write_task(tmp_path, "from sizes import EPOCHS\n" + COUNTER_TASK.replace("epochs=9", "epochs=EPOCHS"))
    for epochs in (3, 40):
        write_task(tmp_path, f"EPOCHS = {epochs}", "sizes.py")
        assert find_task(task).task.epochs == epochs


def test_argparse_in_a_task_file_gets_its_defaults(tmp_path):
    parser = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--epochs', default=2)\n"
    source = make_faulty_task("assert parser.parse_args().epochs == 2").replace("=9", "=parser.parse_args().epochs")
    task = write_task(tmp_path, parser + source)
    assert find_task(task).task.epochs == 2
    assert run_cli_json("debug", task, "--epochs", 3)["epochs_run"] == 3
    assert run_cli_json(task, "--trials", 1, *LOCAL)["epochs_run"] == 2


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("", "cifr", "Did you mean 'cifar'"),
        ("", "task", "Did you mean 'task.py'"),
        ("", "tsak.py", "There is no file .*Did you mean 'task.py'"),
        ("", "task.py", "defines no task"),
        ("x = 1\ndef f(:", "task.py", "task.py, line 2: SyntaxError"),
        ("\nimport nothing_like_it", "task.py", "task.py, line 2: ModuleNotFoundError"),
        ("import sweeps\nsweeps.Float(2, 1)", "task.py", "line 2: The bounds 2 and 1 are reversed"),
        (COUNTER_TASK, "task.py:trian", "Did you mean 'train'"),
        (COUNTER_TASK + COUNTER_TASK.replace("def train", "def other"), "task.py", "several tasks: train, other"),
        (COUNTER_TASK + "sweeps.debug(train)", "task.py", "starts a sweep when it is imported"),
    ],
    ids=range(10),
)
def test_load_error_names_its_cause(tmp_path, source, target, message):
    write_task(tmp_path, source)
    with pytest.raises(InputError, match=message):
        find_task(target)


@pytest.mark.parametrize("has_init", [True, False])
@pytest.mark.parametrize("parts", [".parts", "src.parts"])
def test_task_in_a_package_is_loaded(tmp_path, parts, has_init):
    if has_init:
        write_task(tmp_path, "", "src/__init__.py")
    write_task(tmp_path, "EPOCHS = 4", "src/parts.py")
    found = find_task(
        write_task(tmp_path, f"from {parts} import EPOCHS\n" + COUNTER_TASK.replace("=9", "=EPOCHS"), "src/train.py")
    )
    assert found.task.epochs == 4 and {"src/parts.py", "src/train.py"} <= found.sources.keys()


def test_task_in_a_package_uses_a_space_file_and_exports_its_output_directory(tmp_path):
    source = """
        import pickle, sweeps
        from sklearn.linear_model import Ridge
        from .parts import ROWS

        @sweeps.task(metric="error", goal="minimize")
        def train(trial):
            model = Ridge(**trial.params).fit(ROWS, [0, 1, 2])
            (trial.folder / "model.pkl").write_bytes(pickle.dumps(model))
            trial.report(error=1 - model.score(ROWS, [0, 1, 2]))
    """
    for name, text in (("__init__", ""), ("parts", "ROWS = [[0], [1], [2]]"), ("train", source)):
        write_task(tmp_path, text, f"pkg/{name}.py")
    write_task(tmp_path, "parameters:\n  alpha: {values: [5.0, 0.1, 1.0]}", "space.yaml")
    summary = run_cli_json("pkg/train.py", "--space", "space.yaml", "--out", "out", *LOCAL)
    assert [trial["state"] for trial in summary["trials"]] == ["complete"] * 3
    estimator = pickle.loads((tmp_path / "out/best/files/model.pkl").read_bytes())
    assert estimator.alpha == summary["best"]["params"]["alpha"] == 0.1


def test_searched_epoch_count_above_the_limit_is_an_input_error(tmp_path):
    task = write_task(tmp_path, COUNTER_TASK.replace('{"x":', '{"num_epochs": sweeps.Int(2, 30), "x":'))
    with pytest.raises(InputError, match="num_epochs is searched up to 30.*--epochs 30"):  # noqa: RUF043
        sweeps.run(task, executor="local")
