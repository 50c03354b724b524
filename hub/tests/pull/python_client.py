"""Uses the cache through huggingface_hub: `python_client.py ACTION REPO [FILE]`."""

import json
import sys
from pathlib import Path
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


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["describe", repo]:
            describe(repo)
        case ["download", repo]:
            print(hub.snapshot_download(repo))
        case ["download-slowly", repo, name]:
            download_slowly(repo, name)
        case _:
            sys.exit(__doc__)
