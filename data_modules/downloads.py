"""Downloads of data sets into the cache."""

import os
from pathlib import Path

from labsweep.data_modules.cache import ensure_cached, get_cache_directory
from sweeps import InputError, console

TIMEOUT_SECONDS = 20


def download_files(directory_name: str, base_url: str, md5_by_name: dict[str, str]) -> Path:
    """Download the files that are not cached, and return their directory. LABSWEEP_MIRROR replaces `base_url`."""
    base_url = os.environ.get("LABSWEEP_MIRROR", base_url).rstrip("/")
    directory = get_cache_directory() / directory_name

    def download_file(path: Path) -> None:
        import pooch  # slow to import, and not needed once the files are cached
        import requests

        pooch.get_logger().setLevel("WARNING")  # its own message would name the staging directory
        console.log_info(f"Downloading {path.name}...")
        downloader = pooch.HTTPDownloader(console.stderr.is_terminal, chunk_size=2**18, timeout=TIMEOUT_SECONDS)
        url, checksum = f"{base_url}/{path.name}", f"md5:{md5_by_name[path.name]}"
        try:
            pooch.retrieve(url, checksum, path.name, path.parent, downloader=downloader)
        except requests.HTTPError as error:
            reason = str(error)
        except requests.RequestException as error:
            reason = "the server timed out" if "timed out" in str(error) else "the connection failed"
        except ValueError:
            reason = "its checksum does not match"
        else:
            path.chmod(path.parent.stat().st_mode & 0o666)  # pooch ignores the umask, which a shared cache relies on
            return
        urls = "".join(f"\n  {base_url}/{name}" for name in md5_by_name)
        raise InputError(
            f"Cannot download {path.name}: {reason}. Download{urls}\ninto {directory}, or point --data at a copy."
        )

    for name in md5_by_name:
        ensure_cached(f"{directory_name}/{name}", download_file)
    return directory
