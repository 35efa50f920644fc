"""The lab's models. Tests are parametrized over the registered tasks, so they also cover new models."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from trial_harness import get_epoch_metrics, read_last_weights, train_in_jobs

import sweeps
from labsweep.models.convnet import ConvNet
from labsweep.models.layers import Dropout
from labsweep.models.lenet import LeNet
from labsweep.models.softmax import Softmax
from sweeps.classification.batch_loader import sample_inputs
from sweeps.export.formats import write_program
from sweeps.export.restore import RestoredModel
from sweeps.tasks.loader import find_task, list_registered_tasks

SHAPES = {"cifar": (32, 32, 3), "fashion": (28, 28, 1), "images": (40, 40, 3)}
MODELS = [(name, model) for name in list_registered_tasks() for model in find_task(name).task.models]


def make_small_data(name):
    if name not in SHAPES:
        return find_task(name).task.load_data()
    labels = np.arange(60) % 3
    noise = np.random.RandomState(0).randint(0, 90, (60, *SHAPES[name]))
    return sweeps.Data.of(((noise + 80 * labels[:, None, None, None]).astype(np.uint8), labels))


@pytest.mark.parametrize(("name", "model"), MODELS)
def test_model_learns_resumes_exactly_and_exports(name, model, tmp_path):
    task, data = find_task(name).task, make_small_data(name)
    batch_size = 32 if len(data.train) > 60 else 8
    params = task.build_space("cpu").pin_values({"model": model, "batch_size": batch_size}).get_baseline()
    uninterrupted, resumed = (train_in_jobs(task, params, stops, task.get_trial_data(data)) for stops in ([5], [1, 5]))
    assert get_epoch_metrics(resumed) == get_epoch_metrics(uninterrupted)
    assert read_last_weights(resumed) == read_last_weights(uninterrupted)
    losses = [metrics["train_loss"] for _, metrics in get_epoch_metrics(uninterrupted)]
    assert losses[-1] < losses[0]
    weights = safetensors.torch.load(read_last_weights(uninterrupted))
    predictor, _ = task.create_exporter().build_model(params, data, weights, 1)
    write_program(RestoredModel(predictor, sample_inputs(data, 8).contiguous()), tmp_path / "model.pt2", "pt2")


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize(("name", "model"), MODELS)
def test_baseline_and_every_choice_build_a_valid_network(name, model, profile):
    task, data = find_task(name).task, make_small_data(name)
    space = task.build_space(profile).pin_values({"model": model})
    overrides = [
        {parameter: value}
        for parameter in task.get_model(model).space
        for value in space.variants[parameter][0].get_values() or ()
    ]
    for override in [{}, *overrides]:
        task.check_params(space.get_baseline() | override, data)  # builds the network and checks its output shape


def get_weight_shapes(network):
    return {name[:-7]: tuple(w.shape) for name, w in network.state_dict().items() if name.endswith(".weight")}


def test_default_sizes_match_the_lab_networks():
    assert get_weight_shapes(Softmax()) == {"fc": (10, 784)}
    assert get_weight_shapes(LeNet()) == {
        "conv1": (6, 3, 5, 5), "conv2": (16, 6, 5, 5), "fc1": (120, 400), "fc2": (84, 120), "fc3": (10, 84),
    }  # fmt: skip
    assert get_weight_shapes(ConvNet()) == {
        "conv1": (15, 3, 3, 3), "conv2": (75, 15, 4, 4), "conv3": (375, 75, 3, 3),
        "fc1": (400, 1500), "fc2": (120, 400), "fc3": (84, 120), "fc4": (10, 84),
    }  # fmt: skip


def test_lenet_matches_the_lab_network_with_symmetric_scaling():
    task, data = find_task("cifar").task, make_small_data("cifar")
    params = task.build_space("cpu").pin_values({"model": "lenet", "augment": "none"}).get_baseline()
    predictor = task.get_model("lenet").build_predictor(params, data.info).eval()
    net, images, pool = predictor.network, torch.rand(3, 3, 32, 32), nn.MaxPool2d(2)
    maps = pool(net.conv2(pool(net.conv1(images * 2 - 1).relu())).relu())
    torch.testing.assert_close(predictor(images), net.fc3(net.fc2(net.fc1(maps.flatten(1)).relu()).relu()))


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 21), (3, 8, 8)])
@pytest.mark.parametrize("build", [LeNet, ConvNet])
def test_bf16_convolutions_match_float32_outputs_and_gradients(build, shape):
    torch.manual_seed(0)
    network, images, results = build(shape), torch.randn(16, *shape).bfloat16(), []
    network.fc1.register_forward_hook(lambda _, inputs, output: results.append([inputs[0].float()]))
    for batch in (images, images.float()):  # only bf16 inputs take the optimized path
        with torch.autocast("cpu", torch.bfloat16, enabled=batch is images):
            network(batch)
        weights = [weight for name, weight in network.named_parameters() if name.startswith("conv")]
        results[-1] += torch.autograd.grad(results[-1][0].square().sum(), weights)
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_has_the_given_rate_and_preserves_the_mean(dtype):
    torch.manual_seed(0)
    dropped = Dropout(0.2)(torch.ones(1001, 333, dtype=dtype)).float()
    assert (dropped == 0).float().mean() == pytest.approx(0.2, abs=0.005)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
