"""Selection of the examples for each epoch, from their most recent losses."""

import torch
from torch import Tensor, nn

from sweeps.classification.recipe import Recipe

# The pool of easy examples is this multiple of the number skipped, so each of them is still sampled occasionally.
EASY_POOL_FACTOR = 1.5


class ExampleSelector:
    def __init__(self, labels: Tensor, recipe: Recipe) -> None:
        self._labels, self._recipe = labels, recipe
        # One column per example: 1 if it has been visited, its last loss, and 1 if it was last classified correctly.
        self.statistics = torch.zeros(3, len(labels), device=labels.device)

    def select_indices(self, epoch: int, epoch_count: int) -> Tensor:
        """Return the shuffled indices of the training examples for `epoch`."""
        recipe, example_count = self._recipe, len(self._labels)
        selected_count = recipe.count_steps(example_count, epoch, epoch_count) * recipe.batch_size
        order = torch.randperm(example_count)
        if not recipe.skip_easy:
            self.statistics.zero_()
        if not recipe.get_skipped_fraction(epoch):
            return order[:selected_count]
        visited, losses, _ = self.statistics.cpu()
        easy_count = int(EASY_POOL_FACTOR * recipe.skip_easy * example_count)
        easiest = losses.where(visited > 0, torch.inf).argsort(stable=True)[:easy_count]
        priority = visited.index_add(0, easiest, visited[easiest])  # 0: unvisited, 1: hard, 2: easy
        selected = order[priority[order].argsort(stable=True)[:selected_count]]
        return selected[torch.randperm(len(selected))]

    def record_logits(self, indices: Tensor, logits: Tensor) -> None:
        labels = self._labels[indices]
        losses = nn.functional.cross_entropy(logits.float(), labels, reduction="none")
        self.statistics[:, indices] = torch.stack([torch.ones_like(losses), losses, logits.argmax(1) == labels])

    def compute_metrics(self) -> dict[str, float]:
        """Include the skipped examples: metrics on the hard examples alone would hide overfitting."""
        visited_count, total_loss, correct_count = self.statistics.double().sum(1).tolist()
        return {"train_loss": total_loss / visited_count, "train_accuracy": correct_count / visited_count}
