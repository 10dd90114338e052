"""The encoder of Whisper (Radford et al., 2023), run on each clip's own length.

transformers' own module takes only inputs that are padded to 30 seconds, so the network is built
here. Its modules have the names that their weights have on the Hub.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Self

from fewshot._core import StateDict, at_least_float32, full_precision
from fewshot._media import RATED_SOUNDS, SOUNDS, Resample
from fewshot._validation import PathLike
from fewshot.encoders._built_in import Arguments, BuiltIn, overrides_forward
from fewshot.encoders._contract import declare
from fewshot.encoders._hub_models import find_model, load_model, reading_model, reads_sound

_MAX_POSITIONS = 500  # These are 10 seconds. The time of attention grows with their square.
_FRAMES_PER_POSITION = 2
_MIN_VARIANCE = 1e-6


class SoundEncoder(BuiltIn, kind="sound"):
    """A pretrained Whisper model as an encoder from waveforms to ``(B, D)``, in eval mode.

    The embedding holds the mean and the standard deviation over time of the last block's output.
    A clip of more than 10 seconds is cut into equal pieces, whose features are averaged. No clip is
    padded, so its embedding does not depend on its batch. This class needs the ``audio`` extra.

    Args:
        source: The Hub id of a Whisper model, or a folder with the files of one.

    Attributes:
        preprocess: Reads a sound file. Its ``rate`` is the number of samples per second that
            waveforms must have.
    """

    preprocess: Resample

    def __init__(self, source: PathLike = "openai/whisper-base") -> None:
        super().__init__()
        files = find_model(source)
        config = files.config
        if not reads_sound(config):
            raise ValueError(
                f"{source} is not a Whisper model; choose one such as openai/whisper-base"
            )
        with reading_model(files.name) as transformers:
            extractor = transformers.WhisperFeatureExtractor.from_pretrained(files.name)
        n_positions = min(config.max_source_positions, _MAX_POSITIONS)
        arguments = {
            "n_mels": config.num_mel_bins,
            "window": extractor.n_fft,
            "hop": extractor.hop_length,
            "width": config.d_model,
            "hidden_width": config.encoder_ffn_dim,
            "n_heads": config.encoder_attention_heads,
            "n_blocks": config.encoder_layers,
            "n_positions": n_positions,
        }
        weights = load_model(files).encoder.state_dict()
        weights["embed_positions.weight"] = weights["embed_positions.weight"][:n_positions].clone()
        weights = {f"model.{name}": tensor for name, tensor in weights.items()}
        weights["log_mel.filters"] = torch.tensor(extractor.mel_filters.T, device="cpu").float()
        weights["log_mel.waves"] = _make_waves(extractor.n_fft)
        self._assemble(arguments, weights)
        max_length = n_positions * _FRAMES_PER_POSITION * extractor.hop_length
        self.preprocess = Resample(rate=extractor.sampling_rate, max_length=max_length)

    def _assemble(self, arguments: Arguments, weights: StateDict) -> None:
        sizes = dict(arguments)
        with torch.device("meta"):
            self.log_mel = _LogMel(sizes["n_mels"], sizes.pop("window"), sizes.pop("hop"))
            self.model = _Whisper(**sizes)
        self.load_state_dict(weights, assign=True)
        self._arguments = arguments
        declare(self, scale=10.0, normalize=True)
        self.eval()

    def forward(self, waveforms: Tensor | Sequence[Any]) -> Tensor:
        """Embed ``(B, T)`` waveforms, or a list of ``(T,)`` waveforms or files, as ``(B, D)``."""
        return self.layers(waveforms)[-1]

    def layers(self, waveforms: Tensor | Sequence[Any]) -> list[Tensor]:
        """Return the statistics of the spectrogram and of each block, with the embedding last."""
        if isinstance(waveforms, Mapping):
            if len(waveforms) != 1:
                raise ValueError(
                    f"the items have the columns {', '.join(waveforms)}, and one of them may state "
                    f"a rate; pass only the sounds, as a list of files, arrays or {RATED_SOUNDS}"
                )
            (waveforms,) = waveforms.values()
        # An export takes the pieces. A short last axis holds channels, which are refused below.
        hop = self.log_mel.hop
        if isinstance(waveforms, Tensor) and waveforms.ndim == 3 and waveforms.shape[2] >= hop:
            return self._summarize_pieces(waveforms)
        if isinstance(waveforms, str):
            raise TypeError("expected a batch, got one path; put a single item in a list")
        items = [each.numpy(force=True) if isinstance(each, Tensor) else each for each in waveforms]
        sounds: list[Any] = [SOUNDS.from_array(item) for item in items]
        clips = [self.preprocess(sound) for sound in sounds]
        by_group = []
        positions = []
        for group in SOUNDS.batching.group(clips):
            arrays = SOUNDS.batching.stack([clips[each] for each in group], self.preprocess)
            pieces = torch.from_numpy(arrays["inputs"]).to(self.log_mel.filters)
            by_group.append(self._summarize_pieces(pieces))
            positions += group
        order = torch.tensor(positions, device=pieces.device).argsort()
        return [torch.cat(layer)[order] for layer in zip(*by_group, strict=True)]

    def _summarize_pieces(self, pieces: Tensor) -> list[Tensor]:
        """Map the ``(B, P, T)`` pieces of some clips to their features."""
        spectrograms = self.log_mel(pieces.flatten(0, 1))
        features = []
        for states in [spectrograms.mT, *self.model(spectrograms)]:
            states = at_least_float32(states)
            mean = states.mean(1, keepdim=True)
            deviation = ((states - mean).square().mean(1) + _MIN_VARIANCE).sqrt()
            by_piece = torch.cat([mean[:, 0], deviation], 1)
            features.append(by_piece.reshape(pieces.shape[0], -1, by_piece.shape[1]).mean(1))
        return features

    def _embed_depths(self, inputs: Any) -> list[Tensor] | None:
        return None if overrides_forward(self) else self.layers(inputs)

    def _describe(self, weights: StateDict) -> tuple[Arguments, StateDict]:
        return self._arguments, weights

    @classmethod
    def _rebuild(cls, arguments: Arguments, weights: StateDict) -> Self:
        encoder = cls.__new__(cls)  # The constructor would read a model's files.
        nn.Module.__init__(encoder)
        encoder._assemble(arguments, weights)
        return encoder


def _make_waves(window: int) -> Tensor:
    """Return the kernels of a convolution that gives a short-time Fourier transform."""
    times = torch.arange(window, dtype=torch.float64, device="cpu")
    angles = 2 * torch.pi * times[: window // 2 + 1, None] * times / window
    hann = torch.hann_window(window, dtype=torch.float64, device="cpu")
    return (torch.cat([angles.cos(), angles.sin()]) * hann)[:, None].float()


class _LogMel(nn.Module):
    """Maps ``(B, T)`` waveforms to Whisper's ``(B, n_mels, T // hop)`` spectrograms."""

    waves: Tensor
    filters: Tensor

    def __init__(self, n_mels: int, window: int, hop: int) -> None:
        super().__init__()
        self.hop = hop
        n_frequencies = window // 2 + 1
        self.register_buffer("waves", torch.empty(2 * n_frequencies, 1, window))
        self.register_buffer("filters", torch.empty(n_mels, n_frequencies))

    def forward(self, waveforms: Tensor) -> Tensor:
        margin = self.waves.shape[2] // 2
        padded = F.pad(waveforms[:, None], (margin, margin), mode="reflect")[..., : -self.hop]
        with full_precision(waveforms.device):
            real, imaginary = F.conv1d(padded, self.waves, stride=self.hop).chunk(2, 1)
            power = self.filters @ (real.square() + imaginary.square())
        levels = power.clamp_min(1e-10).log10()
        floor = levels.amax((1, 2), keepdim=True) - 8  # This is 80 decibels below the peak.
        return (torch.maximum(levels, floor) + 4) / 4


class _Whisper(nn.Module):
    """Maps spectrograms to the ``(B, L, width)`` output of each block, after the last norm."""

    def __init__(
        self,
        n_mels: int,
        width: int,
        hidden_width: int,
        n_heads: int,
        n_blocks: int,
        n_positions: int,
    ) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(n_mels, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=_FRAMES_PER_POSITION, padding=1)
        self.embed_positions = nn.Embedding(n_positions, width)
        self.layers = nn.ModuleList(_Block(width, hidden_width, n_heads) for _ in range(n_blocks))
        self.layer_norm = nn.LayerNorm(width)

    def forward(self, spectrograms: Tensor) -> list[Tensor]:
        states = F.gelu(self.conv1(spectrograms))
        states = F.gelu(self.conv2(states)).mT
        states = states + self.embed_positions(torch.arange(states.shape[1], device=states.device))
        outputs = []
        for block in self.layers:
            states = block(states.contiguous())
            outputs.append(self.layer_norm(states))
        return outputs


class _Block(nn.Module):
    def __init__(self, width: int, hidden_width: int, n_heads: int) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.self_attn = nn.ModuleDict(
            {
                "q_proj": nn.Linear(width, width),
                "k_proj": nn.Linear(width, width, bias=False),
                "v_proj": nn.Linear(width, width),
                "out_proj": nn.Linear(width, width),
            }
        )
        self.final_layer_norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, hidden_width)
        self.fc2 = nn.Linear(hidden_width, width)

    def forward(self, states: Tensor) -> Tensor:
        normed = self.self_attn_layer_norm(states)
        query, key, value = (
            self.self_attn[name](normed).unflatten(2, (self.n_heads, -1)).transpose(1, 2)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        attended = F.scaled_dot_product_attention(query, key, value)
        states = states + self.self_attn["out_proj"](attended.transpose(1, 2).flatten(2))
        return states + self.fc2(F.gelu(self.fc1(self.final_layer_norm(states))))
