"""From labelled examples to a calibrated classifier, and on, as ``fewshot fit`` does it."""

from fewshot.fitting._changing import add, remove
from fewshot.fitting._fit import fit

__all__ = ["add", "fit", "remove"]
