"""The cache in which ``fewshot suggest`` keeps the embeddings of its pools.

It is one SQLite file. A row's key is a hash of an item's content and of everything else that
affects its embedding, so the file holds no text and no path. If the cache fails in any way, the
items are simply embedded.
"""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor

from fewshot._fitted import FittedModel
from fewshot._media import kind_of
from fewshot._validation import warn
from fewshot.encoders import contract_of, has_fast_bfloat16, pack

MAX_BYTES = 1_000_000_000
_SECONDS_TO_WAIT = 20  # for another process that is writing
_ROWS_DROPPED_AT_ONCE = 64
# Another version of one of these may read a file or compute an embedding differently.
_LIBRARIES = ("fewshot", "torch", "transformers", "timm", "tokenizers", "pillow", "pillow-heif")
_SOUND_LIBRARIES = ("soundfile", "soxr")
_SCHEMA = """
CREATE TABLE IF NOT EXISTS embeddings (
    key BLOB PRIMARY KEY, used REAL, checksum BLOB, row BLOB
);
CREATE INDEX IF NOT EXISTS by_use ON embeddings (used);
"""


class EmbeddingCache:
    """The embeddings that one model gives to files or texts. Several processes may share it."""

    def __init__(self, model: FittedModel[Any, Any, Any]) -> None:
        folder = os.environ.get("FEWSHOT_CACHE") or platformdirs.user_cache_dir("fewshot", False)
        self._path = Path(folder).expanduser() / "embeddings.sqlite"
        self._kind = kind_of(model.preprocess)
        self._fingerprint = _take_fingerprint(model)
        self._has_failed = False

    def make_key(self, item: str) -> bytes:
        """Return the key of a text, or of the file at a path."""
        is_file = self._kind is not None and self._kind.are_files
        content = Path(item).read_bytes() if is_file else item.encode(errors="surrogatepass")
        return _hash(self._fingerprint, content)

    def read(self, keys: Sequence[bytes]) -> dict[bytes, Tensor]:
        """Return those embeddings that are stored and undamaged."""
        found = {}
        with self._failing_softly(), self._connect() as database:
            for key in keys:
                query = "SELECT checksum, row FROM embeddings WHERE key = ?"
                checksum, row = database.execute(query, [key]).fetchone() or (None, None)
                if isinstance(row, bytes) and checksum == _hash(key, row):
                    found[key] = torch.frombuffer(bytearray(row), dtype=torch.float32)
            uses = [(time.time(), key) for key in found]
            database.executemany("UPDATE embeddings SET used = ? WHERE key = ?", uses)
        return found

    def write(self, embeddings: Mapping[bytes, Tensor]) -> None:
        """Store embeddings, and drop those that were used longest ago if there is no room."""
        if self._has_failed:
            return
        with self._failing_softly(), self._connect() as database:
            for key, embedding in embeddings.items():
                row = embedding.float().numpy(force=True).tobytes()
                values = (key, time.time(), _hash(key, row), row)
                database.execute("INSERT OR REPLACE INTO embeddings VALUES (?, ?, ?, ?)", values)
                _make_room(database)

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Open the file for one transaction. Only its owner may read it."""
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path.touch(mode=0o600)
        if self._path.stat().st_mode & 0o077:
            self._path.chmod(0o600)
        with closing(sqlite3.connect(self._path, _SECONDS_TO_WAIT)) as database, database:
            database.executescript(_SCHEMA)
            yield database

    @contextmanager
    def _failing_softly(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeError) as error:
            self._has_failed = True
            warn(
                f"the cache {self._path} cannot be used ({error}), so the items are embedded "
                "again; delete that file, or set FEWSHOT_CACHE to another folder"
            )


def _make_room(database: sqlite3.Connection) -> None:
    def measure(name: str) -> int:
        return int(database.execute(f"PRAGMA {name}").fetchone()[0])

    oldest = f"SELECT key FROM embeddings ORDER BY used LIMIT {_ROWS_DROPPED_AT_ONCE}"
    while (measure("page_count") - measure("freelist_count")) * measure("page_size") > MAX_BYTES:
        if database.execute(f"DELETE FROM embeddings WHERE key IN ({oldest})").rowcount == 0:
            break


def _hash(*parts: bytes | memoryview) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


def _take_fingerprint(model: FittedModel[Any, Any, Any]) -> bytes:
    """Hash everything that affects an embedding, apart from the item."""
    assert model.encoder is not None
    versions = {}
    for library in (*_LIBRARIES, *_SOUND_LIBRARIES):
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    contract = contract_of(model.encoder)
    description = {
        "encoder": pack(model.encoder),
        "contract": [contract.normalize, contract.widths],
        "model": [
            model.rule_type.kind,
            getattr(model, "head", ""),
            getattr(model, "normalize", ""),
        ],
        "processor": [model.examples.embeddings.device.type, has_fast_bfloat16()],
        "versions": versions,
    }
    return _hash(json.dumps(description, sort_keys=True, default=_describe_tensor).encode())


def _describe_tensor(tensor: Tensor) -> list[object]:
    content = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return [str(tensor.dtype), list(tensor.shape), _hash(content.data).hex()]
