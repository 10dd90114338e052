"""The distances that examples would get as new inputs, on which all figures rest.

Leaving an example out of the head is not enough if the encoder was tuned on it. For those
examples the memory has *trials*: what some of them got from an encoder that was tuned without them.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fewshot.classifiers._memory import Memory, Trial
from fewshot.classifiers._state import ClassifierState

_RIVALS = 16  # the nearest classes, whose distances a trial keeps


def left_out(
    classifier: ClassifierState, for_accuracy: bool = False
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield ``(B, N)`` distances, and the examples' ``(B,)`` positions."""
    memory, head = classifier._memory(), classifier._head()
    yield from _from_trials(memory)
    if len(memory.trials) < len(memory.examples):
        for distances, rows in head.for_accuracy() if for_accuracy else head.left_out():
            unseen = rows >= len(memory.trials)
            yield distances[unseen], rows[unseen]


def with_answers(
    classifier: ClassifierState, for_accuracy: bool = False
) -> Iterator[tuple[Tensor, Tensor]]:
    """Like :func:`left_out`, with each example's column in place of its position."""
    columns = classifier._memory().example_columns
    return ((distances, columns[rows]) for distances, rows in left_out(classifier, for_accuracy))


def leave_one_out_possible(classifier: ClassifierState) -> bool:
    """Whether :func:`left_out` has any example."""
    memory = classifier._memory()
    return any(memory.trials) or bool(memory.can_leave_out()[len(memory.trials) :].any())


def trials_of(classifier: ClassifierState, unseen: Tensor) -> dict[int, Trial]:
    """Leave out the kept examples that a mask marks, and return their trials by position."""
    memory, trials = classifier._memory(), {}
    for distances, rows in classifier._head().left_out():
        chosen = unseen.to(rows.device)[rows]
        for row, each in zip(rows[chosen].tolist(), distances[chosen], strict=True):
            columns = {*each.argsort()[:_RIVALS].tolist(), int(memory.example_columns[row])}
            trials[row] = [(memory.classes[c], float(each[c])) for c in sorted(columns)]
    return trials


def kept_columns(classifier: ClassifierState) -> Tensor:
    """Return the class of each kept example."""
    return classifier._memory().example_columns


def mark_tuned(classifier: ClassifierState, trials: dict[int, Trial]) -> None:
    """Record that the encoder has seen all the examples so far."""
    memory = classifier._memory()
    seen = [trials.get(row, []) for row in range(len(memory.examples))]
    classifier._adopt(replace(memory, trials=seen), classifier._solution())


def _from_trials(memory: Memory) -> Iterator[tuple[Tensor, Tensor]]:
    column = {label: i for i, label in enumerate(memory.classes)}
    rows = [row for row, trial in enumerate(memory.trials) if trial]
    for start in range(0, len(rows), 256):
        some, table = rows[start : start + 256], []
        for row in some:
            known = {column[label]: d for label, d in memory.trials[row] if label in column}
            far = 2 * max(known.values())
            table.append([known.get(c, far) for c in range(len(column))])
        device = memory.counts.device
        yield torch.tensor(table, device=device), torch.tensor(some, device=device)
