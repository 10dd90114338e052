"""Choosing what to label, making a classifier from the examples, and changing them later."""

# The names that are not in __all__ are for fewshot's other packages. They are not public.
from fewshot.fitting._encoder_setup import (
    adapt_preprocess as adapt_preprocess,
    load_given_encoder as load_given_encoder,
    with_contract as with_contract,
)
from fewshot.fitting._fit import (
    add,
    fit,
    fit_classifier as fit_classifier,
    fit_multi_label as fit_multi_label,
    remove,
)
from fewshot.fitting._suggest import choose_items as choose_items, suggest

__all__ = ["add", "fit", "remove", "suggest"]
