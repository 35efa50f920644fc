"""Generates the W&B and TensorBoard calls of a script, for the differential test."""

from dataclasses import dataclass

# With these, a plain run uses the real client and no server.
PLAIN_RUN_ENVIRONMENT = {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_CONSOLE": "off",
    "WANDB__DISABLE_META": "true",
    "WANDB__DISABLE_STATS": "true",
}
REPORT_STYLES = [
    ["run.log({'loss': loss})"],
    ["wandb.log({'loss': np.float64(loss)}, step=np.int64(10 * epoch))"],
    ["run.log({'loss': loss}, commit=False)", "run.log({'epoch': epoch})"],
    ["run.log({'loss': -1.0}, step=epoch)", "run.log({'loss': loss}, step=epoch)"],
    ["run.log({'loss': loss}, step=epoch, commit=True)", "run.log({'loss': -1.0}, step=epoch - 1)"],
    ["run.log({'batch': epoch})", "run.log({'loss': loss, 'weights': wandb.Histogram([1, 2, epoch])})"],
    ["run.log({'loss': loss})", "run.summary['lowest'] = min(loss, run.summary.get('lowest', loss))"],
    ["writer.add_scalar('loss', -1.0, epoch)", "run.log({'loss': loss})"],
]
SETUP_OPERATIONS = [
    ["run.define_metric('loss', step_metric='epoch')"],
    ["run.config.update({'extra': 1})", "assert wandb.config.extra == 1"],
    ["run.tags += ('generated',)"],
    ["with wandb.init(reinit='create_new', job_type='fold') as fold_run:", "    fold_run.log({'loss': -1.0})"],
]
TEARDOWN_OPERATIONS = [
    ["run.summary['test_score'] = 2 * loss"],
    ["run.log({'table': wandb.Table(columns=['loss'], data=[[loss]])})"],
    ["open(run.dir + '/note.txt', 'w').close()"],
    ["artifact = wandb.Artifact('result', 'model')", "with artifact.new_file('loss.txt') as file:",
     "    file.write(repr(loss))", "run.log_artifact(artifact)"],
]  # fmt: skip


@dataclass(frozen=True)
class WandbOperations:
    """Lines of Python. `report` uses the variables `epoch` (from 1) and `loss`, and gives one report of "loss"."""

    setup: list[str]
    report: list[str]
    teardown: list[str]


def generate_wandb_operations(rng):
    """`rng` is a `random.Random`."""

    def sample_lines(operations):
        return [line for lines in rng.sample(operations, rng.randint(0, len(operations))) for line in lines]

    report = rng.choice(REPORT_STYLES)
    setup = ["import numpy as np, wandb", "run = wandb.init()", *sample_lines(SETUP_OPERATIONS)]
    teardown = sample_lines(TEARDOWN_OPERATIONS) + rng.choice([[], ["run.finish()"]])
    if "writer" in report[0]:
        setup += ["import tempfile, tensorboardX", "writer = tensorboardX.SummaryWriter(tempfile.mkdtemp())"]
        teardown += ["writer.close()", "import shutil", "shutil.rmtree(writer.logdir)"]
    return WandbOperations(setup, report, teardown)
