"""The lab's tasks, registered as entry points in pyproject.toml. A task's first model provides its baseline."""

from labsweep.data_modules import cifar10, fashion_mnist, image_folders, two_classes, uci_digits
from labsweep.models import convnet, lenet, quicknet, small_cnn, softmax, timm_zoo, torchvision_zoo
from labsweep.models import logistic as logistic_regression
from sweeps import ByDevice, Choice, Model, classifier


def find_zoo_models(name: str) -> dict[str, Model]:
    if name.startswith(timm_zoo.PREFIX):
        return {name: timm_zoo.create_timm_model(name)}
    return torchvision_zoo.list_torchvision_models()


logistic = classifier(
    {"logistic": logistic_regression.MODEL},
    data=two_classes.load,
    epochs=10,
    description="1,000 points in the plane, in two classes",
)

digits = classifier(
    {"cnn": small_cnn.MODEL, "softmax": softmax.MODEL},
    data=uci_digits.load,
    # Digits are not invariant to flips.
    space={"augment": Choice(["none", "shift"]), "batch_size": Choice([32, 64, 128]), "first_share": 1.0},
    baseline={"augment": "none", "batch_size": 64},
    epochs=16,
    description="1,797 handwritten digits of 8×8; needs no download",
)

fashion = classifier(
    {"cnn": small_cnn.MODEL, "softmax": softmax.MODEL},
    data=fashion_mnist.load,
    epochs=ByDevice(cpu=15, gpu=24),
    eta=4,
    description="Fashion-MNIST: 70,000 grayscale images of 28×28",
)

cifar = classifier(
    {"quicknet": quicknet.CIFAR_MODEL, "lenet": lenet.MODEL, "convnet": convnet.MODEL},
    data=cifar10.load,
    epochs=ByDevice(cpu=11, gpu=24),
    eta=ByDevice(cpu=5, gpu=4),
    description="CIFAR-10: 60,000 color images of 32×32",
    more_models=find_zoo_models,
)

images = classifier(
    {"quicknet": quicknet.MODEL},
    data=image_folders.load,
    # In arbitrary images, a crop could exclude the object.
    space={"batch_size": Choice([16, 32, 64, 128]), "first_crop": 1.0, "first_share": 1.0, "lean": False},
    baseline={"batch_size": 32},
    epochs=ByDevice(cpu=18, gpu=27),
    min_epochs=2,
    description="your own images, one directory per class: --data DIR",
    more_models=find_zoo_models,
)
