"""How the tuner turns a trial process's messages into journal events."""

from dataclasses import replace

import pytest
from simulation import FaultyExecutor, Simulation, make_failure

from sweeps.protocol.job import EpochReport, Failure, JobResult, SavedWeights, make_crash_result
from sweeps.protocol.messages import ProcessMessage, redact_message


@pytest.mark.parametrize(
    ("result", "expected_outcome", "expected_error"),
    [
        (JobResult("cancelled"), "stopped", "Stopped."),
        (JobResult("paused"), "stopped", "Stopped."),
        (make_failure(), "stopped", "Stopped."),
        (make_crash_result("killed"), "stopped", "Stopped."),
        (JobResult("complete"), "complete", None),
        (JobResult("diverged", failure=Failure("loss was nan")), "diverged", "loss was nan"),
    ],
)
def test_stop_request_decides_the_outcome_unless_the_trial_has_ended(result, expected_outcome, expected_error):
    class CancellingExecutor(FaultyExecutor):
        def schedule_message(self, worker, message, delay_seconds=0):
            if isinstance(message, ProcessMessage) and message.payload == JobResult("cancelled"):
                message = replace(message, payload=result)
            super().schedule_message(worker, message, delay_seconds)

    def stop_after_two_epochs():
        if simulation.study.epochs_run == 2:
            simulation.tuner.stop_trial(0, "Stopped.")

    simulation = Simulation(1)
    simulation.run_sweep(CancellingExecutor(), on_iteration=stop_after_two_epochs)
    last_event = simulation.recorder.events[-1]
    assert (last_event["outcome"], last_event.get("error")) == (expected_outcome, expected_error)


def test_trials_paused_at_a_report_are_requeued_when_another_starts_an_epoch_loop():
    class LateLoopExecutor(FaultyExecutor):
        def make_report(self, job, epoch):
            report, seconds = super().make_report(job, epoch)
            job_units.append(job.unit)
            return replace(report, unit="report" if len(job_units) == 1 else "epoch"), seconds

    job_units, limit_checks = [], []
    simulation = Simulation(9, method="random")
    simulation.run_sweep(LateLoopExecutor(), unit=None, check_epoch_limit=lambda: limit_checks.append(True))
    assert job_units[:3] == [None, "report", "epoch"] and limit_checks == [True]
    assert [event["trial"] for event in simulation.recorder.events if event.get("outcome") == "restart"] == [0]


def test_redaction_covers_every_text_field_and_leaves_the_original_unchanged():
    text = "https://user:correct-horse-battery@localhost/repository"
    weights = SavedWeights(epoch=1, file_name="a", model_file_name="b", ambiguity=text)
    report = EpochReport(weights=weights, warning=text, no_checkpoint_reason=text, logged_rows=[{"url": text}])
    message = ProcessMessage(1, JobResult("failed", report, Failure(text, traceback=text, signature=text)))
    redacted = repr(redact_message(message))
    assert "correct-horse" not in redacted and redacted.count("localhost/repository") == repr(message).count(text) == 7


def test_a_paused_trial_that_is_stopped_is_not_promoted():
    def stop_paused_trials():
        for number in [*simulation.get_trials_in_state("paused"), 99]:
            simulation.tuner.stop_trial(number, "Stopped.")

    simulation = Simulation(4, method="random")
    study = simulation.run_sweep(on_iteration=stop_paused_trials)
    assert [(trial.state, len(trial.history)) for trial in study.trials] == [("stopped", 1)] * 4
