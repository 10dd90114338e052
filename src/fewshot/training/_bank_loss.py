"""The prototypical loss with every item a query, and all the others its support."""

import torch.nn.functional as F
from torch import Tensor

from fewshot._core import unit, widen
from fewshot.training._objective import Objective, Problem


class BankLoss(Objective, name="leave_one_out"):
    """Cross-entropy of an item's cosine to every class's mean, its own class's without itself.

    The means come from a bank of each item's latest embedding, so a batch of any items meets all
    classes. An item that is alone in its class only serves as a rival.
    """

    by_epoch = True
    labels: Tensor
    has_peers: Tensor
    bank: Tensor

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        counts = problem.labels.bincount()
        self._scale, self._n_classes = problem.config.scale, len(counts)
        self.register_buffer("labels", problem.labels, persistent=False)
        self.register_buffer("has_peers", counts[problem.labels] > 1, persistent=False)
        self.register_buffer("bank", unit(widen(problem.embeddings())))

    def forward(self, embeddings: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Put the items into the bank, and classify them by it."""
        rows, own = unit(embeddings.flatten(1)), self.labels[indices]
        self.bank.index_copy_(0, indices, rows.detach())
        sums = rows.new_zeros(self._n_classes, rows.shape[1]).index_add(0, self.labels, self.bank)
        to_peers = (rows * unit(sums[own] - rows.detach())).sum(1, keepdim=True)
        logits = self._scale * (rows @ unit(sums).T).scatter(1, own[:, None], to_peers)
        counted = self.has_peers[indices].to(rows.dtype)
        shares = counted / counted.sum().clamp_min(1)
        right = (logits.detach().argmax(1) == own).to(rows.dtype)
        return F.cross_entropy(logits, own, reduction="none") @ shares, right @ shares
