"""Loading an encoder by its name, and turning an encoder into the values of a file and back."""

from pathlib import Path
from typing import Any, TypedDict

from torch import nn
from typing_extensions import NotRequired

from fewshot._core import StateDict, passes_inputs, unwrap
from fewshot._data import preprocess_of
from fewshot._media import describe_preparation, rebuild_preparation
from fewshot._storage import read_trained_encoder
from fewshot._validation import PathLike
from fewshot.encoders._built_in import Arguments, BuiltIn, select_weights
from fewshot.encoders._contract import declare, innermost_encoder
from fewshot.encoders._conv4 import Conv4Encoder
from fewshot.encoders._feature_maps import FeatureMaps
from fewshot.encoders._hub_models import find_model, reads_sound, reads_text, refuse_file_of_weights
from fewshot.encoders._pretrained import PretrainedEncoder
from fewshot.encoders._resnet12 import ResNet12Encoder
from fewshot.encoders._scaled_columns import ScaledColumns
from fewshot.encoders._sound_encoder import SoundEncoder
from fewshot.encoders._standardized import Standardized
from fewshot.encoders._text_encoder import TextEncoder

# The encoders that can be rebuilt, by the name that stored files use for each.
ENCODER_CLASSES: dict[str, type[BuiltIn]] = {
    "conv4": Conv4Encoder,
    "resnet12": ResNet12Encoder,
    "pretrained": PretrainedEncoder,
    "pretrained-with-last-norm": PretrainedEncoder,  # Only files of release 0.3.0 have this name.
    "text": TextEncoder,
    "sound": SoundEncoder,
    "scaled-columns": ScaledColumns,
}

_MAX_QUOTED_CHARACTERS = 300  # of torch's list of the weights that do not fit


class StoredEncoder(TypedDict):
    """An encoder as it is kept inside a stored file.

    Attributes:
        kind: A key of ``ENCODER_CLASSES``, ``"standardized"``, ``"feature-maps"`` or
            ``"identity"``. It is ``None`` for a module that fewshot cannot rebuild, whose weights
            can only be loaded into the user's instance.
        name: The name of the encoder's class, for messages.
        arguments: The values from which the encoder is rebuilt.
        preprocess: The encoder's ``preprocess``, as plain values.
        weights: The encoder's tensors.
        origin: The name that a built-in encoder was loaded by, if that is known.
    """

    kind: str | None
    name: str
    arguments: Arguments | None
    preprocess: dict[str, Any] | None
    weights: StateDict
    origin: NotRequired[str]


def load_encoder(source: PathLike, encoder: nn.Module | None = None) -> nn.Module:
    """Load a trained encoder onto the CPU, in eval mode and with its :class:`Contract`.

    Args:
        source: A run's folder, a Hugging Face model id or a local model folder. An image model
            gives a :class:`PretrainedEncoder`, a text model a :class:`TextEncoder`, and Whisper a
            :class:`SoundEncoder`.
            ``"conv4-omniglot"``, ``"conv4-cifar-fs"`` and ``"conv4-mini-imagenet"`` name encoders
            that come with the package, unless there is a folder of that name.
        encoder: If the run trained a module of your own, an instance to load the weights into.
    """
    try:
        trained = read_trained_encoder(source)
    except ValueError:
        refuse_file_of_weights(Path(source).expanduser())
        raise
    if trained is None:
        return _note_origin(_load_pretrained(source), source)
    encoder = _note_origin(unpack(trained["encoder"], source, encoder).eval(), source)
    classes = None if trained["classes"] is None else tuple(trained["classes"])
    declare(encoder, scale=trained["scale"], normalize=trained["normalize"], classes=classes)
    return encoder


def _load_pretrained(source: PathLike) -> nn.Module:
    config = find_model(source).config
    if reads_sound(config):
        return SoundEncoder(source)
    return TextEncoder(source) if reads_text(config) else PretrainedEncoder(source)


def _note_origin(encoder: nn.Module, source: PathLike | None) -> nn.Module:
    """Let a built-in encoder remember the name that it was loaded by, unless that is a path."""
    body = innermost_encoder(encoder)
    if isinstance(body, BuiltIn) and source and not Path(source).expanduser().exists():
        body._origin = str(source)
    return encoder


def describe_origin(encoder: nn.Module) -> str:
    """Return the name that an encoder was loaded by, or else what kind of module it is."""
    body = innermost_encoder(encoder)
    if isinstance(body, BuiltIn) and body._origin is not None:
        return body._origin
    if isinstance(body, PretrainedEncoder | TextEncoder):
        return f"{type(body).__name__} of the type {body.model.config.model_type}"
    return type(body).__name__


def pack(encoder: nn.Module, weights: StateDict | None = None) -> StoredEncoder:
    """Describe an encoder for a stored file, with the given ``state_dict`` or else its own."""
    encoder = unwrap(encoder)
    stored: StoredEncoder = {
        "kind": None,
        "name": type(encoder).__name__,
        "arguments": None,
        "preprocess": describe_preparation(preprocess_of(encoder)),
        "weights": dict(encoder.state_dict() if weights is None else weights),
    }
    if isinstance(encoder, Standardized):
        stored["kind"] = "standardized"
        stored["arguments"], stored["weights"] = _describe_standardized(encoder, stored["weights"])
    elif isinstance(encoder, FeatureMaps):
        inner = pack(encoder.encoder, select_weights(stored["weights"], "encoder."))
        stored["kind"] = "feature-maps"
        stored["arguments"] = {"encoder": inner}
        stored["weights"] = {}
    elif passes_inputs(encoder):
        stored["kind"] = "identity"
    # A user's subclass of a built-in encoder is not in ENCODER_CLASSES, and cannot be rebuilt.
    elif isinstance(encoder, BuiltIn) and type(encoder) in ENCODER_CLASSES.values():
        stored["arguments"], stored["weights"] = encoder._describe(stored["weights"])
        if stored["arguments"] is not None:
            stored["kind"] = encoder._kind
        if encoder._origin is not None:
            stored["origin"] = encoder._origin
    return stored


def unpack(stored: StoredEncoder, source: PathLike, into: nn.Module | None) -> nn.Module:
    """Rebuild the encoder that :func:`pack` described.

    Args:
        stored: The description.
        source: The file that the description came from, for messages.
        into: A module of the user's. If it is given, it receives the weights and is returned.
    """
    if stored["kind"] == "standardized":
        return _unpack_standardized(stored, source, into)
    if stored["kind"] == "feature-maps":
        return _unpack_feature_maps(stored, source, into)
    try:
        encoder = _rebuild_or_load(stored, source, into)
    except RuntimeError as error:
        details = " ".join(str(error).split())[:_MAX_QUOTED_CHARACTERS]
        raise ValueError(
            f"{source} holds the weights of a {stored['name']}, which do not fit this encoder: "
            f"{details}"
        ) from None
    if stored["preprocess"] is not None:
        encoder.preprocess = rebuild_preparation(stored["preprocess"])  # type: ignore[assignment]
    return _note_origin(encoder, stored.get("origin"))


def _rebuild_or_load(stored: StoredEncoder, source: PathLike, into: nn.Module | None) -> nn.Module:
    kind = stored["kind"]
    if kind is not None and kind in ENCODER_CLASSES:
        rebuilt = ENCODER_CLASSES[kind]._rebuild(stored["arguments"] or {}, stored["weights"])
        if into is None:
            return rebuilt
        module = unwrap(into)
        if isinstance(module, type(rebuilt)):
            module._copy_settings(rebuilt)
        # The stored weights may have other names than the module's, so they go through `rebuilt`.
        module.load_state_dict(rebuilt.state_dict())
        return into
    if into is None and kind == "identity":
        return nn.Identity()
    if into is None:
        raise ValueError(
            f"{source} holds the weights of a {stored['name']} that fewshot cannot rebuild; "
            "build that module in Python and pass it as encoder="
        )
    unwrap(into).load_state_dict(stored["weights"])
    return into


def _describe_standardized(
    wrapper: Standardized, weights: StateDict
) -> tuple[Arguments, StateDict]:
    """Return the wrapper's arguments, which hold the packed inner encoder, and its statistics."""
    statistics = {name: weights[name] for name in ("mean", "std")}
    arguments = {
        "encoder": pack(wrapper.encoder, select_weights(weights, "encoder.")),
        "smooth": wrapper.smooth,
        "add_mirror": wrapper.add_mirror,
        "join_turns": wrapper.join_turns,
    }
    return arguments, statistics


def _unpack_standardized(
    stored: StoredEncoder, source: PathLike, into: nn.Module | None
) -> Standardized:
    """Rebuild a wrapper. ``into`` may be a :class:`Standardized`, or only the module inside one."""
    arguments = stored["arguments"] or {}
    inner_into = None if into is None else innermost_encoder(into)
    inner = unpack(arguments["encoder"], source, inner_into)
    wrapper = into if isinstance(into, Standardized) else Standardized(inner)
    wrapper.smooth = arguments["smooth"]
    # Files from earlier releases lack these two options.
    wrapper.add_mirror = arguments.get("add_mirror", False)
    wrapper.join_turns = arguments.get("join_turns", False)
    wrapper.load_state_dict(stored["weights"], strict=False)  # these are only the statistics
    return wrapper


def _unpack_feature_maps(
    stored: StoredEncoder, source: PathLike, into: nn.Module | None
) -> FeatureMaps:
    """Rebuild a wrapper. ``into`` may be a :class:`FeatureMaps`, or only the module inside one."""
    arguments = stored["arguments"] or {}
    inner_into = None if into is None else innermost_encoder(into)
    inner = unpack(arguments["encoder"], source, inner_into)
    return into if isinstance(into, FeatureMaps) else FeatureMaps(inner)


def list_architectures() -> dict[str, tuple[type[nn.Module], int]]:
    """Return each encoder that starts from random weights, with the smallest side it takes."""
    return {
        kind: (encoder_class, encoder_class._min_side)
        for kind, encoder_class in ENCODER_CLASSES.items()
        if encoder_class._min_side is not None
    }
