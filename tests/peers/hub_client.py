"""Python's own client at a hub: `hub_client.py download REPO DIR`, `upload REPO DIR` or `card REPO`."""

import json
import sys

import huggingface_hub as hub

match sys.argv[1:]:
    case ["download", repo, folder]:
        hub.snapshot_download(repo, local_dir=folder)
    case ["upload", repo, folder]:
        hub.create_repo(repo)
        parent = hub.model_info(repo).sha
        hub.upload_folder(repo_id=repo, folder_path=folder, parent_commit=parent)
    case ["card", repo]:
        print(json.dumps(hub.ModelCard.load(repo).data.to_dict()))
    case _:
        sys.exit(__doc__)
