"""Prints as JSON what transformers makes of a text with each given tokenizer, and of small templates with the first."""

import json
import sys

from jinja2 import TemplateError
from jinja_cases import MESSAGES, VARIABLES, templates
from transformers import AutoTokenizer

text, *folders = sys.argv[1:]
tokenizers = [AutoTokenizer.from_pretrained(folder) for folder in folders]

renders = {}
for template in templates():
    try:
        renders[template] = tokenizers[0].apply_chat_template(
            MESSAGES, chat_template=template, tokenize=False, **VARIABLES
        )
    except (TemplateError, TypeError, ValueError, AttributeError, LookupError):
        renders[template] = None

ids = [tokenizer.encode(text) for tokenizer in tokenizers]
print(json.dumps({"ids": ids, "messages": MESSAGES, "variables": VARIABLES, "renders": renders}))
