"""`LLAMA_CPP GGUF EXPECTED`: checks llama.cpp's next-token distribution against one from random_decoders.py."""

import json
import sys
from pathlib import Path

from llama_server import serve

# Both sides compute in f32 throughout.
LIMIT = 1e-3
TOKENS_COMPARED = 100


def main() -> int:
    llama_cpp, model, expected_path = map(Path, sys.argv[1:])
    expected = json.loads(expected_path.read_text())
    # The grammar keeps the one sampled token printable, since the server reports nothing for half a character.
    request = {"prompt": expected["tokens"], "n_predict": 1, "n_probs": TOKENS_COMPARED, "grammar": 'root ::= "aa"'}
    with serve(llama_cpp, model, ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]) as client:
        found = client.post("/completion", request)["completion_probabilities"][0]["top_logprobs"]
    errors = [abs(token["logprob"] - expected["logprobs"][token["id"]]) for token in found]
    print(f"largest error of {len(errors)} log-probabilities: {max(errors):.1e}")
    return 0 if len(errors) == TOKENS_COMPARED and all(error <= LIMIT for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
