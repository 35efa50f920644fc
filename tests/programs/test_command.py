"""A sweep file's command and its project, without running anything."""

import subprocess

import pytest
from support import write_task
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from sweeps import InputError
from sweeps.commands.task_lookup import find_task
from sweeps.programs.preloading import find_script_imports
from sweeps.programs.project import read_project_sources

FILE = """
program: train.py
metric: {name: loss}
parameters:
  batch-size: {value: 8}
  a.b: {value: "x y; $(rm z)"}
  fast: {value: true}
  slow: {value: false}
  sizes: {value: [1, 2]}
  optimizer:
    parameters:
      lr: {value: 1e-5}
"""


def build_arguments(tmp_path, command, text=FILE):
    write_task(tmp_path, "", "train.py")
    task = find_task(write_task(tmp_path, f"{text}command: {command}", "sweep.yaml")).task
    return task.build_arguments(task.build_space("cpu").get_baseline(), json_file="c.json", trial_dir="/t", seed=7)


@pytest.mark.parametrize("macro", ["args", "args_no_equals", "args_no_boolean_flags", "args_json"])
def test_macros_are_filled_as_wandbs_agent_fills_them(tmp_path, macro):
    config = {
        "batch-size": 8,
        "a.b": "x y; $(rm z)",
        "fast": True,
        "slow": False,
        "sizes": [1, 2],
        "optimizer": {"lr": 1e-5},
    }
    expected = create_sweep_command_args({"args": {name: {"value": value} for name, value in config.items()}})[macro]
    assert build_arguments(tmp_path, f'[echo, "${{{macro}}}"]')[1:] == expected


@pytest.mark.parametrize(("macro", "sign"), [("no_hyphens", ""), ("append_hydra", "+"), ("override_hydra", "++")])
def test_hydra_gets_nested_parameters_dotted(tmp_path, macro, sign):
    assert build_arguments(tmp_path, f'[echo, "${{args_{macro}}}"]')[-2:] == [
        f"{sign}sizes=[1, 2]",
        f"{sign}optimizer.lr=1e-05",
    ]


def test_the_other_macros(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", "/d")
    command = '["${env}", echo, "${program}", "${args_json_file}", "--in=${envvar:DATA}/x", "${trial_dir}/m.pt", 3]'
    assert build_arguments(tmp_path, command) == ["echo", "train.py", "c.json", "--in=/d/x", "/t/m.pt", "3"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("train.py", "trian.py", "no trian.py.*Did you mean 'train.py'"),
        ("program: train.py", "", "names no `program` or `command`"),
        ("program: train.py", 'command: [python, "${program}"]', "Add `program:`"),
        ("program: train.py", 'command: [python, train.py, "${arg}"]', "Did you mean 'args'"),
        ("program: train.py", 'command: [echo, "${envvar:NO_SUCH}"]', "NO_SUCH is not set"),
        ("program: train.py", "command: python train.py", "give it as a list"),
        ("program: train.py", "command: [no-such-tool]", "cannot run no-such-tool"),
        ("metric: {name: loss}", "", "has no metric"),
        ("name: loss", "pattern: 'loss .*'", "no group"),
        ("name: loss", "pattern: '(('", "not a valid regular expression"),
        ("program: train.py", "program: train.py\nshared: data", "shared: expected a list of paths"),
    ],
)
def test_a_bad_sweep_file_says_what_to_change(tmp_path, old, new, message):
    write_task(tmp_path, "", "train.py")
    with pytest.raises(InputError, match=message):
        find_task(write_task(tmp_path, FILE.replace(old, new), "sweep.yaml"))


def test_only_source_is_sent_to_other_machines(tmp_path):
    source = ["conf/model.json", "conf/train.yaml", "lib/tokens.py", "run.sh", "train.py"]
    private = [
        ".env",
        "secret.py",
        "api_keys.py",
        "conf/apikey.yaml",
        "conf/secrets.yaml",
        "api_key.toml",
        "service-account.json",
        "local.yaml",
    ]
    bulk = ["env/pyvenv.cfg", "env/lib/a.py", "data/rows.csv", "model.pt", "runs/a/journal.jsonl", "runs/a/b.py"]
    for name in source + private + bulk:
        write_task(tmp_path, "", name)
    write_task(tmp_path, "local.yaml", ".gitignore")
    subprocess.run(["git", "init", "--quiet"], check=True)
    assert list(read_project_sources(tmp_path, ["train.py"])) == source


@pytest.mark.parametrize(
    ("script", "libraries", "environment"),
    [
        ("import own, torch.nn\nfrom timm import data", ["numpy", "torch.nn", "timm"], {}),
        ("import os\nos.environ['A'] = 'b'\nimport torch", ["os", "torch"], {"A": "b"}),
        ("import os, torch\nos.environ['A'] = str(1)\nimport timm", ["os", "torch"], {}),
        ("import os\nos.environ['A'] = str(1)\nimport torch", None, {}),
    ],
)
def test_libraries_are_warmed_only_as_the_script_would_find_them(script, libraries, environment):
    found = find_script_imports("train.py", {"train.py": script.encode(), "own.py": b"import numpy"}, ".")
    assert ([name for name, _ in found.libraries] if found.can_preload else None, found.environment) == (
        libraries,
        environment,
    )


def test_the_seed_macro_may_be_a_word_or_part_of_one(tmp_path):
    assert build_arguments(tmp_path, '[echo, "${seed}", "--seed=${seed}"]') == ["echo", "7", "--seed=7"]
