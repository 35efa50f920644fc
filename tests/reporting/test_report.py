"""report.html in a real browser."""

import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from recorded import UNSAFE_TEXT, record_sweep
from support import LOCAL, make_faulty_task, run_cli, start_cli, wait_for_exit, write_task

import sweeps
from sweeps.reporting.importance import compute_importances
from sweeps.reporting.report import build_report_context, write_report
from sweeps.reporting.summary import summarize_sweep
from sweeps.storage.events import SweepFinished
from sweeps.storage.sweep_directory import SweepDirectory
from sweeps.storage.writer import Writer

BROWSER = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")

CLASSIFIER_CHART_IDS = {"curves", "metric-0", "metric-1", "metric-2", "progress", "confusion"}


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("needs chromium on PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=BROWSER, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def open_report(browser):
    page, errors = browser.new_page(offline=True), []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url))

    def open_report(sweep_directory):
        page.goto(Path(sweep_directory, "report.html").absolute().as_uri())
        return page

    yield open_report
    page.close()
    assert errors == []


def get_chart_ids(page):
    return set(page.eval_on_selector_all(".js-plotly-plot:has(svg)", "charts => charts.map(chart => chart.id)"))


def test_a_classifiers_report_agrees_with_the_summary(open_report, digits_sweep):
    page, best = open_report(digits_sweep["dir"]), digits_sweep["best"]
    assert page.inner_text("#best-trial") == f"Trial {best['trial']}"
    assert page.inner_text("#validation") == f"{best['value']:.4f}"
    assert page.inner_text("#test") == f"{best['test']['accuracy']:.4f}"
    assert page.inner_text("#gain") != "" and page.inner_text("#saved") == f"{digits_sweep['epochs_saved']} epochs"
    assert get_chart_ids(page) >= {*CLASSIFIER_CHART_IDS, "parallel", "cost-0", "parameter-0"}
    assert "too few trials" in page.inner_text("#no-importance") and "95% interval" in page.inner_text(".statistics")
    assert page.inner_text("#next code >> nth=0").startswith("sweep confirm")
    matrix = page.evaluate("document.getElementById('confusion').data[0].z")
    correct, total = sum(row[index] for index, row in enumerate(matrix)), sum(map(sum, matrix))
    assert correct / total == best["test"]["accuracy"]
    assert (page.locator("figure").count(), page.locator("figure.incorrect").count()) == (40, total - correct)


def test_one_trial_with_two_inputs_shows_the_decision_boundary(open_report):
    sweeps.debug("logistic", out="out")
    assert get_chart_ids(open_report("out")) == {*CLASSIFIER_CHART_IDS, "boundary"}


@pytest.mark.parametrize("trials", [40, 2000])
@pytest.mark.slow
def test_a_large_report_sorts_and_escapes_user_text(open_report, tmp_path, trials):
    run_cli("report", record_sweep(tmp_path / "out", trials))
    page = open_report("out")
    assert page.title() == page.inner_text("h1") == UNSAFE_TEXT and page.locator("img").count() == 0
    assert "at the edge of an important range (lr = " in page.inner_text("#next") and UNSAFE_TEXT in page.inner_text(
        "#failures"
    )
    assert get_chart_ids(page) >= {"curves", "metric-0", "progress", "importance", "parallel", "parameter-3"}
    for expected in (range(trials), reversed(range(trials))):
        page.click("th:first-child button")
        assert page.locator("#trials td:first-child").all_text_contents() == list(map(str, expected))


def test_importance_ignores_epochs_after_the_first_rung(tmp_path):
    recorded_sweep = SweepDirectory(record_sweep(tmp_path / "out", 150))
    expected = compute_importances(recorded_sweep)
    assert expected["lr"] > 0.7
    for trial in recorded_sweep.study.trials:
        for epoch in trial.history[1:]:
            epoch["metrics"]["loss"] = -trial.params["noise"]
    assert compute_importances(recorded_sweep) == expected


def test_selected_trial_is_highlighted_and_table_filters_and_sorts_on_unrounded_values(open_report, tmp_path):
    write_report(SweepDirectory(record_sweep(tmp_path / "out", 40)))
    page, summary = open_report("out"), sweeps.show("out")
    selected_trial = next(trial for trial in summary.trials if trial.length == 1 and not trial.error)
    best_trial = summary.trials[summary.best.trial]
    page.click(f"tr[data-trial='{selected_trial.number}']")
    highlighted_ids = page.eval_on_selector_all(
        ".plot", "all => all.filter(plot => plot.data.some(trace => trace.name == 'selection')).map(plot => plot.id)"
    )
    assert {"curves", "parallel", "parameter-0", "cost-0"} <= set(highlighted_ids)
    first_losses = (f"{trial.history[0]['loss']:.4g}" for trial in (selected_trial, best_trial))
    assert "up to epoch 1: {}, against the best trial's {}".format(*first_losses) in page.inner_text("#selection")
    curves = page.evaluate("document.getElementById('comparison').data.map(trace => trace.y)")
    assert curves == [[row["loss"] for row in trial.history] for trial in (best_trial, selected_trial)]
    expect(page.locator("#comparison")).to_be_in_viewport(ratio=0.99)
    row_box = page.locator("tr[aria-selected=true]").bounding_box()
    assert row_box["y"] + row_box["height"] <= page.locator("#selection").bounding_box()["y"]
    page.click("#selection button")
    page.locator("#cost-0").scroll_into_view_if_needed()
    star = page.locator("#cost-0 .xy .scatterlayer .trace:last-child .point").bounding_box()
    page.mouse.move(star["x"] + star["width"] / 2, star["y"] + star["height"] / 2)
    page.wait_for_selector("#cost-0 .hovertext")
    page.mouse.down()
    page.mouse.up()
    page.wait_for_selector("tr[aria-selected=true]")
    assert page.evaluate("document.getElementById('parameter-0').layout.xaxis.type") == "log"

    def get_visible_trials():
        return page.eval_on_selector_all(
            "#trials tbody tr:not([hidden])", "rows => rows.map(row => +row.dataset.trial)"
        )

    page.fill("#filter", "pruned lr > 0.002")
    page.click("th button:text-is('lr')")
    expected = [trial for trial in summary.trials if trial.state == "pruned" and trial.params["lr"] > 0.002]
    assert (
        get_visible_trials() == [trial.number for trial in sorted(expected, key=lambda trial: trial.params["lr"])] != []
    )
    for text, is_expected in {
        "state=complete": lambda trial: trial.state == "complete",
        "Best Epoch>2 and state != complete": lambda trial: trial.best_epoch > 2 and trial.state != "complete",
        "kind='=SUM(1)', extra<=2": lambda trial: trial.params.get("extra", 3) <= 2,
    }.items():
        page.fill("#filter", text)
        expected = [trial.number for trial in summary.trials if is_expected(trial)]
        assert sorted(get_visible_trials()) == expected != []
        assert page.inner_text("#filter-status") == f"{len(expected)} of 40 trials"
    for text, expected_message in {
        "rate < 1": 'no column "rate"',
        "lr<": "needs a value",
        "lr<high": "needs a number",
        "lr>0<1": "Cannot parse",
        "state=pruned,failed": "takes one value",
        "pruned or failed": '"or" is not supported',
    }.items():
        page.fill("#filter", text)
        assert expected_message in page.inner_text("#filter-status") and len(get_visible_trials()) == 40


@pytest.mark.parametrize(
    ("scenario", "expected_command"),
    [
        ("running", "sweep stop out"),
        ("interrupted", "sweep resume out"),
        ("not started", "sweep resume out"),
        ("time-limited", "sweep resume out --trials"),
        ("all failed", "sweep resume out --retry-failed"),
    ],
)
def test_report_of_every_sweep_state_fits_a_narrow_viewport(open_report, tmp_path, scenario, expected_command):
    journal = record_sweep(tmp_path / "out", 20, fails=lambda _: scenario == "all failed") / "journal.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[: {"not started": 2, "all failed": None}.get(scenario, 30)]))
    with Writer.reopen(SweepDirectory("out"), 0) as writer:
        if scenario == "time-limited":
            writer.record_event(SweepFinished(reason="time"))
        write_report(
            writer.sweep, {"interrupted": scenario, "not started": "interrupted", "all failed": "failed"}.get(scenario)
        )
    page = open_report("out")
    assert expected_command in page.inner_text("#next")
    assert ("No trial has a valid result" in page.inner_text("main")) == (scenario in ("not started", "all failed"))
    assert page.locator("#saved").count() == 0 and page.locator("#status").bounding_box()["y"] < 150
    assert f"started {len(sweeps.show('out').trials)} of 20 trials" in page.inner_text("#status")
    if scenario not in ("running", "time-limited"):
        assert expected_command in page.inner_text("#status")
    for width in (390, 1200, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_timeout(400)
        sizes = "all => all.map(plot => [plot.clientWidth - plot.querySelector('svg').clientWidth, plot.clientHeight])"
        assert all(
            abs(width_difference) < 2 and height > 250
            for width_difference, height in page.eval_on_selector_all(".plot", sizes)
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_swipe_over_a_chart_is_left_to_the_browser(browser, tmp_path):
    page = browser.new_page(has_touch=True, is_mobile=True, viewport={"width": 390, "height": 800})
    page.goto(write_report(SweepDirectory(record_sweep(tmp_path / "out", 5))).as_uri())
    is_default_allowed = page.eval_on_selector(
        "#curves .nsewdrag",
        """target => ["touchstart", "touchmove"].every(type => {
            const touches = [new Touch({identifier: 0, target, clientX: 200, clientY: type.length * 40})];
            return target.dispatchEvent(new TouchEvent(type, {touches, changedTouches: touches, cancelable: true}));
        })""",
    )
    assert is_default_allowed and page.locator(".modebar-btn").count() == 0
    page.close()


def test_cost_excludes_start_up_and_the_best_trials_range_is_shaded(tmp_path):
    space = {
        "optimizer": sweeps.Choice(["sgd", "adam"]),
        "lr": [sweeps.Float(0.1, 1, when={"optimizer": "sgd"}), sweeps.Float(0.001, 0.01)],
    }
    sweep = SweepDirectory(record_sweep(tmp_path / "out", 11, space=space))
    for trial in sweep.study.trials:
        trial.history[0]["seconds"] = 30 + trial.number
    figures = build_report_context(sweep, summarize_sweep(sweep), None)["figures"]
    costs = {(trace["xaxis"], x) for trace in figures["cost-0"]["data"] for x in trace["x"]}
    assert costs == {("x", 1), ("x2", 0)}
    assert [(shape["x0"], shape["x1"]) for shape in figures["parameter-1"]["layout"]["shapes"]] == [(0.1, 1)]


@pytest.mark.slow
def test_the_served_pages_follow_a_sweep_and_stop_a_trial_and_the_sweep(browser, tmp_path):
    source = make_faulty_task('print("output of trial", trial.number, flush=True)')
    options = ("--trials", 3, "--epochs", 100_000, "--no-early-stop", "--cpus", 1, "--out", "night", *LOCAL)
    server, page = start_cli("serve"), browser.new_page()
    driver = start_cli(write_task(tmp_path, source), *options, env={"EPOCH_SECONDS": 0.3})
    page.set_default_timeout(90_000)
    try:
        page.goto(server.stdout.readline().strip())
        assert {socket.laddr.ip for socket in psutil.Process(server.pid).net_connections()} == {"127.0.0.1"}
        page.click("tr.running a:text('night')")
        page.fill("#filter", "trial=0")
        page.click("tr[data-trial='0'] td:nth-child(3)")
        point_count = "(document.getElementById('comparison').data[0].x.length)"
        page.wait_for_function(f"() => {point_count} > {page.evaluate(point_count)}")
        assert page.input_value("#filter") == "trial=0"
        page.click("#selection a")
        page.wait_for_selector("#log:has-text('output of trial 0')")
        page.click("text=Stop this trial")
        page.wait_for_selector("#failures:has-text('Stopped from its `sweep serve` page')")
        page.click("text=All sweeps")
        page.click("tr.running button")
        page.wait_for_selector("#status.interrupted")
        wait_for_exit(driver, status=130)
        assert "This sweep was interrupted" in Path("night/report.html").read_text()
    finally:
        page.close()
        driver.terminate()
        server.send_signal(signal.SIGINT)
        wait_for_exit(server, status=130)
