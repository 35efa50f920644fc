"""Runs every command and Python block in the docs, on tiny data and with a small budget."""

import itertools
import re
import shlex
import shutil

import click
import optuna
import pytest
import torch
from PIL import Image
from support import LOCAL, ROOT, run_cli
from wandb_server import WandbServer

import sweeps
from labsweep import cli
from labsweep.models.lenet import LeNet
from sweeps.space.space import Space
from sweeps.tasks.loader import list_registered_tasks

PAGES = [(ROOT / "README.md").read_text(), *(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))]
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", "\n".join(PAGES), re.DOTALL | re.MULTILINE)
LINES = re.findall(r"^sweep .*", "\n".join(text for _, text in BLOCKS).replace("\\\n", " "), re.MULTILINE)
COMMANDS = [list(words) for words in dict.fromkeys(tuple(shlex.split(line, comments=True)[1:]) for line in LINES)]
# Commands with these flags run in the tests of clusters, Slurm, pretrained weights, the examples and the server.
FLAGS_TESTED_ELSEWHERE = {"--address", "--resume", "--pretrained", "--space", "--port"}
REDUCED_VALUES = {"--trials": "2", "--trial": "1", "--gpus": "0"}


def reduce_budget(words):
    words = [REDUCED_VALUES.get(previous, word) for previous, word in itertools.pairwise(["", *words])]
    task = words[1] if words[0] == "debug" else words[0]
    if task in ("cifar", "fashion"):
        words += ["--data", f"data/{task}"]
    if words[0] == "sweep.yaml":
        return [*words, "--trials", "2", *LOCAL]
    if words[0] == "digits":
        return [*words, "--epochs", "1", *LOCAL]
    if task in ("cifar", "fashion", "logistic", "images") and "--epochs 0" not in " ".join(words):
        words += ["--epochs", "1"]  # the last occurrence of an option takes precedence
    if words[0] in ("cifar", "images"):
        words += ["--trials", "1", "--wandb", "off"]
    return words


@pytest.mark.slow
def test_commands_and_python_blocks_run_in_order(lab_data, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples/argparse", ".", dirs_exist_ok=True)
    shutil.copytree(lab_data / "cifar", "photos")
    shutil.copytree("photos/a", "photos/new")
    torch.save(LeNet(classes=2).state_dict(), "cnn.pth")
    shutil.copytree(lab_data / "fashion", lab_data / "cifar/test")
    for name in "ab":
        shutil.move(lab_data / "cifar" / name, lab_data / "cifar/train" / name)
    with WandbServer() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        for words in map(reduce_budget, (words for words in COMMANDS if not FLAGS_TESTED_ELSEWHERE & set(words))):
            if "--detach" in words:  # it reuses the --out of a command in the README
                shutil.rmtree("runs/night")
                words += ["--trials", "2"]
            if {"--detach", "--csv"} & set(words):  # these fork or redirect standard output, so they need a subprocess
                run_cli(*words)
            else:
                assert not cli.sweep.main(words, standalone_mode=False), words
    assert re.search(r"^Trial 1 at epoch 1, val_accuracy [\d.]+$", capsys.readouterr().out, re.MULTILINE)
    assert {run["project"] for run in server.runs.values()} == {"vision"} and len(server.runs) == 2

    Image.new("RGB", (50, 40), "grey").save("cat.jpg")
    namespace = {"sweeps": sweeps, "optuna": optuna, "torch": torch, "Net": lambda: torch.nn.Linear(1, 1), "loss": 0.5}
    for block in (text for language, text in BLOCKS if language == "python"):
        exec(block, namespace)
    assert sweeps.debug(namespace["train"], epochs=2).best.value == 0.5
    assert namespace["logits"].shape == (1, 2)
    assert namespace["study"].best_value == sweeps.show("runs/night").best.value
    assert Space(namespace["space"]).get_baseline()["lr"] == 3e-3


def test_every_command_names_a_task_a_file_or_a_command():
    known_names = {*cli.sweep.commands, *list_registered_tasks()}
    assert {words[0] for words in COMMANDS if not re.search(r"\.(py|yaml)|^-", words[0])} <= known_names


@pytest.mark.parametrize("words", [words for words in COMMANDS if FLAGS_TESTED_ELSEWHERE & set(words)], ids=" ".join)
def test_commands_tested_elsewhere_parse(words):
    _, command, arguments = cli.sweep.resolve_command(click.Context(cli.sweep), words)
    assert command.make_context("sweep", arguments).params


@pytest.mark.parametrize("words", [w for w in COMMANDS if w[0] == "debug" and "average=false" in w], ids=lambda w: w[3])
def test_lab_recipes_run_as_documented(words, lab_data):
    options = cli.debug.make_context("debug", words[1:]).params
    data = {} if options["target"] == "logistic" else {"data": lab_data / options["target"]}
    summary = sweeps.debug(options["target"], model=options["model"], set=options["set"], epochs=1, **data)
    assert (summary.best.params["optimizer"], summary.best.params["momentum"]) == ("sgd", 0)
