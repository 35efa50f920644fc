"""Which of a program's files are sent to cluster nodes."""

import subprocess

import pytest
from support import write_task

from sweeps.programs.project import read_project_sources

KEY = "9f3b7c1d5e8a2b6c4d0e9f3b7c1d5e8a2b6c4d0e"
ORDINARY_FILES = {
    "run.sh": 'source env.sh\nexport HF_TOKEN=$LAB_TOKEN\npython "$HERE/train.py" --token "$HF_TOKEN"',
    "train.py": "import imported_token\nfrom nets import build",
    "imported_token.py": f"TOKEN = '{KEY}'",
    "nets/__init__.py": "",
    "plugins/env.py": "class Environment:\n    key = 'observation'\n    api_key = os.environ['API_KEY']",
    "plugins/tokenizer.py": "pad_token = '[PADDING]'\ntoken = next_token_from_model",
    "conf/env/cartpole.yaml": "obs_key: observation\nmax_tokens: 100000000\napi_key: ${oc.env:API_KEY}",
    "conf/model.json": '{"eos_token": "<|endoftext|>"}',
}
CREDENTIAL_FILES = {
    "env.sh": "export LAB=anything",
    "hf_token.py": "VALUE = 'anything'",
    "conf/service-account.json": "{}",
    "conf/gcp.json": '{"private_key": "-----BEGIN PRIVATE KEY-----"}',
    "conf/database.yaml": "url: postgres://lab:hunter2@db/runs",
    "conf/local.toml": 'password = "correcthorse"',
    "setup.sh": f"export WANDB_API_KEY={KEY}",
    "download.sh": f"curl -H 'Authorization: Bearer {KEY}' host",
    "upload.py": f"import hf_token\ndef upload():\n    wandb.login(key='{KEY}')",
    "settings.py": "LAB = 'from-the-environment'",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "from-the-environment")
    for name, content in (ORDINARY_FILES | CREDENTIAL_FILES).items():
        write_task(tmp_path, content, name)
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        ["python", "train.py"],
        ["bash", "run.sh"],
        ["python", "-m", "train", "--setup", "env.sh", "--account", "conf/service-account.json"],
    ],
)
def test_without_git_only_imported_files_may_hold_a_credential(project, command):
    assert set(read_project_sources(project, command)) == set(ORDINARY_FILES)


def test_tracked_files_are_sent_unless_their_path_names_a_credential(project):
    subprocess.run(["git", "init", "--quiet"], check=True)
    subprocess.run(["git", "add", "env.sh", "conf/local.toml", "conf/service-account.json"], check=True)
    assert set(read_project_sources(project, ["train.py"])) == {*ORDINARY_FILES, "env.sh", "conf/local.toml"}
