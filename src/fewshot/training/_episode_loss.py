"""The paper's objective, for any differentiable head."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from fewshot._core import check_shapes, loss_and_accuracy, unit
from fewshot.heads import learned_parts
from fewshot.training._objective import Objective, Problem


class EpisodeLoss(Objective, name="episodes"):
    """Cross-entropy of a head on the episode's queries."""

    weights: Tensor
    answers: Tensor

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        head, config = problem.head, problem.config
        self.head = learned_parts(head)
        # In a tuple, a head that is a module is not registered a second time.
        self._function, self._config, self._checked = (head,), config, False
        columns = torch.arange(config.n_way)
        weights = torch.eye(config.n_way).repeat_interleave(config.n_support, 0)
        self.register_buffer("weights", weights, persistent=False)
        self.register_buffer("answers", columns.repeat_interleave(config.n_query), persistent=False)

    def forward(self, embeddings: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Classify the queries by the supports."""
        rows = embeddings.flatten(1)
        rows = unit(rows) if self._config.normalize else rows
        support, query = rows.split([len(self.weights), len(self.answers)])
        logits = self._function[0](support, self.weights.to(rows.dtype), query)
        check_shapes(query=(query, "Q D"), weights=(self.weights, "S N"), logits=(logits, "Q N"))
        if not self._checked:
            self._check_gradient(logits, rows)
            self._checked = True
        return loss_and_accuracy(self._config.scale * logits, self.answers)

    def _check_gradient(self, logits: Tensor, rows: Tensor) -> None:
        if not logits.requires_grad:
            raise ValueError("the head gives no gradient; train with prototypes, matching or ridge")
        known = set(self.parameters())
        if any(leaf not in known for leaf in _leaves(logits, rows)):
            warnings.warn(
                "the head uses weights that train cannot find, so they are not trained as part of "
                "it; make it an nn.Module, or bind each nn.Parameter with functools.partial",
                stacklevel=2,
            )


def _leaves(output: Tensor, start: Tensor) -> Iterator[Tensor]:
    """Yield the tensors that get a gradient from ``output`` other than through ``start``."""
    waiting, visited = [output.grad_fn], {start.grad_fn}
    while waiting:
        node = waiting.pop()
        if node is not None and node not in visited:
            visited.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
