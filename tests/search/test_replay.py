"""The benchmark of the search, on a small made table."""

import json
import runpy
import sys

import numpy as np
from support import ROOT


def test_the_replay_scores_the_best_trial_and_counts_every_step(tmp_path, monkeypatch, capsys):
    settings = np.random.default_rng(0).random((6, 2))
    losses = settings[:, :1] + 1 / np.arange(1, 51)
    best, second = np.argsort(settings[:, 0])[:2]
    losses[best, 20:] = np.nan  # the leader diverges late
    np.savez(tmp_path / "made-up.npz", X=settings, Y=losses, cost=np.full(6, 2.0))
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.setattr(
        sys, "argv", ["", str(tmp_path), *["--trials", "6", "--workers", "1", "--seeds", "2", "--json"]]
    )
    runpy.run_path(str(ROOT / "benchmarks/replay.py"), run_name="__main__")
    runs = json.loads(capsys.readouterr().out)
    assert [(run["table"], run["loss"]) for run in runs] == [("made-up", losses[second].min())] * 2
    assert all(2 * (21 + 50 + 4) <= run["cost"] < 2 * (21 + 50 + 4 * 9) for run in runs)
