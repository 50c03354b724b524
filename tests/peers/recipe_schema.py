"""Validates TOML files against a JSON Schema, and exits with 3 if one fails: `recipe_schema.py SCHEMA FILE...`."""

import json
import sys
import tomllib
from pathlib import Path

from jsonschema import Draft202012Validator

schema = json.loads(Path(sys.argv[1]).read_text())
Draft202012Validator.check_schema(schema)
for path in sys.argv[2:]:
    for error in Draft202012Validator(schema).iter_errors(tomllib.loads(Path(path).read_text())):
        print(f"{path}: {error.message}")
        sys.exit(3)
