"""Sends chats through OpenAI's Responses and Anthropic's Messages with the official clients. Exits with 1 on a mismatch.

dialect_chats.py http://127.0.0.1:8080 --chats chats.json
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anthropic
import openai
from openai_chats import Json, comparable, read_chats

Reply = tuple[Json, int]


def thinks(request: Json) -> bool:
    return bool(request.get("chat_template_kwargs", {}).get("enable_thinking", True))


def functions(request: Json) -> list[Json]:
    return [tool["function"] for tool in request.get("tools", [])]


def reply(reasoning: str, content: str, calls: list[tuple[str, str]], finish_reason: str) -> Json:
    tool_calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    message = {"role": "assistant", "reasoning_content": reasoning, "content": content, "tool_calls": tool_calls}
    return comparable(message, finish_reason)


def response_part(part: Json) -> Json:
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    return {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}


def response_items(turn: Json) -> list[Json]:
    if turn["role"] == "tool":
        return [{"type": "function_call_output", "call_id": turn["tool_call_id"], "output": turn["content"]}]
    items: list[Json] = []
    if reasoning := turn.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": reasoning}]
        items.append({"type": "reasoning", "id": "rs_0", "summary": [], "content": content})
    if isinstance(turn["content"], list):
        items.append({"role": turn["role"], "content": [response_part(part) for part in turn["content"]]})
    elif turn["content"]:
        items.append({"role": turn["role"], "content": turn["content"]})
    calls = turn.get("tool_calls", [])
    return items + [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]


def through_responses(client: openai.OpenAI, request: Json, streamed: bool) -> Reply:
    prompt: Json = {
        "model": "any",
        "input": [item for turn in request["messages"] for item in response_items(turn)],
        "tools": [{"type": "function", "strict": False, **function} for function in functions(request)],
        "reasoning": {"effort": "medium" if thinks(request) else "none"},
    }
    if streamed:
        with client.responses.stream(**prompt, temperature=0) as stream:
            deltas = "".join(event.delta for event in stream if hasattr(event, "delta"))
            response: Any = stream.get_final_response()
    else:
        response = client.responses.create(**prompt, temperature=0)
    reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
    calls = [(item.name, item.arguments) for item in response.output if item.type == "function_call"]
    assert not streamed or deltas == reasoning + response.output_text + "".join(text for _, text in calls), deltas
    assert response.status == "completed"
    assert client.responses.input_tokens.count(**prompt).input_tokens == response.usage.input_tokens
    return reply(reasoning, response.output_text, calls, "tool_calls" if calls else "stop"), response.usage.input_tokens


def anthropic_block(part: Json) -> Json:
    if part["type"] == "text":
        return part
    media_type, data = part["image_url"]["url"].removeprefix("data:").split(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def anthropic_turn(turn: Json) -> Json:
    if turn["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": turn["tool_call_id"], "content": turn["content"]}
        return {"role": "user", "content": [result]}
    blocks: list[Json] = []
    if reasoning := turn.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": "any"})
    if isinstance(turn["content"], list):
        blocks += map(anthropic_block, turn["content"])
    elif turn["content"]:
        blocks.append({"type": "text", "text": turn["content"]})
    for call in turn.get("tool_calls", []):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return {"role": turn["role"], "content": blocks}


def through_messages(client: anthropic.Anthropic, request: Json, streamed: bool) -> Reply:
    turns = request["messages"]
    prompt: Json = {
        "model": client.models.list().data[0].id,
        "system": [{"type": "text", "text": turn["content"]} for turn in turns if turn["role"] == "system"],
        "messages": [anthropic_turn(turn) for turn in turns if turn["role"] != "system"],
        "tools": [
            {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
            for function in functions(request)
        ],
        "thinking": {"type": "enabled", "budget_tokens": 1024} if thinks(request) else {"type": "disabled"},
    }
    limits: Json = {"max_tokens": 2048, "extra_body": {"temperature": 0}}
    if streamed:
        with client.messages.stream(**prompt, **limits) as stream:
            message: Any = stream.get_final_message()
    else:
        message = client.messages.create(**prompt, **limits)
    reasoning = "".join(block.thinking for block in message.content if block.type == "thinking")
    content = "".join(block.text for block in message.content if block.type == "text")
    calls = [(block.name, json.dumps(block.input)) for block in message.content if block.type == "tool_use"]
    prompt_tokens = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert client.messages.count_tokens(**prompt).input_tokens == prompt_tokens
    finish_reason = {"end_turn": "stop", "tool_use": "tool_calls"}[message.stop_reason]
    return reply(reasoning, content, calls, finish_reason), prompt_tokens


def check(dialect: str, send: Callable[[Json, bool], Reply], chats: list[Json]) -> list[str]:
    problems = []
    for streamed in (False, True):
        way = f"{dialect}, {'streamed' if streamed else 'whole'}"
        for chat in chats:
            expected = comparable(chat["message"], chat["finish_reason"]), len(chat["prompt_ids"])
            if (got := send(chat["request"], streamed)) != expected:
                problems.append(f"{chat['name']}, {way}: expected {expected}, got {got}")
        print(f"{len(chats)} chats, {way}")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server's address, without /v1")
    parser.add_argument("--chats", type=Path, required=True, help="chat completion requests with their replies")
    parser.add_argument("--api-key", default="unused")
    arguments = parser.parse_args()

    # The clients then check every response and event against their own types.
    options: Json = {"api_key": arguments.api_key, "max_retries": 0, "_strict_response_validation": True}
    responses = openai.OpenAI(
        base_url=f"{arguments.url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **options
    )
    messages = anthropic.Anthropic(
        base_url=arguments.url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **options
    )
    chats = read_chats(arguments.chats)
    problems = check("Responses", lambda request, streamed: through_responses(responses, request, streamed), chats)
    problems += check("Messages", lambda request, streamed: through_messages(messages, request, streamed), chats)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
