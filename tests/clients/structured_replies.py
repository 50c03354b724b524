"""Samples replies under a JSON schema from two servers of one model, and has `jsonschema` validate them.

structured_replies.py http://127.0.0.1:8080 --without-drafts http://127.0.0.1:8081
"""

import argparse
import json

import jsonschema
from openai import DefaultHttpxClient, OpenAI
from openai_chats import Json, accepted_drafts

REPLIES = 200
BATCH = 25
SCHEMA: Json = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 8},
        "age": {"type": "integer", "minimum": 1, "maximum": 120},
        "languages": {"type": "array", "items": {"$ref": "#/$defs/language"}, "maxItems": 2},
        "code": {"anyOf": [{"type": "string", "pattern": "^[A-Z]-[0-9]{2}$"}, {"type": "null"}]},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "languages", "active"],
    "additionalProperties": False,
    "$defs": {"language": {"enum": ["English", "French", "日本語"]}},
}


def sample(url: str) -> tuple[list[Json], int]:
    """The messages, and how many drafts were accepted. Every other batch reasons first."""
    client = OpenAI(
        base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=DefaultHttpxClient(trust_env=False)
    )
    messages: list[Json] = []
    accepted = 0
    for seed in range(0, REPLIES, BATCH):
        completion = client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "Describe Ada as JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": "it", "strict": True, "schema": SCHEMA}},
            temperature=3,
            seed=seed,
            n=BATCH,
            extra_body={"enable_thinking": seed % (2 * BATCH) == 0, "thinking_budget": 6},
        )
        assert all(choice.finish_reason == "stop" for choice in completion.choices)
        messages += [choice.message.to_dict() for choice in completion.choices]
        accepted += accepted_drafts(completion)
    return messages, accepted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="a server that drafts")
    parser.add_argument("--without-drafts", metavar="URL", required=True, help="one started with --draft 0")
    arguments = parser.parse_args()

    (drafted, accepted), (plain, none) = sample(arguments.url), sample(arguments.without_drafts)
    for message in drafted:
        jsonschema.validate(json.loads(message["content"]), SCHEMA)
    distinct = len({message["content"] for message in drafted})
    print(f"{len(drafted)} valid replies, {distinct} distinct, {accepted} drafts accepted")
    assert drafted == plain, "drafting changed a reply"
    assert len(drafted) == REPLIES and distinct > REPLIES // 2 and accepted > REPLIES and none == 0


if __name__ == "__main__":
    main()
