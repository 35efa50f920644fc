"""Level 3: sweeps from a script or a notebook. Run: python examples/from_python.py"""

import sweeps


def make_task(curvature):
    @sweeps.task(space={"step": sweeps.Float(1e-3, 1, log=True)}, metric="distance", goal="minimize", epochs=9)
    def descend(trial):
        position = 1.0
        for _ in trial.epochs():  # with no objects to checkpoint, a trial whose process ends restarts at epoch 1
            position -= trial.params["step"] * curvature * position
            trial.report(distance=abs(position))

    return descend


if __name__ == "__main__":
    for curvature in (2, 20):
        summary = sweeps.run(make_task(curvature), trials=12, wandb="off")
        print(summary.dataframe().nsmallest(3, "distance"))
        print(f"curvature {curvature}: best step {summary.best.params['step']:.3f}")
