"""A run's folder."""

import functools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from fewshot import _files
from fewshot._preprocess import underlying
from fewshot.encoders._stored import ENCODER_FILE, SEEN_CLASSES, pack

SETTINGS_FILE = "settings.json"
# These change how fast a run goes, not what it is, so they may differ on resuming.
_FREE = {"preload", "num_workers", "cuda_graph", "compile", "bfloat16", "data"}


class RunFolder:
    """``checkpoint.pt`` holds all that resuming needs; the other files are written from it."""

    def __init__(
        self, path: _files.PathLike, settings: dict[str, Any], classes: list[str] | None
    ) -> None:
        self.path = Path(path).expanduser()
        self._settings = json.loads(json.dumps(settings))
        self._classes = classes

    def check(self, resume: bool) -> dict[str, Any] | None:
        """Return the checkpoint to continue from, if any. Refuse to overwrite or change a run."""
        if not occupied(self.path):
            return None
        if not resume or not (self.path / SETTINGS_FILE).is_file():
            raise FileExistsError(
                f"{self.path} already exists and is not empty; choose another folder (--out), "
                "delete it, or continue its run with resume=True (--resume)"
            )
        stored = _files.load_json(self.path / SETTINGS_FILE, "settings")
        if changes := list(_differences(stored, self._settings)):
            raise ValueError(
                f"cannot resume {self.path} with other settings: {'; '.join(changes)}. "
                "Use the run's settings, or start a new run in another folder"
            )
        checkpoint = self.path / "checkpoint.pt"
        if not checkpoint.exists() and not (self.path / ENCODER_FILE).exists():
            return None  # it was killed before its first save
        return _files.load(checkpoint, "checkpoint")

    def begin(self) -> None:
        """Write the settings, and clear away what a killed save left."""
        for leftover in self.path.glob(".*.tmp"):
            leftover.unlink()
        _files.save_json(self.path / SETTINGS_FILE, "settings", self._settings)

    def save(self, checkpoint: dict[str, Any], encoder: nn.Module) -> None:
        """Store a checkpoint, then the history and the best weights in it."""
        _files.save(self.path / "checkpoint.pt", "checkpoint", checkpoint)
        _files.save_json(self.path / "history.json", "history", {"history": checkpoint["history"]})
        content = {
            "encoder": pack(encoder, checkpoint["best"]),
            "scale": self._settings["config"]["scale"],
            "normalize": self._settings["config"]["normalize"],
            "classes": self._classes,
        }
        _files.save(self.path / ENCODER_FILE, "encoder", content)


def run_settings(source: _files.PathLike) -> dict[str, Any]:
    """Return a run's settings, or empty ``metadata`` if ``source`` is not a run."""
    path = Path(source).expanduser() / SETTINGS_FILE
    return _files.load_json(path, "settings") if path.is_file() else {"metadata": {}}


def occupied(path: Path) -> bool:
    """Whether starting a run at ``path`` could overwrite something."""
    return path.is_file() or any(not p.name.startswith(".") for p in path.glob("*"))


def describe_encoder(encoder: nn.Module) -> str:
    """Name an encoder's class and the shapes of its weights."""
    shapes = [(name, tuple(p.shape), p.requires_grad) for name, p in encoder.named_parameters()]
    size = sum(p.numel() for p in encoder.parameters())
    return (
        f"{type(encoder).__name__}, {size} weights, layout {zlib.crc32(repr(shapes).encode()):08x}"
    )


def describe_head(head: Any) -> str:
    """Name a head and its bound options."""
    if isinstance(head, functools.partial):
        options = ", ".join(f"{key}={value}" for key, value in sorted(head.keywords.items()))
        return f"{describe_head(head.func)}({options})"
    return str(getattr(head, "__name__", type(head).__name__))


def seen_classes(encoder: nn.Module, *datasets: Any) -> list[str] | None:
    """List the classes of this run and the encoder's earlier ones; ``None`` if any are unnamed."""
    lists = [vars(encoder).get(SEEN_CLASSES, [])]
    for dataset in datasets:
        if dataset is not None:
            lists += [getattr(part, "classes", None) for part in underlying(dataset)]
    if any(names is None for names in lists):
        return None
    return sorted({str(name) for names in lists for name in names})


def _differences(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    # Only the stored keys count, so that a later release may add settings.
    for key, before in old.items():
        now = new.get(key)
        if isinstance(before, dict) and isinstance(now, dict):
            yield from _differences(before, now)
        elif before != now and key not in _FREE:
            yield f"{key} was {before!r}, now {now!r}"
