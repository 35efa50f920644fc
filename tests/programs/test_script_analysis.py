"""What a script's source shows about its arguments and its seed."""

import pytest

from sweeps.programs.script_analysis import find_argument_names, find_fixed_seed, parse_sources

IMPORTS = "import random, time, torch\nimport numpy as np\nfrom torch import nn\n"
SEED_ARGUMENT = "parser.add_argument('--seed', type=int{})\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (SEED_ARGUMENT.format(", default=1") + "random.seed(args.seed); random.random()", "random.seed(args.seed)"),
        ("class Net:\n  def f(self): nn.Linear(1, 1)\ntorch.manual_seed(1); Net()", "torch.manual_seed(1)"),
        ("def fix(n): np.random.seed(n)\ndef main(): fix(3); np.random.rand()\nmain()", "np.random.seed(n)"),
        ("rng = np.random.default_rng(cfg.seed); rng.normal()", "np.random.default_rng(cfg.seed)"),
        ("from lightning import seed_everything as fix\nfix(0); torch.rand(1); random.random()", "fix(0)"),
        ("name = f'{args.seed}_{time.time()}'; random.seed(args.seed)", "random.seed(args.seed)"),
        ("torch.manual_seed(args.random_seed)", "torch.manual_seed(args.random_seed)"),
        (SEED_ARGUMENT.format(", default=1, help='random seed'") + "random.seed(args.seed)", "random.seed(args.seed)"),
        ("from sklearn.datasets import load_digits\nload_digits(); torch.manual_seed(0)", "torch.manual_seed(0)"),
        ("random.random()", None),
        ("# random.seed(0)\ndef unused(): random.seed(0)\nprint(1)", None),
        ("random.seed(0); nn.Linear(1, 1)", None),
        ("nn.Linear(1, 1); torch.manual_seed(0)", None),
        ("data = np.random.default_rng(0).normal(); np.random.default_rng().normal()", None),
        ("from sklearn.ensemble import ExtraTreesClassifier\nrandom.seed(0); ExtraTreesClassifier()", None),
        (SEED_ARGUMENT.format("") + "random.seed(args.seed)", None),
        (SEED_ARGUMENT.format(", default=None") + "if args.seed is not None: random.seed(args.seed)", None),
        (SEED_ARGUMENT.format(", default=-1") + "if args.seed >= 0: random.seed(args.seed)", None),
        ("seed = int(time.time()); random.seed(seed)", None),
        ("random.seed(os.environ['LABSWEEP_SEED'])", None),
        ("random.seed(0", None),
    ],
)
def test_a_fixed_seed_is_found_only_if_no_draw_escapes_it(source, expected):
    assert find_fixed_seed(parse_sources([(IMPORTS + source).encode()])) == expected


@pytest.mark.parametrize(("body", "expected"), [("pass", None), ("torch.manual_seed(2)", "torch.manual_seed(2)")])
def test_only_the_seeding_inside_a_tasks_function_counts(body, expected):
    source = f"{IMPORTS}torch.manual_seed(1)\ndef train(trial):\n  {body}\n  torch.rand(1)"
    assert find_fixed_seed(parse_sources([source.encode()]), "train") == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("p.add_argument('-n', '--num-epochs', help='--x'); wandb.config.epochs", {"num-epochs"}),
        ("@click.option('--epochs')\ndef main(epochs, other): pass", {"epochs"}),
        ("flags.DEFINE_integer('epochs', 3, 'text')", {"epochs"}),
        ("import tyro\nclass Args:\n  total_timesteps: int = 1", {"total_timesteps"}),
        ("import typer\ndef main(max_epochs=1): pass", {"max-epochs"}),
        ("cfg.train.epochs; wandb.config['lr']", {"train", "train.epochs", "lr"}),
        ("epochs: int = 3\ndef train(epochs): self.epochs", set()),
    ],
)
def test_arguments_are_found_for_each_parser(source, expected):
    assert find_argument_names(parse_sources([source.encode()])) == expected
