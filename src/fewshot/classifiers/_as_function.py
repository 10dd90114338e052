"""A classifier in the form that is exported."""

from torch import Tensor, nn

from fewshot.classifiers._base import ClassifierBase


class Graph(nn.Module):
    """A fitted classifier as one function from a batch to probabilities and distances.

    Attributes:
        item_shape: That of the inputs it was fitted on, if they were tensors.
    """

    def __init__(self, classifier: ClassifierBase) -> None:
        super().__init__()
        classifier._memory()  # which refuses one that is not fitted
        self.classifier, self.item_shape = classifier, classifier._input_shape

    def forward(
        self, inputs: Tensor, attention_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return both as ``(B, N)``. With a mask, ``inputs`` are the ids of texts' tokens."""
        tokens = {"input_ids": inputs, "attention_mask": attention_mask}
        distances = self.classifier._distances(inputs if attention_mask is None else tokens, None)
        return self.classifier._logits(distances).softmax(1), distances
