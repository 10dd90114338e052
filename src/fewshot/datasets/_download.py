"""Fetching an archive through torchvision's checksummed helper."""

from pathlib import Path


def download_archive(url: str, path: Path, md5: str) -> None:
    """Download ``url`` to ``path``, which appears only once its checksum is right."""
    from torchvision.datasets.utils import download_url

    partial = path.with_name(f"{path.name}.part")
    try:
        download_url(url, str(path.parent), partial.name, md5)
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"downloading {url} failed, or gave a file with the wrong checksum ({error}); "
            f"try again, or fetch it yourself and save it as {path}"
        ) from None
    finally:
        partial.unlink(missing_ok=True)
