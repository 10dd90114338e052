"""Loading the transformers model inside a pretrained encoder, and describing it for a stored file.

A model comes from a folder or from the Hugging Face Hub. Code that comes with it is never run.
"""

import json
import os
import posixpath
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from fewshot._core import StateDict
from fewshot._validation import PathLike, require
from fewshot.encoders._built_in import Arguments

# transformers is an optional dependency, and each architecture has attributes of its own.
TransformersModel = Any
TransformersConfig = Any


class UnusableModelFiles(OSError):
    """A model's files were found, but transformers cannot use them."""


@dataclass(frozen=True)
class ModelFiles:
    """A transformers model in a folder or on the Hub, whose weights have not been read yet.

    Attributes:
        name: The folder's path, or the Hub id.
        subfolder: The folder inside it that holds the model, which is usually ``""``.
        config: The model's configuration. For a model of both images and texts, such as CLIP, it
            is the configuration of the image tower.
    """

    name: str
    subfolder: str
    config: TransformersConfig


def find_model(source: PathLike) -> ModelFiles:
    """Read the configuration of the model in a folder or on the Hub."""
    path = Path(source).expanduser()
    refuse_file_of_weights(path)
    has_settings = (path / "config.json").is_file() or (path / "modules.json").is_file()
    if path.is_dir() and not has_settings:
        raise FileNotFoundError(
            f"{source} is neither a run (no encoder.pt) nor a model folder (no config.json)"
        )
    name = str(path) if path.exists() else str(source)
    try:
        return read_model_config(name, subfolder="")
    except UnusableModelFiles:
        subfolder = find_transformer_folder(name, read_json(name, "modules.json"))
        if not subfolder:
            raise
    return read_model_config(name, subfolder)


def read_model_config(name: str, subfolder: str) -> ModelFiles:
    """Read the configuration of a model whose place is known."""
    with reading_model(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(
            name, subfolder=subfolder, trust_remote_code=False
        )
    _check_config(config)
    if hasattr(config, "vision_config"):
        config = config.vision_config
        _check_config(config)
    return ModelFiles(name, subfolder, config)


def find_transformer_folder(name: str, modules: list[dict[str, str]]) -> str:
    """Return the subfolder in which sentence-transformers keeps a model's transformer.

    Args:
        name: The folder's path, or the Hub id.
        modules: The content of the model's ``modules.json``, which is empty if there is none.
    """
    if modules:
        first_type = shorten_module_type(modules[0]["type"])
        if first_type == "Transformer":
            return "" if modules[0]["path"] == "." else modules[0]["path"]
        if first_type != "StaticEmbedding":
            raise ValueError(
                f"{name} begins with a {first_type} module, but fewshot runs only sentence models "
                "that begin with a Transformer module; choose another model"
            )
    elif read_json(name, "config.json").get("model_type") != "model2vec":
        return ""
    raise ValueError(
        f"{name} is a model2vec model (a StaticEmbedding), which has no transformer, so fewshot "
        "cannot run it; choose a model such as sentence-transformers/all-MiniLM-L6-v2"
    )


def shorten_module_type(module_type: str) -> str:
    """Return the bare class name for a module of sentence-transformers, and any other in full."""
    if module_type.startswith("sentence_transformers."):
        return module_type.rpartition(".")[2]
    return module_type


def read_modules(name: str) -> Any:
    """Return the content of ``modules.json``. Refuse to go on if it cannot be told to be absent."""
    modules = read_json(name, "modules.json")
    if modules or Path(name).is_dir():
        return modules
    hub = require("huggingface_hub", "pretrained")
    # The cache remembers which files the Hub has reported as absent.
    if hub.try_to_load_from_cache(name, "modules.json") is None:
        with reading_model(name), suppress(hub.errors.RemoteEntryNotFoundError):
            return json.loads(Path(hub.hf_hub_download(name, "modules.json")).read_bytes())
    return modules


def read_json(name: str, *path_parts: str) -> Any:
    """Return the content of one of a model's JSON files, or ``{}`` if the file is missing."""
    path = find_file(name, *path_parts)
    if path is None:
        return {}
    with reading_model(name):
        return json.loads(Path(path).read_bytes())


def find_file(name: str, *path_parts: str) -> str | None:
    """Return the local path of one of a model's files, after downloading it if necessary."""
    with reading_model(name) as transformers:
        return transformers.utils.cached_file(
            name,
            posixpath.join(*path_parts),
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )


def reads_text(config: TransformersConfig) -> bool:
    """Return whether a configuration is that of a language model."""
    has_words = hasattr(config, "vocab_size") and not reads_sound(config)
    return has_words and not hasattr(config, "image_size")


def reads_sound(config: TransformersConfig) -> bool:
    """Return whether a configuration is that of Whisper. Other models of sounds are refused."""
    return bool(config.model_type == "whisper")


def load_model(files: ModelFiles) -> TransformersModel:
    """Build a model, with the weights in its folder or on the Hub."""
    if not Path(files.name).exists():
        _download_with_progress(files)
    with reading_model(files.name) as transformers:
        model, missing = _build_model(
            transformers, files.name, files.config, subfolder=files.subfolder
        )
    _handle_missing_weights(model, missing)
    return model


def _download_with_progress(files: ModelFiles) -> None:
    """Say how large a model's weights are and fetch them, unless they are in the cache already."""
    hub = require("huggingface_hub", "pretrained")
    weights = posixpath.join(files.subfolder, "model.safetensors")
    if hub.try_to_load_from_cache(files.name, weights) is not None:
        return
    # If this fails, transformers looks for other files of weights, and reports what is wrong.
    with suppress(OSError):
        size = hub.hf_hub_download(files.name, weights, dry_run=True).file_size
        note = f"Downloading {files.name} ({size / 1e6:,.0f} MB). This is needed only once."
        print(note, file=sys.stderr)
        hub.hf_hub_download(files.name, weights)


def describe_model(model: TransformersModel, weights: StateDict) -> tuple[Arguments, StateDict]:
    """Return a model's configuration as plain values, and its weights named as on the Hub.

    transformers renames its modules from one version to the next, but every version reads the
    names that are used on the Hub.
    """
    config = json.loads(model.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)  # it may be a path on this machine
    # These are the two steps by which save_pretrained prepares the weights for its files. Calling
    # them directly needs no room on the disk.
    modeling = require("transformers.modeling_utils", "pretrained")
    with _quiet_transformers():
        weights = modeling.remove_tied_weights_from_state_dict(dict(weights), model)
        weights = modeling.revert_weight_conversion(model, weights)
    return config, {name: tensor.detach().cpu() for name, tensor in weights.items()}


def rebuild_model(values: Arguments, weights: StateDict) -> TransformersModel:
    """Build the model that :func:`describe_model` described."""
    with _quiet_transformers() as transformers:
        config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
        _check_config(config)
        model, missing = _build_model(transformers, None, config, state_dict=weights)
    _handle_missing_weights(model, missing)
    return model


def _build_model(
    transformers: ModuleType, name: str | None, config: TransformersConfig, **options: object
) -> tuple[TransformersModel, list[str]]:
    """Return a model, and the names of the weights that were not found for it."""
    text_encoders = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    if reads_text(config) and type(config) in text_encoders:
        model_class = text_encoders[type(config)]  # for T5, this is the encoder without a decoder
    elif name is None:
        model_class = transformers.MODEL_MAPPING[type(config)]  # AutoModel would need a name
    else:
        model_class = transformers.AutoModel
        options["trust_remote_code"] = False
    # For a model with only .bin weights, transformers would ask the Hub to convert them.
    no_conversion = mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="true")
    with _without_kernel_downloads(), no_conversion:
        model, report = model_class.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            # Kernels are code that transformers downloads from the Hub and runs. By default, some
            # versions swap them into the model at every change between train and eval mode.
            use_kernels=False,
            # The configuration itself can name a kernel for attention or for a mixture of experts.
            attn_implementation=None,
            experts_implementation=None,
            **options,
        )
    return model, sorted(report["missing_keys"])


@contextmanager
def _without_kernel_downloads() -> Iterator[None]:
    """Tell the architectures that fetch a kernel while they are built that there is none.

    RWKV, YOSO, MRA and some versions of Mamba do so whatever ``use_kernels`` says. They all call
    ``get_kernel``, and they use their PyTorch code if that call fails.
    """
    hub_kernels = require("transformers.integrations.hub_kernels", "pretrained")
    no_kernel = FileNotFoundError("fewshot does not download kernels")
    with mock.patch.object(hub_kernels, "get_kernel", side_effect=no_kernel):
        yield


def _handle_missing_weights(model: TransformersModel, missing: list[str]) -> None:
    """Refuse a model that would have random weights, unless they are only in its pooler."""
    for name in missing:
        if not name.startswith("pooler."):
            raise ValueError(f"the model has no weights for {name}; get a whole copy of the model")
    if missing:
        model.pooler = None  # a checkpoint for classification is saved without its pooler


def _check_config(config: TransformersConfig) -> None:
    """Refuse a configuration that would make a library download something besides the model."""
    if ":" in getattr(config, "architecture", ""):  # such as "hf-hub:owner/name"
        raise ValueError(
            f"the model's architecture, {config.architecture!r}, is not one of timm's own; "
            "choose another model"
        )
    if hasattr(config, "conv_stride") or (
        hasattr(config, "num_mel_bins") and not reads_sound(config)
    ):
        raise ValueError(
            "among the models for sounds, fewshot runs only Whisper; choose one such as "
            "openai/whisper-base"
        )
    if getattr(config, "quantization_config", None):
        raise ValueError(
            "the model has a quantization_config, and quantised models can download kernels, "
            "which fewshot never runs; choose the version of the model that is not quantised"
        )


@contextmanager
def reading_model(name: str) -> Iterator[ModuleType]:
    """Yield transformers, and turn any failure to read the model's files into one plain line."""
    with _quiet_transformers() as transformers:
        safetensors = require("safetensors", "pretrained")
        try:
            yield transformers
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise _explain_failure(name, error) from None


def _explain_failure(name: str, error: Exception) -> Exception:
    message = str(error)
    if "trust_remote_code" in message:
        return ValueError(
            f"{name} needs code of its own, which fewshot never runs; choose a model that "
            "transformers or timm knows"
        )
    if "gated repo" in message:
        return OSError(
            f"{name} is a gated model; accept its licence on its Hub page, and then run: "
            "hf auth login"
        )
    first_line = message.strip().partition("\n")[0]
    # transformers reports every failure to reach a model on the Hub as an OSError.
    if Path(name).exists() or not isinstance(error, OSError):
        return UnusableModelFiles(f"cannot load a model from the files of {name}: {first_line}")
    return OSError(
        f"cannot load {name} as a run's folder, a model folder or a Hub model; "
        f"check the name and the network ({first_line})"
    )


@contextmanager
def _quiet_transformers() -> Iterator[ModuleType]:
    """Yield transformers, and keep it from printing or drawing from the global generator."""
    transformers = require("transformers", "pretrained")
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng([]):
            yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


def refuse_file_of_weights(path: Path) -> None:
    """Explain why a healthy file from another tool is not an encoder, if ``path`` is one."""
    if not path.is_file():
        return
    if path.suffix in (".safetensors", ".bin", ".json") and path.with_name("config.json").is_file():
        raise ValueError(
            f"{path} is only one of the files of a model; pass its folder, {path.parent}"
        ) from None
    if path.suffix == ".safetensors" or _holds_state_dict(path):
        raise ValueError(
            f"{path} holds weights (a state_dict) but not the network that they belong to, so it "
            "is not a fewshot encoder file; in Python, build the network, call its "
            "load_state_dict, and pass that module as the encoder"
        ) from None


def _holds_state_dict(path: Path) -> bool:
    """Return whether a torch file is a ``state_dict``, or another tool's checkpoint with one."""
    try:
        content = torch.load(path, "meta", weights_only=True)
    except Exception:  # torch raises errors of many types for a file that is not its own
        return False
    if not isinstance(content, dict) or "format" in content:  # fewshot's files have that key
        return False
    nested = [value for value in content.values() if isinstance(value, dict)]
    values = [value for table in (content, *nested) for value in table.values()]
    return any(isinstance(value, torch.Tensor) for value in values)
