"""Pretrained image models as encoders, and the features that they give at several depths."""

import inspect
import math
import os
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn
from typing_extensions import Self

from fewshot._core import StateDict, check_images, input_column
from fewshot._media import Preprocess
from fewshot._validation import PathLike, require
from fewshot.encoders._bfloat16 import fast_products
from fewshot.encoders._built_in import Arguments, BuiltIn, overrides_forward, select_weights
from fewshot.encoders._contract import declare
from fewshot.encoders._hub_models import (
    ModelFiles,
    TransformersModel,
    describe_model,
    find_model,
    load_model,
    reading_model,
    reads_sound,
    reads_text,
    rebuild_model,
)
from fewshot.encoders._text_tower import embed_with_text_tower, has_text_tower

_N_DEPTHS = 4
# The names that the architectures of transformers give to these two parts.
_CLASS_TOKEN_NAMES = ("cls_token", "cls_tokens", "class_token", "class_embedding")
_LAST_NORM_NAMES = ("layernorm", "post_layernorm", "vision_model.post_layernorm")
# DINOv3 and AIMv2 use these names for their last norm. A stored encoder may not apply such a norm,
# so each encoder records whether it does.
_OTHER_LAST_NORM_NAMES = ("norm", "rms_norm")
# Keys that are stored beside those of the model's configuration.
_POOLS_BY_MEAN = "fewshot_pools_by_mean"
_OTHER_LAST_NORM = "fewshot_last_norm"
_TEXT_TOWER = "fewshot_text_tower"
_BFLOAT16 = "fewshot_bfloat16"
_MIN_WIDTH_FOR_BFLOAT16 = 768


class TransformersEncoder(BuiltIn):
    """What the image encoder and the text encoder share: both hold a transformers model."""

    model: TransformersModel
    preprocess: Any = None

    def layers(self, inputs: Any, /) -> list[Tensor]:
        """Return ``(B, width)`` features from several depths, with the embedding last."""
        raise NotImplementedError

    def _embed_depths(self, inputs: Any) -> list[Tensor] | None:
        # If a subclass overrides forward, then layers() does not end in the subclass's embedding.
        return None if overrides_forward(self) else self.layers(input_column(inputs))

    @classmethod
    def _create_empty(cls) -> Self:
        """Return an instance without running the constructor, which would read a model's files."""
        encoder = cls.__new__(cls)
        nn.Module.__init__(encoder)
        return encoder

    def _set_model(self, model: TransformersModel) -> None:
        self.model = model
        declare(self, scale=10.0, normalize=True)
        self.eval()

    def __getstate__(self) -> dict[str, Any]:
        # To collect hidden states, transformers leaves hooks on the model that cannot be pickled.
        # It installs them again when they are next needed.
        for module in self.model.modules():
            for key, hook in list(module._forward_hooks.items()):
                if getattr(hook, "__module__", None) == "transformers.utils.output_capturing":
                    del module._forward_hooks[key]
            vars(module).pop("_output_capturing_hooks_installed", None)
        return super().__getstate__()


class PretrainedEncoder(TransformersEncoder, kind="pretrained"):
    """A pretrained image model as an encoder from ``(B, 3, H, W)`` to ``(B, D)``, in eval mode.

    The embedding is the model's pooled output. A model without a pooled output gives its class
    token, and a model with neither gives the mean of its tokens. For CLIP, the embedding is the
    output of the image tower before its projection.

    Code that comes with a model is never run. This class needs the ``pretrained`` extra.

    Args:
        source: A Hub id, such as ``"facebook/dinov2-small"`` or ``"timm/resnet18.a1_in1k"``, or a
            folder with the files of such a model.

    Attributes:
        preprocess: The model's own preprocessing, as a :class:`fewshot.datasets.Preprocess`.
        model: The transformers model.
        uses_bfloat16: Whether to multiply in bfloat16 on a processor that is fast at it. This
            changes an embedding by about 1%. It is true at first for a large model with a text
            tower.
    """

    # Whether a model without a pooled output gives the mean of its tokens, and not its first
    # token.
    _by_mean = False
    # The one of _OTHER_LAST_NORM_NAMES that layers() applies, if any.
    _other_last_norm: str | None = None
    # Where the model's text tower is, if it has one. A folder that was not stored gives "".
    _text_tower: str | None = None
    uses_bfloat16 = False

    def __init__(self, source: PathLike) -> None:
        super().__init__()
        require("timm", "pretrained")
        files = find_model(source)
        if reads_text(files.config) or reads_sound(files.config):
            raise ValueError(f"{source} does not read images; use encoders.load_encoder")
        if hasattr(files.config, "mask_ratio"):
            files.config.mask_ratio = 0.0  # a masked autoencoder hides patches even in eval mode
        if files.config.model_type == "timm_wrapper" and files.config.model_args:
            # timm's save_for_hf records the number of classes here. transformers passes that
            # argument too, as 0, to leave out the classifier.
            files.config.model_args.pop("num_classes", None)
        self.preprocess = _load_preprocess(files)
        self._set_model(load_model(files))
        self._by_mean = not _has_class_token(self.model)
        self._other_last_norm = _find_other_last_norm(self.model)
        if not files.subfolder and has_text_tower(files.name):
            is_folder = os.path.exists(files.name)
            self._text_tower = os.path.abspath(files.name) if is_folder else files.name
            self.uses_bfloat16 = getattr(files.config, "hidden_size", 0) >= _MIN_WIDTH_FOR_BFLOAT16

    def forward(self, images: Tensor) -> Tensor:
        """Embed ``(B, 3, H, W)`` images, made by ``preprocess``, as ``(B, D)``."""
        embedding, _ = self._run_model(images)
        return embedding

    def layers(self, images: Tensor) -> list[Tensor]:
        """Return ``(B, width)`` features from four depths of the model, with the embedding last.

        A convolutional layer gives the mean of its feature map. A transformer's layer gives its
        class token, if it has one, and the mean of its patch tokens. One forward pass gives all.
        """
        if not _gives_hidden_states(self.model):
            return [self(images)]
        embedding, states = self._run_model(images, output_hidden_states=True)
        return [*self._summarize_states(states), embedding]

    def _embed_names(self, phrases: list[str]) -> Tensor | None:
        if self._text_tower is None or overrides_forward(self):
            return None
        if not self._text_tower:
            raise ValueError(
                f"the new name {phrases[0]!r} needs the encoder's text tower, but the encoder came "
                "from a folder, whose path a model file does not hold; fit all the examples again "
                "with that --encoder, or pass the encoder to the model's load method"
            )
        try:
            return embed_with_text_tower(self._text_tower, phrases, self.uses_bfloat16)
        except OSError as error:
            raise OSError(
                f"the new name {phrases[0]!r} needs the encoder's text tower: {error}"
            ) from None

    def _embed_grid(self, images: Tensor) -> Tensor:
        output = self._call_model(images)
        state: Tensor = output.last_hidden_state
        if state.ndim == 4:
            return state.permute(0, 3, 1, 2) if _puts_channels_last(self.model) else state
        return self._arrange_patches(state, output, images)

    def _embed_grids(self, images: Tensor) -> list[Tensor]:
        if not _gives_hidden_states(self.model):
            return [self._embed_grid(images)]
        output = self._call_model(images, output_hidden_states=True)
        states = output.get("hidden_states") or ()
        grids = []
        for depth in _choose_depths(len(states) - 1):
            state = states[depth]
            if state.ndim == 3:
                state = self._arrange_patches(self._apply_last_norm(state), output, images)
            grids.append(state)
        return grids or [self._embed_grid(images)]

    def _arrange_patches(self, tokens: Tensor, output: Any, images: Tensor) -> Tensor:
        """Put the patches among ``(B, T, D)`` tokens on their grid, as ``(B, D, h, w)``."""
        patches = tokens[:, _count_leading_tokens(self.model) :]
        if output.get("ids_restore") is not None:
            # A masked autoencoder shuffles the patches, even when it hides none of them.
            patches = patches.take_along_dim(output.ids_restore[..., None], 1)
        height, width = images.shape[2:]
        return patches.mT.unflatten(2, _find_grid_shape(patches.shape[1], height, width))

    def _call_model(self, images: Tensor, **options: bool) -> Any:
        """Return the model's output, a dict of only the fields that the model has filled."""
        n_channels = None if self.preprocess is None else self.preprocess.channels
        check_images(images, n_channels)
        side = getattr(self.model.config, "image_size", None)
        if isinstance(side, int) and tuple(images.shape[2:]) != (side, side):
            # Models such as ViT, CLIP and SigLIP take another size only if they are asked to.
            parameters = inspect.signature(self.model.forward).parameters
            if "interpolate_pos_encoding" in parameters:
                options["interpolate_pos_encoding"] = True
        with fast_products(images, self.uses_bfloat16):
            return self.model(pixel_values=images, **options)

    def _run_model(self, images: Tensor, **options: bool) -> tuple[Tensor, list[Tensor]]:
        """Return the embedding, and the hidden states if ``options`` asks for them."""
        output = self._call_model(images, **options)
        states = list(output.get("hidden_states") or ())
        if output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1), states
        last_state = output.last_hidden_state
        if last_state.ndim == 4:
            return last_state.mean((2, 3)), states
        if self._by_mean:
            return last_state.mean(1), states
        return last_state[:, 0], states

    def _summarize_states(self, states: list[Tensor]) -> list[Tensor]:
        """Return the features of the hidden states at the chosen depths.

        The last feature map or class token is skipped, because the embedding already holds it.
        """
        has_class_token = _has_class_token(self.model)
        # The tokens are the class token, then any register tokens, and then the patches.
        first_patch = getattr(self.model.config, "num_register_tokens", 0)
        if has_class_token:
            first_patch += 1

        last_depth = len(states) - 1
        features = []
        for depth in _choose_depths(last_depth):
            state = states[depth]
            if state.ndim == 4:
                if depth != last_depth:
                    features.append(state.mean((2, 3)))
                continue
            state = self._apply_last_norm(state)
            if has_class_token and depth != last_depth:
                features.append(state[:, 0])
            features.append(state[:, first_patch:].mean(1))
        return features

    def _apply_last_norm(self, tokens: Tensor) -> Tensor:
        """Normalise the tokens of any depth as the model normalises those of its last block."""
        if self._other_last_norm is not None:
            return self.model.get_submodule(self._other_last_norm)(tokens)
        usual_norm = _find_last_norm(self.model)
        if usual_norm is not None and usual_norm.normalized_shape == tokens.shape[-1:]:
            return usual_norm(tokens)
        return tokens

    def _describe(self, weights: StateDict) -> tuple[Arguments, StateDict]:
        arguments, weights = describe_model(self.model, select_weights(weights, "model."))
        if self._by_mean:
            arguments[_POOLS_BY_MEAN] = True
        if self._other_last_norm is not None:
            arguments[_OTHER_LAST_NORM] = self._other_last_norm
        if self._text_tower is not None:
            arguments[_TEXT_TOWER] = "" if os.path.isabs(self._text_tower) else self._text_tower
        if self.uses_bfloat16:
            arguments[_BFLOAT16] = True
        return arguments, weights

    def _copy_settings(self, other: Self) -> None:
        self._by_mean = other._by_mean
        self._other_last_norm = other._other_last_norm
        self.uses_bfloat16 = other.uses_bfloat16

    @classmethod
    def _rebuild(cls, arguments: Arguments, weights: StateDict) -> Self:
        require("timm", "pretrained")
        config = dict(arguments)
        encoder = cls._create_empty()
        encoder._by_mean = config.pop(_POOLS_BY_MEAN, False)
        encoder._other_last_norm = config.pop(_OTHER_LAST_NORM, None)
        encoder._text_tower = config.pop(_TEXT_TOWER, None)
        encoder.uses_bfloat16 = config.pop(_BFLOAT16, False)
        encoder._set_model(rebuild_model(config, weights))
        return encoder


def _choose_depths(last_depth: int) -> list[int]:
    """Return up to four evenly spaced depths. Depth 0, the input of the first block, is not one."""
    if last_depth < 1:
        return []
    depths = {max(1, round(last_depth * step / _N_DEPTHS)) for step in range(1, _N_DEPTHS + 1)}
    return sorted(depths)


def _gives_hidden_states(model: TransformersModel) -> bool:
    """Return whether a model can return its hidden states. Some of timm's models cannot."""
    if model.config.model_type != "timm_wrapper":
        return True
    return hasattr(model.timm_model, "forward_intermediates")


def _has_class_token(model: nn.Module) -> bool:
    """Return whether a model's first token stands for the whole image."""
    return any(name.endswith(_CLASS_TOKEN_NAMES) for name, _ in model.named_parameters())


def _count_leading_tokens(model: TransformersModel) -> int:
    """Return how many class, distillation and register tokens come before a model's patches."""
    if model.config.model_type == "timm_wrapper" and hasattr(model.timm_model, "num_prefix_tokens"):
        return int(model.timm_model.num_prefix_tokens)
    n_tokens: int = getattr(model.config, "num_register_tokens", 0)
    if _has_class_token(model):
        n_tokens += 1
    if any(name.endswith("distillation_token") for name, _ in model.named_parameters()):
        n_tokens += 1
    return n_tokens


def _puts_channels_last(model: TransformersModel) -> bool:
    """Return whether a model's feature maps are ``(B, h, w, D)``, as those of timm's Swin are."""
    if model.config.model_type != "timm_wrapper":
        return False
    return getattr(model.timm_model, "output_fmt", None) == "NHWC"


def _find_grid_shape(n_patches: int, height: int, width: int) -> tuple[int, int]:
    """Return the numbers of rows and columns in which square patches cover an image.

    The configuration's patch size cannot tell, because models such as Swin merge their patches.
    """
    for rounding in (math.floor, math.ceil):  # A model drops the image's remainder, or pads it.
        for patch_side in range(1, max(height, width) + 1):
            n_rows = rounding(height / patch_side)
            n_columns = rounding(width / patch_side)
            if n_rows * n_columns == n_patches:
                return n_rows, n_columns
    raise ValueError(
        f"the model gives {n_patches} tokens, which do not form a grid over an image of {height} x "
        f"{width} px, so FeatureMaps cannot tell their positions; choose another model"
    )


def _find_last_norm(model: nn.Module) -> nn.LayerNorm | None:
    """Return the layer norm that follows a transformer's last block, if it has a usual name."""
    modules = dict(model.named_modules())
    for name in _LAST_NORM_NAMES:
        module = modules.get(name)
        if isinstance(module, nn.LayerNorm):
            return module
    return None


def _find_other_last_norm(model: nn.Module) -> str | None:
    for name, _ in model.named_children():
        if name in _OTHER_LAST_NORM_NAMES:
            return name
    return None


def _load_preprocess(files: ModelFiles) -> Preprocess:
    """Translate a model's image processor into plain data, and check that the two agree."""
    with reading_model(files.name) as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(
            files.name, subfolder=files.subfolder, trust_remote_code=False
        )
    settings = processor.to_dict()
    if settings.get("data_config"):
        preprocess = _translate_timm_settings(settings["data_config"])
    else:
        preprocess = _translate_processor_settings(settings)

    # The test picture is smooth, so that small differences in resampling do not count.
    noise = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    picture = Image.fromarray(noise).resize((400, 300), Image.Resampling.BICUBIC)
    if preprocess.channels == 1:
        picture = picture.convert("L")
    actual = preprocess(picture)
    expected = processor(picture, return_tensors="pt")["pixel_values"][0]
    if actual.shape != expected.shape or (actual - expected).abs().mean() > 0.05 * expected.std():
        raise ValueError(
            f"{files.name} prepares images in a way that is not a resize, a centre crop and a "
            "normalisation; choose another model, or wrap this model in a module of your own"
        )
    return preprocess


def _translate_timm_settings(settings: dict[str, Any]) -> Preprocess:
    n_channels, _, size = settings["input_size"]
    return Preprocess(
        channels=n_channels,
        size=size,
        resize=int(size / settings["crop_pct"]),
        keep_aspect=settings.get("crop_mode") != "squash",
        interpolation=settings["interpolation"],
        mean=settings["mean"],
        std=settings["std"],
    )


def _translate_processor_settings(settings: dict[str, Any]) -> Preprocess:
    sides = settings.get("size", {})
    keep_aspect = "shortest_edge" in sides
    resize = sides["shortest_edge"] if keep_aspect else sides.get("height", 224)
    size = resize
    if settings.get("do_center_crop"):
        size = settings["crop_size"]["height"]
    elif settings.get("crop_pct"):
        # ConvNeXt's processor, which ResNets use too, crops below 384 px and squashes from there.
        keep_aspect = size < 384
        if keep_aspect:
            resize = int(size / settings["crop_pct"])
    resampling = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR))
    normalizes = settings.get("do_normalize")
    return Preprocess(
        size=size,
        resize=resize,
        keep_aspect=keep_aspect,
        interpolation=resampling.name.lower(),
        mean=settings["image_mean"] if normalizes else (0.0,),
        std=settings["image_std"] if normalizes else (1.0,),
    )
