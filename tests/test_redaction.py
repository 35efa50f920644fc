"""Secrets are recognized, and are absent from everything that is stored, printed or uploaded."""

import base64
import json
import os
import pty
import random
import shlex
import subprocess
import traceback
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
from support import LOCAL, make_faulty_task, read_events, run_cli, start_cli, wait_for_exit, write_task

import sweeps
from sweeps.credentials import find_secrets
from sweeps.programs.command import find_command_secrets
from sweeps.protocol.job import EpochReport
from sweeps.protocol.messages import ProcessMessage, redact_message
from sweeps.redaction import Redactor, StreamRedactor, redact_fields, redact_output_and_errors
from sweeps.storage.journal import JournalReader

TOKEN = "hf_Zq7Lm2Xv9Rt4Kp8Wn3Bc6"
PASSWORD = "p@ss/w\"o'r\\d é&9"


def find_leaking_files(directory, secret):
    return [path for path in Path(directory).rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("HF_TOKEN", TOKEN, TOKEN),
        ("WANDB_API_KEY", "1" * 40, "1" * 40),
        ("PGPASSWORD", "hunter2", "hunter2"),
        ("MYSQL_PWD", "48151623", "48151623"),
        ("openaiApiKey", "abcdefghij", "abcdefghij"),
        ("AWS_SECRET_ACCESS_KEY", "/k7MDENG/bPxRfiCY+EXAMPLE", "/k7MDENG/bPxRfiCY+EXAMPLE"),
        ("AUTHORIZATION", f"Bearer {TOKEN}", TOKEN),
        ("DATABASE_URL", "postgres://lab:s3cr%40t!@db/runs", "s3cr@t!"),
        ("REPOSITORY", f"https://{TOKEN}@git.example/lab", TOKEN),
        ("STORAGE", f"AccountName=lab;AccountKey={TOKEN};Suffix=x", TOKEN),
    ],
)
def test_credentials_are_found(name, value, expected):
    assert find_secrets({name: value})[expected] == name


@pytest.mark.parametrize(
    "assignment",
    [
        "TOKENIZERS_PARALLELISM=false",
        "MAX_TOKENS=1024",
        "TOKEN_BUDGET=100000000",
        "KEYBOARD=us",
        "KEYBOARD_LAYOUT=dvorak-programmer",
        "SSH_AUTH_SOCK=/tmp/ssh-abcdef/agent.1234",
        "PWD=/no/such/directory",
        "OLDPWD=/no/such/directory",
        "GIT_AUTHOR_NAME=A Researcher",
        "GOOGLE_APPLICATION_CREDENTIALS=conf/account.json",
        "SSH_KEY=/tmp/missing/id_rsa",
        "RAY_AUTH_MODE=token",
        "METRIC_KEY=val_accuracy",
        "EOS_TOKEN=<|endoftext|>",
        "USE_AUTH=disabled",
        "HF_TOKEN=",
    ],
)
def test_settings_are_not_secrets(assignment):
    assert find_secrets(dict([assignment.split("=")])) == {}


def test_a_variable_passed_under_a_credential_name_is_a_secret():
    command = ["--token=${envvar:A}", "--api-key", "${envvar:B}", "--data=${envvar:C}", "--token", "x", "${envvar:D}"]
    environment = {name: name * 12 for name in "ABCD"}
    assert find_command_secrets(command, environment) == {"A" * 12: "A", "B" * 12: "B"}


@pytest.mark.parametrize(
    "escape",
    [
        str,
        repr,
        ascii,
        json.dumps,
        quote,
        quote_plus,
        shlex.quote,
        lambda text: repr(text.encode()),
        lambda text: json.dumps(repr(text)),
    ],
)
def test_escaped_forms_are_redacted(escape):
    assert Redactor({PASSWORD: "NAME"}).redact_text(escape(PASSWORD)).strip("b'\"") == "[NAME]"


def test_fragments_basic_auth_and_url_passwords_are_redacted():
    redactor = Redactor({TOKEN: "T"})
    assert redactor.redact_text(f"a {TOKEN[:15]}... b ...{TOKEN[-13:]} hf_") == "a [T]... b ...[T] hf_"
    assert (
        redactor.redact_text("ftp://me:pw@host:21/a http://host:80/a@b")
        == "ftp://me:[password]@host:21/a http://host:80/a@b"
    )
    for user in ("a:", "ab:", "abc:"):
        assert "[T]" in redactor.redact_text(base64.b64encode(f"{user}{TOKEN}".encode()).decode())
    assert {redactor.strip_partial_secret(f"{TOKEN[cut:]} rest".encode()) for cut in range(1, len(TOKEN))} == {b" rest"}


def test_the_redaction_of_a_stream_does_not_depend_on_its_chunks():
    generator, secrets = random.Random(0), {TOKEN: "T", "ab" * 10: "K", PASSWORD: "P"}
    redactor = Redactor(secrets)
    for _ in range(300):
        content = " ".join(generator.choices([*secrets, "hf_", "aba", "loss 1\n", "é"], k=8)).encode()
        cuts = sorted(generator.choices(range(len(content)), k=generator.randrange(30)))
        stream = StreamRedactor(lambda: redactor)
        chunks = [stream.redact_chunk(content[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert b"".join(chunks) + stream.flush() == redactor.redact_bytes(content)


def test_redaction_preserves_parameters_and_binary_media(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    content = base64.b64encode(TOKEN.encode()).decode()
    image, page = ({"_medium": kind, "content": content, "caption": None} for kind in ("Image", "Html"))
    redacted_page = page | {"content": base64.b64encode(b"[HF_TOKEN]").decode()}
    message = ProcessMessage(0, EpochReport(logged_rows=[image, page]))
    assert redact_message(message).report.logged_rows == [image, redacted_page]
    event = {"event": "progress", "t": 0, "params": {"error": TOKEN}, "error": TOKEN}
    expected = event | {"error": "[HF_TOKEN]"}
    assert redact_fields(event) == expected
    (journal := Path("journal.jsonl")).write_text(json.dumps(event) + "\n")  # as an earlier release stored it
    assert list(JournalReader(journal).read_new_records()) == [expected]


class OpaqueError(Exception):
    def __str__(self):
        return os.environ["HF_TOKEN"]


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (subprocess.CalledProcessError(1, ["curl", TOKEN]), subprocess.CalledProcessError),
        (FileNotFoundError(2, "missing", TOKEN), FileNotFoundError),
        (ExceptionGroup("several", [KeyError(TOKEN)]), ExceptionGroup),
        (OpaqueError(), sweeps.SweepError),
    ],
    ids=lambda value: type(value).__name__,
)
def test_exceptions_are_redacted_with_their_causes(monkeypatch, error, expected_type):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(expected_type) as raised, redact_output_and_errors():
        raise error from ValueError(TOKEN)
    report = "".join(traceback.format_exception(raised.value))
    assert TOKEN not in report and "[HF_TOKEN]" in report


PROGRAM = """
    import os, subprocess, sys, time, wandb
    token, x = sys.argv[1].partition("=")[2], int(sys.argv[2][-1])
    os.environ["LATE_API_KEY"] = late_key = "Late" + token[::-1]
    wandb.init(config={"token": token}).log({"note": os.environ["HF_TOKEN"], "key": late_key})
    for secret in (token, os.environ["HF_TOKEN"], late_key):
        print(secret[:11], end="")
        time.sleep(0.3 * (x == 1))
        print(secret[11:])
    if x == 2:
        subprocess.run(["false", token, late_key, os.environ["HF_TOKEN"]], check=True)
    print("loss", x)
"""
SWEEP_FILE = """
    command: [python, train.py, "--token=${envvar:LAB}", "${args}"]
    method: grid
    metric: {name: loss, pattern: 'loss (\\S+)'}
    parameters: {x: {values: [1, 2]}}
"""


@pytest.mark.slow
def test_a_programs_secrets_reach_no_file_terminal_or_wandb_run(tmp_path):
    write_task(tmp_path, PROGRAM, "train.py")
    lab_secret = "Vb5Nq1Ys8Df3Gh7Jk2"
    environment = {"HF_TOKEN": TOKEN, "LAB": lab_secret}
    arguments = ("--out", "out", "--cpus", 1, "--executor", "local", "--wandb", "offline", "--json")
    result = run_cli(write_task(tmp_path, SWEEP_FILE, "sweep.yaml"), *arguments, env=environment)
    repeat = run_cli("debug", "out", "--trial", 1, env=environment, status=1)
    assert list(Path("out").rglob("*.wandb"))
    for secret in (TOKEN, lab_secret, lab_secret[::-1]):
        assert find_leaking_files("out", secret[:8]) == []
        assert secret[:8] not in result.stdout + result.stderr + repeat.stdout + repeat.stderr
    assert "[LAB]\n[HF_TOKEN]\n[LATE_API_KEY]\nloss 1\n" in Path("out/logs/trial-0.log").read_text()
    assert "'[LAB]', '[LATE_API_KEY]', '[HF_TOKEN]'" in json.loads(result.stdout)["trials"][1]["error"]


def test_a_secret_known_only_to_a_trial_is_redacted_before_its_error_is_truncated(tmp_path):
    body = f"""
        if trial.number == 1:
            os.environ["NODE_TOKEN"] = "{TOKEN[::-1]}"[::-1]
            raise ValueError("x" * 980 + os.environ["NODE_TOKEN"])
    """
    result = run_cli(write_task(tmp_path, make_faulty_task(body)), "--trials", 2, "--epochs", 1, "--out", "out", *LOCAL)
    assert any(event.get("error", "").endswith("x[NODE_TO") for event in read_events("out"))
    assert find_leaking_files("out", TOKEN[:8]) == [] and TOKEN[:8] not in result.stdout + result.stderr


LEAKING_TASK = make_faulty_task("""
    print("python", os.environ["HF_TOKEN"])
    os.system("echo shell $HF_TOKEN; test -t 1 && echo is a terminal")
    raise ValueError(os.environ["HF_TOKEN"])
""")


def test_debug_redacts_subprocesses_and_tracebacks_and_keeps_the_terminal(tmp_path):
    controller, terminal = pty.openpty()
    task = write_task(tmp_path, LEAKING_TASK)
    wait_for_exit(start_cli("debug", task, env={"HF_TOKEN": TOKEN}, stdout=terminal, stderr=terminal), 1)
    os.close(terminal)
    output = b""
    with pytest.raises(OSError), os.fdopen(controller, "rb", 0) as reader:
        while chunk := reader.read(4096):
            output += chunk
    assert TOKEN.encode() not in output and output.count(b"[HF_TOKEN]") == 3 and b"\nis a terminal\r\n" in output


def test_the_python_api_redacts_output_and_exceptions(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(ValueError, match=r"^\[HF_TOKEN\]$"):
        sweeps.debug(write_task(tmp_path, LEAKING_TASK))
    assert capsys.readouterr().out == "python [HF_TOKEN]\n"
