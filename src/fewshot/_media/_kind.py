"""What a kind of input is, and the registry of the kinds that the library can read.

A kind of input, such as images or texts, is one file in this package. That file defines a
:class:`Preparation`, and registers a :class:`Kind` with everything else that the library needs.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray

from fewshot._validation import PathLike

_MAX_NAMED_FILES = 20
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")


class Preparation(Protocol):
    """The type of an encoder's ``preprocess``, which turns one item into the encoder's input.

    It must be a frozen dataclass of plain values, because it is stored in model files.
    """

    def __call__(self, item: Any, /) -> Any:
        """Return one item of a batch, or raise :class:`UnreadableFile`."""
        ...


class UnreadableFile(ValueError):
    """A file exists but cannot be read. The message names the file and says what to do."""

    # The message is optional, because a DataLoader rebuilds a worker's error from one string.
    def __init__(self, path: object, message: str | None = None) -> None:
        super().__init__(message or path)
        self.path = str(path)


@dataclass(frozen=True, kw_only=True)
class TuningPlan:
    """The training settings with which ``fit(tune=True)`` adapts an encoder.

    Attributes:
        batch_size: The number of examples in one step.
        n_epochs: How often each example is used.
        learning_rate: The peak learning rate.
        scale: The factor on the cosines in the loss.
        zoom: If it is set, each image is cropped at random, as by ``Augment(zoom=...)``.
        min_steps: The least number of steps, however few the examples are.
        max_harm: If tuning lowers the accuracy in cross-validation by more than this share, the
            encoder stays as it was. With ``None``, the tuned encoder is always used.
    """

    batch_size: int = 32
    n_epochs: int = 10
    learning_rate: float = 1e-4
    scale: float = 12.0
    zoom: float | None = None
    min_steps: int = 20
    max_harm: float | None = None


@dataclass(frozen=True)
class Batching:
    """How prepared items become the input arrays of an ONNX graph.

    This class stacks arrays that all have one shape. A kind of input whose items differ in length
    uses a subclass, as texts do.

    Attributes:
        dynamic_axes: The names of the leading axes whose size may change from batch to batch.
    """

    dynamic_axes: tuple[str, ...] = ("batch",)

    def group(self, items: Sequence[Any]) -> list[list[int]]:
        """Split the positions of the items into groups, each of which is run as one batch."""
        return [list(range(len(items)))]

    def find_rows(self, items: Sequence[Any]) -> list[int]:
        """Return the row of each of a group's items in the graph's outputs."""
        return list(range(len(items)))

    def stack(self, items: Sequence[Any], preprocess: Any) -> dict[str, NDArray[Any]]:
        """Return the graph's inputs for one group of items, by name."""
        return {"inputs": np.stack(items)}


def _leave_as_it_is(item: object) -> object:
    return item


def _call_preprocess(item: object, preprocess: Preparation) -> object:
    return preprocess(item)


@dataclass(frozen=True)
class Kind:
    """A kind of input, such as images.

    Attributes:
        name: The word for one item in stored files and in messages, such as ``"image"``.
        preparation: The class of the ``preprocess`` of an encoder that reads this kind.
        suffixes: The suffixes of its files, in lower case.
        other_formats: The names of related formats that are not read, by their suffixes.
        usual_formats: The formats to which such files should be converted.
        in_memory: The types of an item that has been read from its file but not yet prepared.
        from_array: Turns an array into such an item if it is one, and leaves anything else.
        blank: An item without content, if the kind can be classified by names alone.
        column: The column of a table that holds the items. In a ``"path"`` column each cell names
            a file, and in a ``"text"`` column the cell is the item itself.
        batch_size: How many items an encoder gets at once, unless the user chooses a number.
        default_encoder: The encoder that ``fit`` loads when the user names none.
        rival_encoder: ``fit`` takes this encoder, unless the default suits the examples clearly
            better.
        multilingual_encoder: ``fit`` takes this encoder for texts that are not in English.
        tuning: How ``fit(tune=True)`` trains an encoder of this kind.
        adapt_preprocess: Takes an encoder's ``preprocess`` and the examples, and returns the
            ``preprocess`` that ``fit`` should use for them.
        read: Takes an item and a ``preprocess``, and prepares the item without using torch. The
            default calls the ``preprocess``, which is enough if that returns a NumPy array.
        batching: How the results of ``read`` become the inputs of an ONNX graph.
        export_sample: Takes a ``preprocess``, and returns at least three items on which an export
            is traced and checked. Without it, the export uses random numbers in the shape that the
            model was fitted on.
    """

    name: str
    preparation: type[Any]
    suffixes: frozenset[str]
    other_formats: Mapping[str, str] = field(default_factory=dict, compare=False)
    usual_formats: str = ""
    in_memory: tuple[type, ...] = ()
    from_array: Callable[[Any], object] = _leave_as_it_is
    blank: object = field(default=None, compare=False)
    column: str = "path"
    batch_size: int = 8
    default_encoder: str | None = None
    rival_encoder: str | None = None
    multilingual_encoder: str | None = None
    tuning: TuningPlan = field(default_factory=TuningPlan)
    adapt_preprocess: Callable[[Any, Iterable[Any]], Preparation] | None = None
    read: Callable[[Any, Any], object] = _call_preprocess
    batching: Batching = field(default_factory=Batching)
    export_sample: Callable[[Any], Sequence[object]] | None = None

    @property
    def are_files(self) -> bool:
        """Whether a string is the path of an item, and not the item itself."""
        return self.column == "path"

    def is_file(self, name: str) -> bool:
        """Whether a file with this name holds an item of this kind."""
        suffix = os.path.splitext(name)[1].lower()
        return suffix in self.suffixes and not is_hidden_or_system(name)


KINDS: dict[str, Kind] = {}


def register(kind: Kind) -> Kind:
    """Add a kind of input to the registry, and return it."""
    KINDS[kind.name] = kind
    return kind


def kind_of(preprocess: object) -> Kind | None:
    """Return the kind of input that ``preprocess`` reads, or ``None`` for a user's own function."""
    for kind in KINDS.values():
        if isinstance(preprocess, kind.preparation):
            return kind
    return None


def name_media(kind: Kind | None) -> str:
    """Return the word for what a model reads, such as ``"images"``."""
    return "tensors" if kind is None else f"{kind.name}s"


def is_raw(item: object) -> bool:
    """Whether an item must be prepared before it can go into a batch, as a path or a picture."""
    if isinstance(item, os.PathLike | bytes):
        return True
    return any(isinstance(item, kind.in_memory) for kind in KINDS.values())


def are_paths(items: object) -> TypeGuard[Sequence[PathLike]]:
    """Return whether this is a plain list or tuple of strings or paths."""
    if not isinstance(items, list | tuple):
        return False
    return all(isinstance(item, str | os.PathLike) for item in items)


def refuse_bare_text(inputs: object, kind: Kind | None) -> None:
    """Keep a model of texts from opening a file because a message happens to name one."""
    if isinstance(inputs, str) and kind is not None and not kind.are_files:
        raise TypeError(
            f"expected a list of texts, got the one string {inputs[:60]!r}; pass [text], or pass a "
            "pathlib.Path to read a file or a folder"
        )


def is_hidden_or_system(name: str) -> bool:
    """Whether a file or folder is hidden, or is one that operating systems and tools create."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def describe_preparation(preprocess: Any) -> dict[str, Any] | None:
    """Return a ``preprocess`` as plain values to store, or ``None`` for a user's own function."""
    kind = kind_of(preprocess)
    if kind is None:
        return None
    if type(preprocess) is not kind.preparation:
        base_name = kind.preparation.__name__
        raise ValueError(
            f"cannot save the encoder: its preprocess is a {type(preprocess).__name__}, which is a "
            f"subclass of {base_name}, and a stored file cannot hold the code of a subclass; use a "
            f"plain {base_name}, and move your own steps into the encoder's forward"
        )
    values = asdict(preprocess)
    if kind.name != "image":  # The values of an image are exactly the arguments of Preprocess.
        values["kind"] = kind.name
    return values


def rebuild_preparation(values: Mapping[str, Any]) -> Preparation:
    """Return the ``preprocess`` that :func:`describe_preparation` described."""
    arguments = dict(values)
    name = arguments.pop("kind", "image")
    if name not in KINDS:
        raise ValueError(f"this release cannot read inputs of the kind {name!r}; upgrade fewshot")
    return KINDS[name].preparation(**arguments)


def combine_unreadable(errors: Sequence[UnreadableFile]) -> UnreadableFile:
    """Combine errors into one, which explains the first file and names the others."""
    first, *others = errors
    message = str(first)
    if others:
        names = ", ".join(error.path for error in others[:_MAX_NAMED_FILES])
        message += f". These files cannot be read either: {names}"
    if len(others) > _MAX_NAMED_FILES:
        message += f" and {len(others) - _MAX_NAMED_FILES} more"
    return UnreadableFile(first.path, message)


def digest_bytes(content: bytes) -> str:
    """Return the hash by which copies of a file or of a picture are recognised."""
    return hashlib.sha256(content).hexdigest()[:32]


def digest_text(text: str) -> str:
    """Return a hash that is equal for texts which differ only in letter case and spacing."""
    return digest_bytes(" ".join(text.casefold().split()).encode(errors="replace"))


def path_and_text(name: str | None, kind: Kind | None) -> tuple[str | None, str | None]:
    """Return ``(name, None)`` if the name is a file's path, and ``(None, name)`` for a text."""
    if kind is None or kind.are_files:
        return name, None
    return None, name
