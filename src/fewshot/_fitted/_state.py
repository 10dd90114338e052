"""The state of a model, and the lock under which it is replaced."""

import threading
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fewshot._fitted._examples import Examples
from fewshot._fitted._scorer import Scorer
from fewshot._rules import Rule

E = TypeVar("E", bound=Examples)
S = TypeVar("S", bound=Scorer)
R = TypeVar("R", bound=Rule)


@dataclass(frozen=True, eq=False)
class State(Generic[E, S, R]):
    """All that a model has learned. A change builds a new state, and swaps it in as its last step.

    So a change that fails leaves nothing behind, and a call that answers sees one state throughout.
    """

    examples: E
    scorer: S
    rule: R


class ChangeLock:
    """Makes the changes to a model take turns. A copy of the model gets a lock of its own."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ChangeLock, ()
