"""Checks a running qconv server with the official `openai` client. Exits with 1 on any mismatch.

openai_chats.py http://127.0.0.1:8080/v1 --chats chats.json
openai_chats.py http://127.0.0.1:8080/v1 --ask "What is the capital of France?" --expect Paris
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from openai import DefaultHttpxClient, OpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion

Json = dict[str, Any]


def complete(client: OpenAI, request: Json, streamed: bool) -> ChatCompletion:
    """The client itself puts the chunks of a stream together."""
    arguments: Json = {
        "model": client.models.list().data[0].id,
        "messages": request["messages"],
        "extra_body": request,
    }
    if not streamed:
        whole: ChatCompletion = client.chat.completions.create(**arguments)
        return whole
    state: ChatCompletionStreamState[None] = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**arguments, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def comparable(message: Json, finish_reason: str) -> Json:
    """A reply without what may differ: the ids of tool calls and the spacing of their arguments."""
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return {
        "role": message["role"],
        "content": message.get("content") or "",
        "reasoning": message.get("reasoning_content") or "",
        "calls": [(call["name"], json.dumps(json.loads(call["arguments"]))) for call in calls],
        "finish_reason": finish_reason,
    }


def accepted_drafts(completion: ChatCompletion) -> int:
    details = completion.usage.completion_tokens_details if completion.usage else None
    return (details.accepted_prediction_tokens or 0) if details else 0


def read_chats(path: Path) -> list[Json]:
    return list(json.loads(path.read_text(encoding="utf-8")))


def check_chats(client: OpenAI, path: Path) -> list[str]:
    chats = read_chats(path)
    problems = []
    for streamed in (False, True):
        way = "streamed" if streamed else "whole"
        accepted = 0
        for chat in chats:
            completion = complete(client, chat["request"], streamed)
            choice = completion.choices[0]
            got = comparable(choice.message.to_dict(), choice.finish_reason)
            expected = comparable(chat["message"], chat["finish_reason"])
            if got != expected:
                problems.append(f"{chat['name']}, {way}: expected {expected}, got {got}")
            accepted += accepted_drafts(completion)
        print(f"{len(chats)} chats, {way}: {accepted} drafts accepted")
        if accepted == 0:
            problems.append(f"no draft was accepted in the {way} chats")
    return problems


def check_answer(client: OpenAI, question: str, word: str) -> list[str]:
    request = {
        "messages": [{"role": "user", "content": question}],
        "temperature": 0,
        "max_tokens": 128,
    }
    answer = complete(client, request, streamed=True).choices[0].message.content or ""
    print(answer)
    return [] if word.lower() in answer.lower() else [f"expected {word!r} in {answer!r}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server's base URL, with or without /v1")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--chats", type=Path, help="requests with their expected replies")
    mode.add_argument("--ask", metavar="PROMPT", help="a question, answered greedily")
    parser.add_argument("--expect", metavar="WORD", help="what the answer to --ask must contain")
    parser.add_argument("--api-key", default="unused")
    arguments = parser.parse_args()
    if (arguments.ask is None) != (arguments.expect is None):
        parser.error("--ask and --expect go together")

    client = OpenAI(
        base_url=arguments.url.rstrip("/").removesuffix("/v1") + "/v1",
        api_key=arguments.api_key,
        max_retries=0,
        # A proxy named in the environment could not reach a local server.
        http_client=DefaultHttpxClient(trust_env=False),
    )
    if arguments.chats:
        problems = check_chats(client, arguments.chats)
    else:
        problems = check_answer(client, arguments.ask, arguments.expect)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
