"""Private: the parts from which every kind of model is built.

    items --encoder--> embeddings --scorer--> scores --rule--> answers

Start with ``FittedModel`` in ``_model.py``. The rules are in ``fewshot._rules``, because the
runtime shares them.
"""

from typing import TYPE_CHECKING

from fewshot._fitted._contents import describe_contents as describe_contents
from fewshot._fitted._examples import Examples as Examples, Source as Source
from fewshot._fitted._model import MODELS as MODELS, FittedModel as FittedModel
from fewshot._fitted._near_copies import (
    draw_lots as draw_lots,
    group_near_copies as group_near_copies,
)
from fewshot._fitted._scorer import Scorer as Scorer, Solution as Solution, solving as solving
from fewshot._fitted._state import State as State
from fewshot._lazy import export_lazily

if TYPE_CHECKING:
    from fewshot._fitted._lookup import find_examples as find_examples
else:
    __getattr__, _ = export_lazily(__name__, {"_lookup": ["find_examples"]})
