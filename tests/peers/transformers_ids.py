"""Prints, as JSON, the ids that a checkpoint's tokenizer gives the texts on standard input, for each named checkpoint."""

import json
import sys

from transformers import AutoTokenizer

texts = json.load(sys.stdin)
json.dump([AutoTokenizer.from_pretrained(folder)(texts)["input_ids"] for folder in sys.argv[1:]], sys.stdout)
