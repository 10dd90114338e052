"""Classifiers that learn labels from a few examples."""

from typing import TYPE_CHECKING

from fewshot._lazy import export_lazily
from fewshot._rules import Answer, MultiLabelAnswer

# The names that are not in __all__ are for fewshot's other packages. They are not public.
from fewshot.classifiers._calibration import DEFAULT_KEEP as DEFAULT_KEEP, Calibration
from fewshot.classifiers._class_examples import Method as Method, explain_excess as explain_excess
from fewshot.classifiers._classifier import PrototypicalClassifier
from fewshot.classifiers._left_out import (
    Suspect,
    find_misclassified as find_misclassified,
    measure_held_out as measure_held_out,
)
from fewshot.classifiers._scorers import ranks_in_class as ranks_in_class

if TYPE_CHECKING:
    from fewshot.classifiers._kernel_scorer import (
        explains_clearly_better as explains_clearly_better,
    )
    from fewshot.classifiers._label_names import label_names_in_use as label_names_in_use
    from fewshot.classifiers._multi_label import MultiLabelClassifier
    from fewshot.classifiers._multi_label_report import MultiLabelReport
    from fewshot.classifiers._precision import PrecisionTarget
    from fewshot.classifiers._report import Report
    from fewshot.classifiers._solving import prefers_own_units as prefers_own_units
else:
    __getattr__, __dir__ = export_lazily(
        __name__,
        {
            "_kernel_scorer": ["explains_clearly_better"],
            "_label_names": ["label_names_in_use"],
            "_multi_label": ["MultiLabelClassifier"],
            "_multi_label_report": ["MultiLabelReport"],
            "_precision": ["PrecisionTarget"],
            "_report": ["Report"],
            "_solving": ["prefers_own_units"],
        },
    )

__all__ = [
    "Answer",
    "Calibration",
    "MultiLabelAnswer",
    "MultiLabelClassifier",
    "MultiLabelReport",
    "PrecisionTarget",
    "PrototypicalClassifier",
    "Report",
    "Suspect",
]
