"""Sounds as a kind of input: decoding and resampling them, and cutting long ones into pieces."""

import io
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewshot._media._kind import Batching, Kind, TuningPlan, UnreadableFile, register
from fewshot._validation import MAX_MAGNITUDE, PathLike, describe_type, require

MAX_SECONDS = 600
_MIN_SAMPLES = 800  # A shorter clip is padded with silence.
_SILENCE = 1e-6  # This is less than the smallest step of a 16-bit file.
_SAMPLES_PER_BLOCK = 1 << 20
_MAX_SAMPLES_PER_GROUP = 1 << 19
_OTHER_FORMATS = {".m4a": "AAC", ".aac": "AAC", ".wma": "WMA", ".aiff": "AIFF", ".aif": "AIFF"}


@dataclass(frozen=True, eq=False)
class Clip:
    """The ``(T,)`` samples of one channel, at the rate that the encoder takes."""

    samples: NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class Resample:
    """Turns a sound file into a :class:`Clip`. It is plain data, so it is stored with its encoder.

    Attributes:
        rate: The number of samples per second.
        max_length: The most samples that the encoder takes at once. A longer clip is cut into
            pieces of equal length.
    """

    rate: int
    max_length: int

    def __call__(self, sound: Clip | PathLike | bytes) -> Clip:
        """Read a file or its content. The channels are averaged."""
        if isinstance(sound, Clip):
            name = "a clip"
            samples = sound.samples
            _check_duration(name, len(samples) / self.rate)
        elif isinstance(sound, str | os.PathLike | bytes):
            name = "the given bytes" if isinstance(sound, bytes) else os.fspath(sound)
            samples = _decode(sound, name, self.rate)
        else:
            raise TypeError(
                f"this encoder reads sounds, but it was given {describe_type(sound)}; pass files, "
                f"or arrays of one channel at {self.rate:,} samples per second"
            )
        _check_samples(name, samples)
        return Clip(np.pad(samples, (0, max(0, _MIN_SAMPLES - len(samples)))))

    def split(self, clip: Clip) -> NDArray[np.float32]:
        """Return the ``(P, T)`` pieces of a clip. A few samples at its end may be left out."""
        n_pieces = math.ceil(len(clip.samples) / self.max_length)
        length = len(clip.samples) // n_pieces
        return clip.samples[: n_pieces * length].reshape(n_pieces, length)


def _decode(sound: PathLike | bytes, name: str, rate: int) -> NDArray[np.float32]:
    soundfile = require("soundfile", "audio")
    soxr = require("soxr", "audio")
    if not isinstance(sound, bytes) and not os.path.lexists(sound):
        raise FileNotFoundError(f"there is no sound at {name[:200]}")
    source = io.BytesIO(sound) if isinstance(sound, bytes) else sound
    parts = []
    try:
        with soundfile.SoundFile(source) as file:
            _check_duration(name, file.frames / file.samplerate)
            # In blocks, neither a high rate nor many channels take much memory.
            resampler = soxr.ResampleStream(file.samplerate, rate, 1)
            block_length = max(1, _SAMPLES_PER_BLOCK // file.channels)
            while len(block := file.read(block_length, "float32", always_2d=True)) > 0:
                parts.append(resampler.resample_chunk(block.mean(1)))
            parts.append(resampler.resample_chunk(np.empty(0, np.float32), last=True))
    except soundfile.LibsndfileError as error:
        raise UnreadableFile(
            name,
            f"cannot read {name} as a sound ({error.error_string.rstrip('.')}); save it again as "
            "WAV or FLAC, or remove it",
        ) from None
    return np.concatenate(parts)


def _check_duration(name: str, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise UnreadableFile(
            name,
            f"{name} lasts {seconds:,.0f} seconds, but a sound may last {MAX_SECONDS}; cut it into "
            "shorter ones",
        )


def _check_samples(name: str, samples: NDArray[np.float32]) -> None:
    if len(samples) == 0:
        problem = "is empty"
    elif not (np.abs(samples) < MAX_MAGNITUDE).all():
        problem = "has samples that are NaN or infinite"
    elif np.ptp(samples) < _SILENCE:
        problem = "is silent"
    else:
        return
    raise UnreadableFile(name, f"{name} {problem}; record it again, or remove it")


def _as_clip(item: Any) -> object:
    """Take an array of floats with one axis for a waveform. Leave anything else as it is."""
    if getattr(item, "ndim", None) != 1:
        return item
    samples = np.asarray(item)
    return Clip(samples.astype(np.float32)) if samples.dtype.kind == "f" else item


class _SoundBatching(Batching):
    """Runs only clips of one length together, so that no clip is ever padded."""

    def group(self, items: Sequence[Clip]) -> list[list[int]]:
        by_length: dict[int, list[int]] = {}
        for position, clip in enumerate(items):
            by_length.setdefault(len(clip.samples), []).append(position)
        groups = []
        for length, positions in by_length.items():
            size = max(1, _MAX_SAMPLES_PER_GROUP // length)
            groups += [positions[start : start + size] for start in range(0, len(positions), size)]
        return groups

    def stack(self, items: Sequence[Clip], preprocess: Resample) -> dict[str, NDArray[np.float32]]:
        return {"inputs": np.stack([preprocess.split(clip) for clip in items])}


def _make_export_sample(preprocess: Resample) -> list[Clip]:
    """Return noises of two pieces each, so that the export does not fix the number of pieces."""
    noise = np.random.default_rng(0).normal(0, 0.1, (3, preprocess.max_length + 2))
    return [Clip(samples) for samples in noise.astype(np.float32)]


SOUNDS = register(
    Kind(
        "sound",
        Resample,
        frozenset({".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3"}),
        other_formats=_OTHER_FORMATS,
        usual_formats="WAV or FLAC",
        in_memory=(Clip,),
        from_array=_as_clip,
        default_encoder="openai/whisper-base",
        tuning=TuningPlan(batch_size=16, n_epochs=5, learning_rate=1e-5, max_harm=0.05),
        batching=_SoundBatching(dynamic_axes=("batch", "pieces", "samples")),
        export_sample=_make_export_sample,
    )
)
