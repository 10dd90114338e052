"""Sounds as a kind of input: decoding and resampling them, and cutting long ones into pieces."""

import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewshot._media._kind import Batching, Kind, TuningPlan, UnreadableFile, register
from fewshot._validation import MAX_MAGNITUDE, PathLike, describe_type, require

MAX_SECONDS = 600
RATED_SOUNDS = "dicts such as {'array': samples, 'sampling_rate': 8000}"
_MIN_SAMPLES = 800  # A shorter clip is padded with silence.
_SILENCE = 1e-6  # This is less than the smallest step of a 16-bit file.
_MIN_POWER_OF_SUM = 0.25  # Unrelated channels keep all their power when they are added.
_SAMPLES_PER_BLOCK = 1 << 20
_MAX_SAMPLES_PER_GROUP = 1 << 19
_OTHER_FORMATS = {".m4a": "AAC", ".aac": "AAC", ".wma": "WMA", ".aiff": "AIFF", ".aif": "AIFF"}


@dataclass(frozen=True, eq=False)
class Clip:
    """The ``(T,)`` samples of one channel, and their rate unless it is the encoder's."""

    samples: NDArray[np.float32]
    rate: float | None = None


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
        """Read a file or its content as one channel, or bring a clip to the encoder's rate."""
        if isinstance(sound, Clip):
            name = "a clip"
            samples = sound.samples
            _check_duration(name, len(samples) / (sound.rate or self.rate))
            if sound.rate not in (None, self.rate):
                samples = require("soxr", "audio").resample(samples, sound.rate, self.rate)
        elif isinstance(sound, str | os.PathLike | bytes):
            name = "the given bytes" if isinstance(sound, bytes) else os.fspath(sound)
            samples = _decode(sound, name, self.rate)
        else:
            raise TypeError(
                f"this encoder reads sounds, but it was given {describe_type(sound)}; pass files, "
                f"arrays of one channel at {self.rate:,} samples per second, or {RATED_SOUNDS}"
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
    source: object = sound
    if isinstance(sound, bytes):
        source = io.BytesIO(sound)
    elif os.name != "nt":
        source = os.fsencode(sound)  # soundfile cannot encode a name that is not UTF-8.

    class Stream(soundfile.SoundFile):  # type: ignore[name-defined,misc]
        def seekable(self) -> bool:
            return False  # soundfile seeks after each read, which fails if the length is unknown.

    parts = []
    n_frames = 0
    try:
        with Stream(source) as file:
            # In blocks, neither a high rate nor many channels take much memory.
            resampler = soxr.ResampleStream(file.samplerate, rate, 1)
            block_length = max(1, _SAMPLES_PER_BLOCK // file.channels)
            while len(block := file.read(block_length, "float32", always_2d=True)) > 0:
                n_frames += len(block)
                _check_duration(name, n_frames / file.samplerate)
                parts.append(resampler.resample_chunk(_mix_channels(block)))
            parts.append(resampler.resample_chunk(np.empty(0, np.float32), last=True))
    except soundfile.LibsndfileError as error:
        raise UnreadableFile(
            name,
            f"cannot read {name} as a sound ({error.error_string.rstrip('.')}); save it again as "
            "WAV or FLAC, or remove it",
        ) from None
    return np.concatenate(parts)


def _mix_channels(block: NDArray[np.float32]) -> NDArray[np.float32]:
    """Average ``(T, C)`` channels. If they would cancel each other, take the loudest one."""
    powers = np.square(block, dtype=np.float64).sum(0)
    power_of_sum = np.square(block.sum(1, dtype=np.float64)).sum()
    if power_of_sum < _MIN_POWER_OF_SUM * powers.sum():
        return block[:, powers.argmax()].copy()
    return np.asarray(block.mean(1))


def _check_duration(name: str, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise UnreadableFile(
            name,
            f"{name} is too long; a sound may last {MAX_SECONDS} seconds, so cut it up",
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


def states_rate(item: object) -> bool:
    """Whether an item holds samples and their rate, as a cell of a Hugging Face column does."""
    if isinstance(item, Mapping):
        return "array" in item and "sampling_rate" in item
    return type(item).__name__ == "AudioDecoder" and hasattr(item, "__getitem__")


def _as_clip(item: Any) -> object:
    """Take an array for a waveform, and unpack a Hugging Face cell. Leave anything else."""
    if states_rate(item):
        rate = item["sampling_rate"]
        if rate is None or not rate > 0:
            raise ValueError(f"sampling_rate must be a positive number, got {rate}")
        return Clip(_to_samples(item["array"]), float(rate))
    if isinstance(item, Mapping) and item.keys() == {"bytes", "path"}:
        return item["bytes"] or item["path"]
    return Clip(_to_samples(item)) if getattr(item, "ndim", 0) > 0 else item


def _to_samples(array: object) -> NDArray[np.float32]:
    samples = np.asarray(array)
    if samples.ndim == 2 and 1 in samples.shape:
        samples = samples.ravel()
    if samples.ndim != 1:
        raise ValueError(
            f"a waveform must have one channel, but this array has the shape {samples.shape}; "
            "average its channels, or pass its file"
        )
    if samples.dtype.kind != "f":
        raise TypeError(
            f"a waveform must hold floats, not {samples.dtype}; scale it to the range from -1 to 1"
        )
    return samples.astype(np.float32)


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
