"""Prints the ids of the texts on standard input, as JSON, for each pair of a tokenizer's class and a checkpoint."""

import json
import sys

import transformers

texts = json.load(sys.stdin)
pairs = zip(sys.argv[1::2], sys.argv[2::2], strict=True)
tokenizers = [getattr(transformers, name).from_pretrained(folder) for name, folder in pairs]
json.dump([tokenizer(texts)["input_ids"] for tokenizer in tokenizers], sys.stdout)
