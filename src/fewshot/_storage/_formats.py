"""The kinds of stored file, their versions, and reading them without running code.

Every file holds one dictionary. Two of its keys are the header: ``format`` names the kind of file,
as in ``"fewshot classifier"``, and ``version`` counts the changes to that kind's content.
"""

import io
import json
import pickle
import zipfile
import zlib
from pathlib import Path

import torch

from fewshot._storage._disk import write_atomically
from fewshot._storage._migrations import MIGRATIONS, Content
from fewshot._validation import PathLike

_FOLDER_FLAG = 0x10  # among the attributes of an entry in a zip archive
_ZIP_SIGNATURE = b"PK"
_TORCH_LOAD_ERRORS = (RuntimeError, EOFError, ValueError)
# How the files start that torch.save wrote before torch 1.6. They are not zip archives.
_OLD_TORCH_SIGNATURE = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


def version_of(kind: str) -> int:
    """Return the newest version of this kind of file."""
    return len(MIGRATIONS.get(kind, [])) + 1


def save(path: PathLike, kind: str, content: Content) -> None:
    """Store tensors and plain values as a file of the given kind."""
    buffer = io.BytesIO()
    torch.save(_make_header(kind) | content, buffer)
    write_atomically(path, buffer.getbuffer())


def load(path: PathLike, kind: str) -> Content:
    """Read what :func:`save` stored, onto the CPU and in the present version."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise _not_ours(path, kind, "is a folder")
    if not path.is_file():
        raise FileNotFoundError(f"there is no file at {path}; expected a fewshot {kind} file")
    if not _is_intact_archive(path):
        raise _explain_bad_archive(path, kind)
    # The checksums are right, so from here on a failure does not mean damage.
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        found = "holds pickled Python objects, which could run code if they were loaded"
        raise _not_ours(path, kind, found) from None
    except _TORCH_LOAD_ERRORS:
        found = "is another kind of archive, such as a TorchScript model or a zipped folder"
        raise _not_ours(path, kind, found) from None
    return _check_and_migrate(path, kind, stored)


def read_kind(path: PathLike) -> str | None:
    """Return the kind that a file's header names, if any. The file's tensors are not read."""
    try:
        stored = torch.load(Path(path).expanduser(), "meta", weights_only=True, mmap=True)
    except (OSError, pickle.UnpicklingError, *_TORCH_LOAD_ERRORS):
        return None
    file_format = stored.get("format") if isinstance(stored, dict) else None
    if not isinstance(file_format, str) or not file_format.startswith("fewshot "):
        return None
    return file_format.removeprefix("fewshot ")


def save_json(path: PathLike, kind: str, content: Content) -> None:
    """Store plain values as a JSON file of the given kind."""
    text = json.dumps(_make_header(kind) | content, indent=1) + "\n"
    write_atomically(path, text.encode())


def load_json(path: PathLike, kind: str) -> Content:
    """Read what :func:`save_json` stored, in the present version."""
    try:
        stored = json.loads(Path(path).read_bytes())
    except ValueError:
        raise _unreadable(path, kind) from None
    return _check_and_migrate(path, kind, stored)


def _make_header(kind: str) -> Content:
    return {"format": f"fewshot {kind}", "version": version_of(kind)}


def _has_header(stored: Content) -> bool:
    return isinstance(stored.get("format"), str) and isinstance(stored.get("version"), int)


def _is_state_dict(stored: object) -> bool:
    if not isinstance(stored, dict) or not stored:
        return False
    return all(isinstance(value, torch.Tensor) for value in stored.values())


def _is_intact_archive(path: Path) -> bool:
    """Look for the two kinds of damage to a zip archive that ``torch.load`` would not report."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch leaves a tensor unread if its entry is marked as a folder.
            if any(entry.external_attr & _FOLDER_FLAG for entry in archive.infolist()):
                return False
            return archive.testzip() is None  # torch ignores the checksums
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError):
        return False


def _check_and_migrate(path: PathLike, kind: str, stored: object) -> Content:
    """Check a file's header, and return the rest of its content in the present version."""
    if _is_state_dict(stored):
        raise _not_ours(path, kind, "holds only weights (a state_dict), without their model")
    if not isinstance(stored, dict) or not _has_header(stored):
        raise _not_ours(path, kind, "holds data that fewshot did not write")
    content = dict(stored)
    file_format = content.pop("format")
    version = content.pop("version")
    if file_format != f"fewshot {kind}":
        raise ValueError(
            f"{path} is a {file_format} file, but a fewshot {kind} file is needed here"
        )
    if version > version_of(kind):
        raise ValueError(
            f"{path} has format version {version}, but this release reads only up to version "
            f"{version_of(kind)}; upgrade fewshot"
        )
    for migrate in MIGRATIONS.get(kind, [])[version - 1 :]:
        content = migrate(content)
    return content


def _explain_bad_archive(path: Path, kind: str) -> ValueError:
    """Return the error for a file that is no intact zip archive. It may be of another format."""
    with path.open("rb") as file:
        start = file.read(len(_OLD_TORCH_SIGNATURE))
    if start == _OLD_TORCH_SIGNATURE:
        return _not_ours(path, kind, "is in PyTorch's older format, which fewshot never writes")
    # A safetensors file has 8 bytes for the length of its JSON header, and then that header.
    if start[8:10] == b'{"':
        return _not_ours(path, kind, "holds only weights (safetensors), without their model")
    if start.strip(b"\0") and not start.startswith(_ZIP_SIGNATURE):
        return _not_ours(path, kind, "has another format, or its start is damaged")
    return _unreadable(path, kind)


def _not_ours(path: PathLike, kind: str, found: str) -> ValueError:
    """Return the error for a healthy file that something other than fewshot wrote."""
    if kind == "encoder":
        advice = (
            "pass the folder of a run or of a Hugging Face model, or load the file into your own "
            "module in Python and pass that module as the encoder"
        )
    elif kind.endswith(("classifier", "detector")):
        advice = f"pass a file that 'fewshot fit' or the {kind}'s save method wrote"
    else:
        advice = "restore the file that fewshot wrote, or choose another folder"
    return ValueError(f"{path} is not a fewshot {kind} file: it {found}; {advice}")


def _unreadable(path: PathLike, kind: str) -> ValueError:
    return ValueError(
        f"{path} is truncated, damaged or not a fewshot {kind} file; copy or create it again"
    )
