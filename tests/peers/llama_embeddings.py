"""`LLAMA_CPP GGUF EXPECTED`: prints llama.cpp's vectors for the texts of sentence_embeddings.py, as JSON."""

import json
import sys
from pathlib import Path

from llama_server import serve

# The pooling and the appended token must come from the file.
OPTIONS = "--embeddings --ubatch-size 2048 --cache-type-k f32 --cache-type-v f32 --flash-attn off"

if __name__ == "__main__":
    llama_cpp, model, expected = map(Path, sys.argv[1:])
    texts = [case["text"] for case in json.loads(expected.read_text())]
    with serve(llama_cpp, model, OPTIONS.split()) as client:
        json.dump(client.post("/v1/embeddings", {"input": texts}), sys.stdout)
