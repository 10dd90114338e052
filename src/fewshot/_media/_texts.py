"""Texts as a kind of input: tokenising them, and padding them into batches."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fewshot._media._kind import Batching, Kind, Preparation, TuningPlan, register
from fewshot._validation import describe_type, require, warn

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

MAX_CHARACTERS = 100_000
# In the attention mask, this value at the start of a row marks a further piece of the text above.
CONTINUED = 2
# No token is this long, so one end of a huge text is enough to fill the model's limit.
_MAX_CHARACTERS_PER_TOKEN = 200
# The most tokens, padding included, that go through the model at once.
_MAX_TOKENS_PER_GROUP = 1024

_UNKNOWN_TOKENS = ("[UNK]", "<unk>")  # These are the names in BERT's and SentencePiece's families.
_MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# A text looks foreign if fewer of its letters than this are in words that an English model knows.
_MIN_KNOWN_SHARE = 0.55
_MIN_FOREIGN_SHARE = 0.2  # The share of such texts from which an English model is not enough.
# Jargon is missing from the vocabulary too, but such words show that its sentence is English.
_ENGLISH_WORDS = {"the", "and", "with", "not", "you", "my", "of", "from", "cannot", "what", "how"}
_STEM_LENGTHS = range(7, 13)  # A long word counts as known if it begins with a known one.
_WORD = re.compile(r"[^\W\d_]+|[\u2600-\u27bf\U0001f300-\U0001faff]")  # An emoji counts as one.


class TextFile(str):
    """The text of a whole file, together with that file's ``path``."""

    path: str


class Tokens(str):
    """A text together with its tokens.

    Attributes:
        pieces: The numbers of the tokens, in pieces that the model can take. Most texts have one.
        made_by: The hash of the :class:`Tokenize` that made them.
        was_cut: Whether the text was too long, so that a part of it has no tokens.
        is_unreadable: Whether most of the text is missing from the tokenizer's vocabulary.
    """

    pieces: list[list[int]]
    made_by: int
    was_cut: bool
    is_unreadable: bool


@dataclass(frozen=True, kw_only=True, repr=False)
class Tokenize:
    """Turns a text into :class:`Tokens`. It is plain data, so it is stored with its encoder.

    Attributes:
        tokenizer: The content of a ``tokenizer.json``.
        max_length: The most tokens that a text may have, including the special tokens.
        prompt: A text that is put before every text.
        lower: Whether to change each text to lower case first.
        pad_id: The token that fills up the shorter texts of a batch.
        strip: Whether to remove the whitespace at both ends of each text first.
        truncation_side: The end at which a long text is cut, ``"right"`` or ``"left"``.
        whole: Whether a long text is split into pieces that all count, instead of being cut.
    """

    tokenizer: str
    max_length: int
    prompt: str = ""
    lower: bool = False
    pad_id: int = 0
    strip: bool = True
    truncation_side: str = "right"
    whole: bool = False

    def __call__(self, text: object) -> Tokens:
        """Tokenise one text. A text that this tokenizer has tokenised already is returned as is."""
        if isinstance(text, Tokens) and text.made_by == hash(self):
            return text
        if not isinstance(text, str):
            raise TypeError(
                f"this encoder reads texts, but it was given {describe_type(text)}; pass a list of "
                "strings"
            )
        if self.whole and len(text) > MAX_CHARACTERS:
            raise ValueError(
                f"a text may have {MAX_CHARACTERS:,} characters, but the one that starts with "
                f"{text[:40]!r} has {len(text):,}; shorten it, or split it into several texts"
            )
        max_characters = (
            MAX_CHARACTERS if self.whole else _MAX_CHARACTERS_PER_TOKEN * self.max_length
        )
        if self.truncation_side == "left":
            cleaned = self.prompt + text[-max_characters:]
        else:
            cleaned = self.prompt + text[:max_characters]
        if self.strip:
            cleaned = cleaned.strip()
        # The tokenizer refuses half of an emoji, which a truncated JSON string can contain.
        cleaned = cleaned.encode(errors="replace").decode()
        if self.lower:
            cleaned = cleaned.lower()
        tokenizer = _load_tokenizer(self)
        encoding = tokenizer.encode(cleaned)

        tokens = Tokens(text)
        tokens.pieces = self._split(encoding)
        tokens.made_by = hash(self)
        tokens.was_cut = bool(encoding.overflowing)
        tokens.is_unreadable = _is_mostly_unknown(encoding, tokenizer, len(self.prompt.strip()))
        return tokens

    def _split(self, encoding: "Encoding") -> list[list[int]]:
        """Return pieces of equal length, each with the special tokens and the prompt."""
        ids = encoding.ids
        if len(ids) <= self.max_length:
            return [ids]
        prompt_length = len(self.prompt.strip() if self.strip else self.prompt.rstrip())
        spans = zip(encoding.sequence_ids, encoding.offsets, strict=True)
        own = [
            position
            for position, (sequence, (_, stop)) in enumerate(spans)
            if sequence is not None and stop > prompt_length
        ] or [len(ids) - 1]
        head, body, tail = ids[: own[0]], ids[own[0] : own[-1] + 1], ids[own[-1] + 1 :]
        room = self.max_length - len(head) - len(tail)
        if room < 1:
            raise ValueError(
                f"the prompt leaves no room for a text in {self.max_length} tokens; shorten it"
            )
        parts = np.array_split(body, math.ceil(len(body) / room))
        return [head + part.tolist() + tail for part in parts]

    def for_clients(self) -> "Tokenize":
        """Return a copy whose ``tokenizer`` pads and cuts exactly as it is used here."""
        return replace(self, tokenizer=_load_tokenizer(self).to_str())


def look_foreign(texts: Sequence[str], english: Tokenize) -> bool:
    """Return whether many texts consist of words that an English tokenizer would have to split."""
    tokenizer = _load_tokenizer(english)

    def is_known(word: str) -> bool:
        if not word.isascii():  # The vocabulary also has the single letters of other scripts.
            return False
        stems = [word, *(word[:length] for length in _STEM_LENGTHS)]
        return any(tokenizer.token_to_id(stem) is not None for stem in stems)

    n_foreign = 0
    for text in texts:
        words = _WORD.findall(text[:1000].lower())
        n_known = sum(len(word) for word in words if is_known(word))
        n_letters = sum(map(len, words))
        # A single rare word may be a name, unless it is in another script.
        is_telling = len(words) > 2 or (len(words) == 2 and n_known == 0)
        is_telling = is_telling or not "".join(words).isascii()
        is_english = n_known >= _MIN_KNOWN_SHARE * n_letters or _ENGLISH_WORDS.intersection(words)
        if is_telling and not is_english:
            n_foreign += 1
    by_chance = min(2, len(texts) / 2)
    return n_foreign > max(by_chance, _MIN_FOREIGN_SHARE * len(texts))


def _is_mostly_unknown(encoding: "Encoding", tokenizer: "Tokenizer", prompt_length: int) -> bool:
    """Whether more than half of the characters after the prompt became the unknown token."""
    unknown_ids = {tokenizer.token_to_id(name) for name in _UNKNOWN_TOKENS}
    if unknown_ids.isdisjoint(encoding.ids):
        return False
    n_unknown = 0
    n_known = 0
    for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
        if start < prompt_length:
            continue
        if token_id in unknown_ids:
            n_unknown += stop - start
        else:
            n_known += stop - start
    return n_unknown > n_known


def is_unreadable_text(text: str | None, preprocess: Preparation | None) -> bool:
    """Whether this is a text that an encoder with this ``preprocess`` cannot read."""
    return text is not None and isinstance(preprocess, Tokenize) and preprocess(text).is_unreadable


@functools.lru_cache(maxsize=4)
def _load_tokenizer(preprocess: Tokenize) -> "Tokenizer":
    tokenizers = require("tokenizers", "pretrained")
    tokenizer = tokenizers.Tokenizer.from_str(preprocess.tokenizer)
    tokenizer.no_padding()
    if preprocess.whole:
        tokenizer.no_truncation()
    else:
        tokenizer.enable_truncation(preprocess.max_length, direction=preprocess.truncation_side)
    return tokenizer


def group_by_length(lengths: list[int]) -> list[list[int]]:
    """Group the positions of similar lengths, so that little time is spent on padding."""
    groups: list[list[int]] = []
    for position in sorted(range(len(lengths)), key=lengths.__getitem__):
        if groups and _can_join(groups[-1], position, lengths):
            groups[-1].append(position)
        else:
            groups.append([position])
    return groups


def _can_join(group: list[int], position: int, lengths: list[int]) -> bool:
    """Whether a text may join a group of texts that are no longer than it is."""
    shortest = lengths[group[0]]
    longest = lengths[position]
    is_similar = longest <= 1.5 * shortest + 2
    n_padded_tokens = (len(group) + 1) * longest
    return is_similar and n_padded_tokens <= _MAX_TOKENS_PER_GROUP


def pad_texts(texts: Sequence[Tokens], preprocess: Tokenize) -> dict[str, NDArray[np.int64]]:
    """Return ``input_ids`` and ``attention_mask``, with one padded row for each piece of a text."""
    pieces = [piece for text in texts for piece in text.pieces]
    lengths = np.array([len(piece) for piece in pieces])
    is_token = np.arange(max(1, lengths.max())) < lengths[:, None]
    ids = np.full(is_token.shape, preprocess.pad_id, np.int64)
    ids[is_token] = [token for piece in pieces for token in piece]
    mask = is_token.astype(np.int64)
    mask[[number > 0 for text in texts for number in range(len(text.pieces))], 0] = CONTINUED
    return {"input_ids": ids, "attention_mask": mask}


class TextNotes:
    """Counts the texts that the encoder does not see in full, to report them once at the end."""

    def __init__(self, preprocess: Preparation | None) -> None:
        self._preprocess = preprocess
        self._n_texts = 0
        self._n_cut = 0
        self._n_unreadable = 0
        self._first_unreadable = ""

    def count(self, items: Iterable[object]) -> None:
        """Take note of some prepared items. Items that are not texts are ignored."""
        for item in items:
            if not isinstance(item, Tokens):
                continue
            self._n_texts += 1
            if item.was_cut:
                self._n_cut += 1
            if item.is_unreadable:
                self._n_unreadable += 1
                self._first_unreadable = self._first_unreadable or item[:60]

    def warn(self) -> None:
        """Warn of the texts that were too long, and of those that the encoder cannot read."""
        if not isinstance(self._preprocess, Tokenize):
            return
        if self._n_cut > 0:
            warn(
                f"{self._n_cut} of {self._n_texts} texts were cut at the model's limit of "
                f"{self._preprocess.max_length} tokens; shorten or split them if their ends matter"
            )
        if self._n_unreadable > 0:
            warn(
                f"the encoder cannot read {self._n_unreadable} of {self._n_texts} texts, such as "
                f"{self._first_unreadable!r}, because its vocabulary lacks most of their "
                "characters. Such texts all look alike to it, so their answers are unreliable. For "
                f"emoji and most languages, fit with --encoder {_MULTILINGUAL_ENCODER}"
            )


class _TextBatching(Batching):
    """Runs texts of similar length together, and pads them to the longest one."""

    def group(self, items: Sequence[Tokens]) -> list[list[int]]:
        return group_by_length([sum(map(len, text.pieces)) for text in items])

    def find_rows(self, items: Sequence[Tokens]) -> list[int]:
        return np.cumsum([0] + [len(text.pieces) for text in items[:-1]]).tolist()

    def stack(self, items: Sequence[Tokens], preprocess: Tokenize) -> dict[str, NDArray[np.int64]]:
        return pad_texts(items, preprocess)


TEXTS = register(
    Kind(
        "text",
        Tokenize,
        frozenset({".txt"}),
        blank="a",
        column="text",
        batch_size=512,
        default_encoder="sentence-transformers/all-MiniLM-L6-v2",
        # MiniLM is better at topics and intents, and E5 at sentiment and at the form of a sentence.
        rival_encoder="intfloat/e5-small-v2",
        multilingual_encoder=_MULTILINGUAL_ENCODER,
        tuning=TuningPlan(
            batch_size=48, n_epochs=6, learning_rate=1e-4, min_steps=8, max_harm=0.05
        ),
        batching=_TextBatching(dynamic_axes=("batch", "tokens")),
        export_sample=lambda _: (
            "one text",
            "and another, which is longer",
            "a third of yet another length, to check them",
        ),
    )
)
