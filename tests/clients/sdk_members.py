"""Sends every member of the official clients' request types, and has the clients read the calls of built-in tools.

sdk_members.py http://127.0.0.1:8080
"""

import collections.abc
import json
import re
import sys
import types
import typing
import urllib.error
import urllib.request

import anthropic
import openai
import typing_extensions as te
from anthropic.types.beta.message_create_params import MessageCreateParamsNonStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

QUESTION = {"role": "user", "content": "Hello!"}
SIMPLE = {str: "a", int: 1, float: 0.5, bool: False, object: {}}
# What the manual says is refused, by the start of the message.
REFUSED = re.compile(
    r"`(previous_response_id|conversation|prompt|thread|functions|top_logprobs|modalities\[0]|tool_choice)` "
    r"|`tool_choice.*name` is required"
    r"|`input\[0]` asks for a stored item"
    r"|`\S+` asks for a tool that only its provider's models know"
    r"|`response_format.json_schema.schema` is required"
)


def samples(hint, seen):
    """Values of a type that have each member of each of its unions once, and each optional field alone."""
    origin, inner = te.get_origin(hint), te.get_args(hint)
    if origin in (te.Required, te.NotRequired, te.Annotated):
        return samples(inner[0], seen)
    if origin in (te.Literal, typing.Literal):
        return list(inner[:8])
    if origin in (typing.Union, types.UnionType):
        return [value for member in inner for value in samples(member, seen)]
    if origin in (dict, collections.abc.Mapping):
        return [{}]
    if origin is not None:
        return [[value] for value in samples(inner[0], seen)]
    if not te.is_typeddict(hint):
        return [SIMPLE[hint]] if hint in SIMPLE else []
    fields = te.get_type_hints(hint, include_extras=True)
    is_new = hint not in seen
    seen.add(hint)
    required = {name: samples(field, seen) for name, field in fields.items() if te.get_origin(field) is te.Required}
    least = {name: values[0] for name, values in required.items()}
    if not is_new:
        return [least]
    others = {name: required[name][1:] if name in required else samples(field, seen) for name, field in fields.items()}
    return [least] + [{**least, name: value} for name, values in others.items() for value in values]


def refusal(url, request):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        opener.open(url, json.dumps(request).encode()).close()
    except urllib.error.HTTPError as error:
        return json.load(error)["error"]["message"]
    return None


def check_members(url):
    count = 0
    for params, history, path, counting_path in [
        (CompletionCreateParamsNonStreaming, "messages", "/v1/chat/completions", "/tokenize"),
        (ResponseCreateParamsNonStreaming, "input", "/v1/responses", "/v1/responses/input_tokens"),
        (MessageCreateParamsNonStreaming, "messages", "/v1/messages", "/v1/messages/count_tokens"),
    ]:
        for name, hint in te.get_type_hints(params, include_extras=True).items():
            for value in samples(hint, set()):
                request = {history: [QUESTION], "max_tokens": 1, "max_output_tokens": 1, name: value}
                if name == history and isinstance(value, list):
                    request[history] = [*value, QUESTION]
                # Counting reads these as a reply does, and is quicker.
                message = refusal(url + (counting_path if name in (history, "tools") else path), request)
                assert message is None or REFUSED.match(message), (path, name, value, message)
                count += 1
    assert count > 1000, count


def check_items(client):
    """A call has its tool's own type, whole or cut off, and can be sent back."""
    for tool, limit in [("shell", 12), ("shell", 60), ("local_shell", 60), ("apply_patch", 12), ("apply_patch", 60)]:
        tools = {"tools": [{"type": tool}], "tool_choice": "required" if tool == "local_shell" else {"type": tool}}
        request = {"model": "any", "reasoning": {"effort": "none"}, "max_output_tokens": limit, "temperature": 0}
        whole = client.responses.create(input=[QUESTION], **tools, **request)
        events = list(client.responses.create(input=[QUESTION], stream=True, **tools, **request))
        item = next(event.item for event in events if event.type == "response.output_item.done")
        assert whole.output[0].type == item.type == f"{tool}_call", item
        assert client.responses.input_tokens.count(input=[QUESTION, item]).input_tokens > 20


def check_bash(client):
    tools = {"tools": [{"type": "bash_20250124", "name": "bash"}], "tool_choice": {"type": "tool", "name": "bash"}}
    with client.messages.stream(model="any", messages=[QUESTION], max_tokens=16, **tools) as stream:
        assert [event.content_block.name for event in stream if event.type == "content_block_start"] == ["bash"]


def main():
    url = sys.argv[1]
    check_members(url)
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    check_items(openai.OpenAI(base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **options))
    check_bash(anthropic.Anthropic(base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **options))


if __name__ == "__main__":
    main()
