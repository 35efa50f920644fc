"""Extraction of tar and zip archives into the cache."""

import gzip
import lzma
import shutil
import tarfile
import zipfile
import zlib
from functools import partial
from pathlib import Path

from labsweep.data_modules.cache import compute_cache_key, ensure_cached, get_cache_directory
from sweeps import InputError, console

# zipfile raises RuntimeError for a password or an unsupported method, and ValueError for a bad name or offset.
ARCHIVE_ERRORS = (
    tarfile.TarError, zipfile.BadZipFile, EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, RuntimeError,
    ValueError,
)  # fmt: skip


def extract_if_archive(path: Path) -> Path:
    """Return `path` if it is a directory, or else the cache directory with the archive's contents."""
    if path.is_dir():
        return path
    if not path.is_file():
        raise InputError(f"--data {path} does not exist.")
    key = compute_cache_key(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns)
    return ensure_cached(f"unpacked/{key}", partial(_extract_archive, path))


def _extract_archive(path: Path, output_directory: Path) -> None:
    console.log_info(f"Extracting {path.name}...")
    output_directory.mkdir()
    free_bytes = shutil.disk_usage(output_directory).free
    size_error = InputError(
        f"{path.name} extracts to more than the {free_bytes / 1e9:.1f} GB free in {get_cache_directory()}."
    )
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > free_bytes:
                    raise size_error
                archive.extractall(output_directory)
        else:
            with tarfile.open(path) as tar:
                for member in filter(tarfile.TarInfo.isfile, tar):  # links and devices are skipped
                    if (free_bytes := free_bytes - member.size) < 0:
                        raise size_error
                    tar.extract(member, output_directory, set_attrs=False, filter="data")
    except ARCHIVE_ERRORS as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise InputError(f"Cannot extract {path} ({reason}). Pass a directory, or a valid tar or zip file.") from None


def find_file(directory: Path, pattern: str) -> Path | None:
    """Search `directory` and two levels below it, where archives and torchvision put their files."""
    matches = (path for depth in range(3) for path in sorted(directory.glob("*/" * depth + pattern)))
    return next((path for path in matches if path.is_file()), None)
