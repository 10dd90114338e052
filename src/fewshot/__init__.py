"""Few-shot building blocks for PyTorch, centred on Prototypical Networks."""

from typing import TYPE_CHECKING

from fewshot._lazy import export_lazily

if TYPE_CHECKING:
    from fewshot import (
        _media as _media,
        _rules as _rules,
        _sources as _sources,
        anomalies as anomalies,
        classifiers as classifiers,
        datasets as datasets,
        encoders as encoders,
        evaluation as evaluation,
        export as export,
        fitting as fitting,
        heads as heads,
        losses as losses,
        plots as plots,
        recipes as recipes,
        runtime as runtime,
        samplers as samplers,
        training as training,
    )
    from fewshot._loading import load
    from fewshot._sources import read_table
    from fewshot._validation import FewShotWarning
    from fewshot.classifiers import MultiLabelClassifier, PrototypicalClassifier
    from fewshot.encoders import Conv4Encoder
    from fewshot.evaluation import embed, evaluate
    from fewshot.fitting import fit, suggest
    from fewshot.losses import prototypical_loss
    from fewshot.samplers import EpisodicSampler
    from fewshot.training import TrainConfig, train

__all__ = [
    "Conv4Encoder",
    "EpisodicSampler",
    "FewShotWarning",
    "MultiLabelClassifier",
    "PrototypicalClassifier",
    "TrainConfig",
    "embed",
    "evaluate",
    "fit",
    "load",
    "prototypical_loss",
    "read_table",
    "suggest",
    "train",
]
__version__ = "0.4.0"

# Modules and names are imported on first use, so that --help and the runtime need no torch.
_MODULES = [
    "_media",
    "_rules",
    "_sources",
    "anomalies",
    "classifiers",
    "datasets",
    "encoders",
    "evaluation",
    "export",
    "fitting",
    "heads",
    "losses",
    "plots",
    "recipes",
    "runtime",
    "samplers",
    "training",
]
_NAMES_BY_MODULE = {
    "_sources": ["read_table"],
    "_loading": ["load"],
    "_validation": ["FewShotWarning"],
    "classifiers": ["MultiLabelClassifier", "PrototypicalClassifier"],
    "encoders": ["Conv4Encoder"],
    "evaluation": ["embed", "evaluate"],
    "fitting": ["fit", "suggest"],
    "losses": ["prototypical_loss"],
    "samplers": ["EpisodicSampler"],
    "training": ["TrainConfig", "train"],
}
if not TYPE_CHECKING:
    __getattr__, __dir__ = export_lazily(__name__, _NAMES_BY_MODULE, _MODULES)
