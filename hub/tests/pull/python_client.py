"""Uses the cache through huggingface_hub: `python_client.py ACTION REPO [FILE]`."""

import hashlib
import json
import sys
import urllib.request
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import huggingface_hub as hub
from huggingface_hub import file_download


def describe(repo: str) -> None:
    folder = Path(str(hub.snapshot_download(repo)))
    cache = hub.scan_cache_dir()
    [revision] = [revision for cached in cache.repos for revision in cached.revisions]
    files = sorted(
        (str(file.file_path.relative_to(folder)), file.size_on_disk, file.blob_path.name) for file in revision.files
    )
    for name, size, _ in files:
        assert Path(str(hub.hf_hub_download(repo, name))).stat().st_size == size
    description = {
        "folder": str(folder),
        "refs": sorted(revision.refs),
        "files": files,
        "warnings": [str(warning) for warning in cache.warnings],
        "knows_notice_is_absent": hub.try_to_load_from_cache(repo, "NOTICE") is hub._CACHED_NO_EXIST,
    }
    print(json.dumps(description))


def download_slowly(repo: str, name: str) -> None:
    """Pauses inside the library's own lock until standard input closes."""
    http_get = file_download.http_get

    def paused(*args: Any, **kwargs: Any) -> None:
        print("locked", flush=True)
        sys.stdin.read()
        http_get(*args, **kwargs)

    file_download.http_get = paused
    hub.hf_hub_download(repo, name)


def download_shared(repo: str) -> None:
    """The library shares only what came by Xet, so plain HTTP stands in for that transport. The rest is its own."""

    def describe_xet(response: Any, endpoint: str | None = None) -> SimpleNamespace | None:
        if not str(response.url).endswith(".safetensors"):
            return None
        xet_hash = hashlib.sha256(response.headers["etag"].encode()).hexdigest()
        return SimpleNamespace(file_hash=xet_hash, refresh_route=str(response.url))

    def xet_get(*, incomplete_path: Path, xet_file_data: Any, **_: Any) -> None:
        urllib.request.urlretrieve(xet_file_data.refresh_route, incomplete_path)

    vars(file_download).update(
        parse_xet_file_data_from_response=describe_xet, xet_get=xet_get, is_xet_available=lambda: True
    )
    hub.snapshot_download(repo)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["describe", repo]:
            describe(repo)
        case ["download", repo]:
            print(hub.snapshot_download(repo))
        case ["download-shared", repo]:
            download_shared(repo)
        case ["download-slowly", repo, name]:
            download_slowly(repo, name)
        case _:
            sys.exit(__doc__)
