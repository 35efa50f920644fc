"""The application of `sweep serve`, without a socket. tests/reporting/test_report.py has the test in a browser."""

import getpass
import html
import os
import re
import shutil
import socket
from pathlib import Path

import pytest
from recorded import UNSAFE_TEXT, record_sweep, truncate_journal
from support import run_cli, run_cli_json

from sweeps.commands import serve
from sweeps.reporting import catalog
from sweeps.storage.events import ConfirmationStarted, SweepFinished, WorkersChanged
from sweeps.storage.request_queue import take_trial_stop_requests
from sweeps.storage.sweep_directory import SweepDirectory, find_sweep_directories
from sweeps.storage.writer import Writer

TOKEN = "0123abcd"


@pytest.fixture
def sweep_directory(tmp_path):
    return record_sweep(tmp_path / "runs" / "one", 6)


@pytest.fixture
def client(sweep_directory):
    return serve.create_application(sweep_directory.parent, TOKEN).test_client()


@pytest.fixture
def writer(sweep_directory):
    """Holds the journal's lock, so that the sweep is running, with trial 0 in its first job."""
    truncate_journal(sweep_directory, lambda event: event["event"] == "leg")
    with Writer.reopen(SweepDirectory(sweep_directory), 0) as writer:
        yield writer


def list_urls(response, attribute="href"):
    return list(map(html.unescape, re.findall(rf' {attribute}="(/[^"]*)"', response.text)))


def get_list(client, **options):
    return client.get(f"/?token={TOKEN}", **options)


def get_trial_url(client, number):
    return list_urls(get_list(client))[0].replace("?", f"/trials/{number}?")


def test_every_route_needs_the_token(client, writer):
    sweep_id = re.search(r"/sweeps/(\w+)", get_list(client).text)[1]
    for rule in client.application.url_map.iter_rules():
        path = rule.rule.replace("<sweep_id>", sweep_id).replace("<int:number>", "0")
        method = "POST" if "POST" in rule.methods else "GET"
        request_paths = set(writer.sweep.path.glob("stop-*"))
        for query in ("", "?token=", "?token=wrong", "?token=%C3%A9"):
            assert client.open(path + query, method=method).status_code == 403
        assert set(writer.sweep.path.glob("stop-*")) == request_paths
        response = client.open(f"{path}?token={TOKEN}", method=method)
        assert response.status_code in (200, 303) and "Set-Cookie" not in response.headers


def test_every_link_opens_and_user_text_is_escaped(client, sweep_directory, monkeypatch):
    monkeypatch.setenv("LAB_API_KEY", "correct-horse-battery")
    shutil.copytree(sweep_directory, sweep_directory.with_name(os.fsdecode(b'<img src=x> #?"\xff')))
    Path(sweep_directory, "logs").mkdir(exist_ok=True)
    Path(sweep_directory, "logs/trial-0.log").write_text(f"1%\r9%\n\x1b[31m{UNSAFE_TEXT}\x1b[0m correct-horse-battery")
    pages, pending = {}, [f"/?token={TOKEN}"]
    while pending:
        if (url := pending.pop()) not in pages:
            response = pages[url] = client.get(url)
            assert response.status_code == 200 and "<img src" not in response.text
            pending += list_urls(response)
    assert len(pages) == 1 + 2 * (1 + 6)
    assert sum(f"<pre>9%\n{UNSAFE_TEXT} [LAB_API_KEY]<" in html.unescape(page.text) for page in pages.values()) == 1
    assert not Path(sweep_directory, "report.html").exists()


@pytest.mark.parametrize("linked_path", ["logs", "logs/trial-0.log", "journal.jsonl", "."])
def test_a_symlink_out_of_the_root_is_not_followed(client, sweep_directory, tmp_path, linked_path):
    Path(sweep_directory, "logs").mkdir(exist_ok=True)
    Path(sweep_directory, "logs/trial-0.log").write_text("private text")
    url = get_trial_url(client, 0)
    assert "private text" in client.get(url).text
    Path(sweep_directory, linked_path).rename(tmp_path / "outside")
    Path(sweep_directory, linked_path).symlink_to(tmp_path / "outside")
    assert "private text" not in client.get(url).text
    assert len(list_urls(get_list(client))) == linked_path.startswith("logs")


@pytest.mark.parametrize("path", ["/sweeps/unknown", "/sweeps/../one/journal.jsonl", "/one/journal.jsonl", "/static/a"])
def test_other_paths_are_not_found(client, path):
    assert client.get(f"{path}?token={TOKEN}").status_code == 404


def test_a_long_log_is_truncated_and_an_unknown_trial_is_not_found(client, sweep_directory):
    Path(sweep_directory, "logs").mkdir(exist_ok=True)
    Path(sweep_directory, "logs/trial-0.log").write_text("".join(f"line {index}\n" for index in range(100_000)))
    assert re.search(r"omitted\]\nline [1-9]\d{4}\n.*line 99999<", client.get(get_trial_url(client, 0)).text, re.DOTALL)
    response = client.get(get_trial_url(client, 6))
    assert response.status_code == 404 and "Its trials are 0 to 5" in response.text


def test_the_list_reads_only_changed_journals_and_shows_damaged_ones(client, sweep_directory, monkeypatch):
    opened_paths = []
    monkeypatch.setattr(catalog, "SweepDirectory", lambda path: opened_paths.append(path) or SweepDirectory(path))
    headers = {"If-None-Match": get_list(client).headers["ETag"]}
    assert get_list(client, headers=headers).status_code == 304 and opened_paths == []
    damaged = shutil.copytree(sweep_directory, sweep_directory.with_name("two"))
    Path(damaged, "journal.jsonl").write_text("damaged\nlines\n")
    response = get_list(client, headers=headers)
    assert "is damaged" in response.text and len(list_urls(response)) == 1 and opened_paths == [damaged]


def test_a_sweep_that_replaces_a_running_one_is_read_from_its_start(client, writer, sweep_directory):
    assert ">1/6<" in get_list(client).text
    shutil.rmtree(sweep_directory)
    record_sweep(sweep_directory, 3)
    assert 'data-label="trials">3<' in get_list(client).text


def test_stop_buttons_write_requests_only_for_a_running_sweep(client, sweep_directory):
    trial_url = get_trial_url(client, 0)
    stop_urls = [trial_url.replace("?", "/stop?"), trial_url.replace("/trials/0?", "/stop?")]
    assert [client.post(url).status_code for url in stop_urls] == [303, 303]
    assert list_urls(get_list(client), "action") == list(sweep_directory.glob("stop-*")) == []
    truncate_journal(sweep_directory, lambda event: event["event"] == "leg")
    with Writer.reopen(SweepDirectory(sweep_directory), 0) as writer:
        assert list_urls(client.get(trial_url), "action") + list_urls(get_list(client), "action") == stop_urls
        assert [client.get(url).status_code for url in stop_urls] == [405, 405]
        assert all("Stopping..." in client.post(url, follow_redirects=True).text for url in stop_urls)
        assert writer.sweep.stop_request_path.exists()
        assert [take_trial_stop_requests(sweep_directory) for _ in range(2)] == [[0], []]


def test_both_lists_show_the_owner_resources_and_progress(client, writer):
    for workers, expected in (
        ([], "waiting"),
        (["w1 node-a", "w2 node-b"], "2 CPU workers"),
        (["w1 node-a gpu0", "w2 node-a gpu0", "w3 node-b gpu0"], "2 GPUs, 3 workers"),
    ):
        writer.record_event(WorkersChanged(workers=workers, notice=None))
        assert f">{expected}<" in get_list(client).text
    assert re.search(rf"running +1/6 .* {getpass.getuser()} +2 GPUs, 3 workers", run_cli("list").stdout)
    (listed,) = run_cli_json("list")["sweeps"]
    assert (listed["owner"], listed["resources"], listed["trial_budget"]) == (getpass.getuser(), expected, 6)


def test_a_confirmation_does_not_show_the_share_of_the_finished_search(client, writer):
    writer.record_event(WorkersChanged(workers=["w1"], notice="This sweep has 1 of 2 cores.", share="1 of 2 cores"))
    writer.record_event(SweepFinished(reason="trials"))
    writer.record_event(ConfirmationStarted(trials=[0], seed_count=2))
    report = client.get(list_urls(get_list(client))[0]).text
    assert "Resources: confirming." in report and "1 of 2 cores" not in report


def test_the_search_skips_directories_that_are_deleted_during_it(sweep_directory, monkeypatch):
    root, walk = sweep_directory.parent, os.walk
    monkeypatch.setattr(os, "walk", lambda path: iter([(path, ["deleted", "one"], [])]) if path == root else walk(path))
    assert find_sweep_directories(root) == [sweep_directory]


def test_a_missing_root_or_a_busy_port_is_an_input_error():
    assert "is not a directory" in run_cli("serve", "missing", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "--port" in run_cli("serve", "--port", listener.getsockname()[1], status=2).stderr
