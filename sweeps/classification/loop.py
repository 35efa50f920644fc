"""The built-in training loop."""

import copy
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from sweeps.classification.batch_loader import BatchLoader, compute_logits, sample_inputs
from sweeps.classification.data import Data
from sweeps.classification.example_selection import ExampleSelector
from sweeps.classification.metrics import compute_outcomes, compute_scores, measure_size_and_latency
from sweeps.classification.model import Model
from sweeps.classification.optimizers import make_optimizers
from sweeps.classification.predictor import Predictor, to_class_logits
from sweeps.classification.recipe import Recipe
from sweeps.system.seeding import use_fixed_seeds
from sweeps.tasks.trial import Trial

# Below these sizes, casting to bf16 costs more time than bf16 arithmetic saves.
BF16_MIN_WEIGHT_COUNT = 40_000
BF16_MIN_BATCH_SIZE = 32
# The moving average of the weights spans about the last 1/8 of the steps so far. It removes the noise of a high
# learning rate, so that trials with different schedules can be ranked early.
EMA_WINDOW_DIVISOR = 8
EMA_UPDATES_PER_EPOCH = 40


def _select_dtype(network: nn.Module, batch_size: int, device: torch.device) -> torch.dtype:
    """The choice depends on sizes and hardware, never on a timing, so that a trial is reproducible."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        has_bf16 = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    weight_count = sum(weight.numel() for weight in network.parameters())
    is_large = batch_size >= BF16_MIN_BATCH_SIZE and weight_count >= BF16_MIN_WEIGHT_COUNT
    return torch.bfloat16 if has_bf16 and is_large else torch.float32


def _to_channels_last(network: nn.Module, device: torch.device) -> nn.Module:
    for layer in network.to(device).modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
    return network


@torch.no_grad()
def _supports_channels_last(network: nn.Module, data: Data, device: torch.device) -> bool:
    """The common `x.view(len(x), -1)` after a convolution raises in that memory format."""
    if len(data.info.shape) != 3:
        return False
    example = sample_inputs(data, 2).to(device, memory_format=torch.channels_last)
    try:
        _to_channels_last(copy.deepcopy(network), device).eval()(example)
    except RuntimeError as error:
        if "view size is not compatible" not in str(error):
            raise
        return False
    return True


def _list_float_tensors(network: nn.Module) -> list[Tensor]:
    return [tensor.detach() for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]


class Trainer:
    """Trains `self.network`. With `recipe.average`, `predictor.network` is a separate moving average of it."""

    def __init__(
        self, predictor: Predictor, data: Data, recipe: Recipe, epoch_count: int, device: torch.device
    ) -> None:
        self.predictor, self.recipe, self.epoch_count = predictor.to(device), recipe, epoch_count
        self.is_channels_last = _supports_channels_last(predictor.network, data, device)
        self.network = _to_channels_last(predictor.network, device) if self.is_channels_last else predictor.network
        if recipe.average:
            predictor.network = copy.deepcopy(self.network)
        predictor.needs_contiguous_input = not self.is_channels_last
        self.dtype = _select_dtype(self.network, recipe.batch_size, device)
        self.autocast = torch.autocast(device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)
        self.optimizers = make_optimizers(self.network, recipe, self.dtype)
        self.loader = BatchLoader(data.train, data.info, device)
        self.selector = ExampleSelector(self.loader.labels, recipe)
        self._peak_lrs = [group["lr"] for optimizer in self.optimizers.values() for group in optimizer.param_groups]
        step_counts = (recipe.count_steps(len(data.train), epoch, epoch_count) for epoch in range(1, epoch_count + 1))
        self._cumulative_steps = list(itertools.accumulate(step_counts, initial=0))
        class_counts = torch.bincount(self.loader.labels, minlength=len(data.info.classes)).clamp(min=1)
        self._class_priors = class_counts / class_counts.sum()

    def _compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        smoothing, priors = self.recipe.label_smoothing, self._class_priors
        if not self.recipe.balance:
            return nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing)
        # Logit adjustment (Menon et al., 2021): adding the log priors keeps the network from learning them.
        # Labels are smoothed towards the priors, since uniform smoothing would favor the smallest class.
        smoothed = priors.lerp(nn.functional.one_hot(targets, len(priors)).float(), 1 - smoothing)
        return nn.functional.cross_entropy(logits + priors.log(), smoothed)

    def train_epoch(self, epoch: int) -> dict[str, float]:
        """Train the one-based `epoch`, and return the training metrics."""
        recipe, network = self.recipe, self.network.train()
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        # Loading a checkpoint replaces param_groups, so they are looked up in every epoch.
        groups = [group for optimizer in self.optimizers.values() for group in optimizer.param_groups]
        tensors, ema_tensors = _list_float_tensors(network), _list_float_tensors(self.predictor.network)
        step, last_step = self._cumulative_steps[epoch - 1 : epoch + 1]
        ema_interval = math.ceil((last_step - step) / EMA_UPDATES_PER_EPOCH)
        order = self.selector.select_indices(epoch, self.epoch_count)
        chunks = self.loader.iter_train_chunks(order, recipe, self.predictor, epoch, self.epoch_count, self.dtype)
        for indices, inputs in chunks:
            outputs = []
            labels = self.loader.labels[indices]
            inputs = inputs if self.is_channels_last else inputs.contiguous()
            for batch, targets in zip(inputs.split(recipe.batch_size), labels.split(recipe.batch_size), strict=True):
                if self.dtype == torch.bfloat16:  # even a disabled autocast context has overhead
                    with self.autocast:
                        logits = to_class_logits(network(batch)).float()
                else:
                    logits = to_class_logits(network(batch))
                self._compute_loss(logits, targets).backward()
                outputs.append(logits.detach())
                if recipe.clip:
                    for weight in weights:
                        nn.utils.clip_grad_norm_(weight, recipe.clip)
                factor = recipe.compute_lr_factor(step, self._cumulative_steps[-1], self._cumulative_steps[1])
                for group, peak_lr in zip(groups, self._peak_lrs, strict=True):
                    group["lr"] = peak_lr * factor
                for optimizer in self.optimizers.values():
                    optimizer.step()
                for weight in weights:
                    weight.grad = None
                step += 1
                if recipe.average and (last_step - step) % ema_interval == 0:
                    decay = max(0.0, 1 - EMA_WINDOW_DIVISOR * ema_interval / step)
                    get_ema_multi_avg_fn(decay)(ema_tensors, tensors, None)
            self.selector.record_logits(indices, torch.cat(outputs))
        return self.selector.compute_metrics()


def _initialize_predictor(model: Model, trial: Trial) -> Predictor:
    data: Data = trial.data
    predictor = model.build_predictor(trial.params, data.info)
    if data.initial_weights:
        predictor.network.load_state_dict(data.initial_weights, strict=False)  # they may lack the output layer
    elif callable(adapt := getattr(predictor.network, "adapt", None)):
        sample = sample_inputs(data, 512)
        adapt((sample - predictor.mean) / predictor.std if data.info.is_image else sample)
    return predictor


def train_classifier(get_model: Callable[[str], Model], trial: Trial) -> None:
    """Train the model that the trial's parameters name, and report its metrics after each epoch."""
    data: Data = trial.data
    recipe = Recipe.from_params(trial.params)
    predictor = _initialize_predictor(get_model(trial.params["model"]), trial)
    trainer = Trainer(predictor, data, recipe, trial.last_epoch, trial.device)
    val_loader = BatchLoader(data.val, data.info, trial.device)
    if not trial.checkpoint:  # reported before the loop, because a repeated epoch must reproduce its metrics
        with use_fixed_seeds():
            trial.report(**measure_size_and_latency(predictor, next(val_loader.iter_eval_batches())[:1]))
    for epoch in trial.epochs(  # the keywords are checkpoint keys
        model=predictor.network,
        learning=trainer.network if recipe.average else None,
        examples=trainer.selector.statistics if recipe.skip_easy else None,
        **trainer.optimizers,
    ):
        train_metrics = trainer.train_epoch(epoch)
        if data.final_epoch and epoch < data.final_epoch:
            continue
        predictor.uses_flips = recipe.should_flip_validation(epoch, trial.last_epoch)
        with trainer.autocast:
            logits = compute_logits(predictor, val_loader)
        scores = compute_scores(logits, val_loader.labels)
        trial.context.record_outcomes(compute_outcomes(logits, val_loader.labels))
        val_metrics = {f"val_{name}": scores[name] for name in ("loss", "accuracy", "balanced_accuracy")}
        trial.report(**train_metrics, **val_metrics)
        if epoch == data.final_epoch:
            break
