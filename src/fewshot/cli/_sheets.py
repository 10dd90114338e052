"""The contact sheets that ``--sheet`` saves: grids of images with a caption under each."""

import io
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

import fewshot
from fewshot._display import Picture
from fewshot._inspection import lay_over
from fewshot._media import IMAGES, Kind
from fewshot._validation import require
from fewshot.cli._heatmaps import Overlay
from fewshot.cli._terminal import printable

_MAX_ANSWERS = 100
# This many pairs of pictures are laid out in an even number of columns, so no pair is split.
_MAX_MISTAKES = 24
_MAX_OVERLAID_SIDE = 512  # pixels, which is more than a sheet shows

_Drawn = tuple[Picture, Overlay | None]


def check_sheet(
    sheet: str, kind: Kind, files_in_use: Iterable[str], inputs: Iterable[str] = ()
) -> None:
    """Refuse a sheet that cannot be saved, before any work is done.

    The sheet must not replace one of the ``files_in_use``. It must not become a picture inside one
    of the ``inputs`` either, because the next command would read it.
    """
    from fewshot._storage import check_writable

    if kind is not IMAGES:
        raise ValueError(
            f"--sheet draws images, but this model reads {kind.name}s; leave out --sheet"
        )
    backends = require("matplotlib.backend_bases", "plot")
    target = check_writable(_add_default_suffix(sheet))
    if _format_of(sheet) not in backends.FigureCanvasBase.get_supported_filetypes():
        raise ValueError(
            f"--sheet cannot be saved as {sheet}; give it a name that ends in .png, .jpg or .pdf"
        )
    if target.exists():
        for path in files_in_use:
            if os.path.exists(path) and target.samefile(path):
                raise ValueError(
                    f"--sheet would replace the input {target}; give the sheet another name"
                )
    for path in inputs:
        is_inside = target.resolve().is_relative_to(Path(path).expanduser().resolve())
        if is_inside and IMAGES.is_file(target.name):
            raise ValueError(
                f"--sheet names a file inside {path}, where the next command would take it for an "
                "input; save the sheet outside the inputs"
            )


def save_answers(pictures: Sequence[_Drawn], sheet: str) -> None:
    """Draw the first images, each with its caption. Of images with heat maps, draw the worst."""
    if not pictures:
        return
    shown = sorted(pictures, key=_severity, reverse=True)[:_MAX_ANSWERS]  # The sort is stable.
    _save_sheet(shown, sheet)
    print(f"Saved {printable(sheet)} with {len(shown)} of {len(pictures)} images", file=sys.stderr)


def _severity(drawn: _Drawn) -> float:
    _, overlay = drawn
    return 0.0 if overlay is None else overlay.score


def save_mistakes(mistakes: Sequence[Sequence[Picture]], sheet: str) -> None:
    """Draw the pictures of the first mistakes."""
    if not mistakes:
        print(f"There is no mistake to draw, so {printable(sheet)} is not saved", file=sys.stderr)
        return
    shown = mistakes[:_MAX_MISTAKES]
    _save_sheet([(picture, None) for mistake in shown for picture in mistake], sheet)
    print(
        f"Saved {printable(sheet)} with {len(shown)} of {len(mistakes)} mistakes", file=sys.stderr
    )


def _save_sheet(pictures: Sequence[_Drawn], sheet: str) -> None:
    from fewshot._storage import write_atomically

    images: list[str | Image.Image] = []
    captions = []
    for picture, overlay in pictures:
        if picture.path is not None and os.path.isfile(picture.path):
            images.append(_with_heatmap(picture.path, overlay))
            name = os.path.basename(picture.path)
        else:
            images.append(Image.new("RGB", (1, 1), "lightgrey"))
            name = "(no file)"
        captions.append(f"{printable(name)}\n{printable(picture.caption)}")
    content = io.BytesIO()
    fewshot.plots.contact_sheet(images, captions).savefig(content, format=_format_of(sheet))
    write_atomically(_add_default_suffix(sheet), content.getbuffer())


def _with_heatmap(path: str, overlay: Overlay | None) -> str | Image.Image:
    if overlay is None:
        return path
    return lay_over(path, overlay.levels, overlay.white, _MAX_OVERLAID_SIDE)


def _add_default_suffix(sheet: str) -> str:
    """Add ``.png`` to a name without a suffix. A folder's name is left for the check to refuse."""
    has_suffix = bool(os.path.splitext(sheet)[1])
    if has_suffix or sheet.endswith(("/", os.sep)):
        return sheet
    return f"{sheet}.png"


def _format_of(sheet: str) -> str:
    suffix = os.path.splitext(sheet)[1]
    return suffix.removeprefix(".").lower() or "png"
