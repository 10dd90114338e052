"""What a model holds, for ``fewshot info`` and for the metadata of an export."""

from typing import Any

from fewshot import encoders
from fewshot._fitted._model import FittedModel


def describe_contents(model: FittedModel[Any, Any, Any]) -> dict[str, Any]:
    """Return the encoder's name and the numbers of examples, which reveal no text and no path."""
    name = None if model.encoder is None else encoders.describe_origin(model.encoder)
    examples = model.examples
    return {"encoder": name} | examples.count()
