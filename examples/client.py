"""Talks to `qconv serve` with OpenAI's package: a streamed answer, a tool call, and JSON that fits a schema.

Usage: pip install openai && python client.py [URL]
"""

import json
import os
import sys

from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolParam

# The server has one model, and takes any name for it.
MODEL = "qconv"
WEATHER: ChatCompletionToolParam = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def ask(question: str) -> list[ChatCompletionMessageParam]:
    return [{"role": "user", "content": question}]


def stream_an_answer(client: OpenAI) -> None:
    messages = ask("What is the capital of France?")
    for chunk in client.chat.completions.create(model=MODEL, messages=messages, temperature=0, stream=True):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


def call_a_tool(client: OpenAI) -> None:
    """`required` holds even a small model to a valid call."""
    reply = client.chat.completions.create(
        model=MODEL,
        messages=ask("What is the weather in Paris?"),
        tools=[WEATHER],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=2000,
        extra_body={"thinking_budget": 200},
    )
    for call in reply.choices[0].message.tool_calls or []:
        if call.type == "function":
            print(call.function.name, call.function.arguments)


def get_json(client: OpenAI) -> None:
    schema: dict[str, object] = {
        "type": "object",
        "properties": {"in_europe": {"type": "boolean"}},
        "required": ["in_europe"],
        "additionalProperties": False,
    }
    reply = client.chat.completions.create(
        model=MODEL,
        messages=ask('Is Paris in Europe? Answer as {"in_europe": true or false}.'),
        response_format={"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}},
        reasoning_effort="none",
        temperature=0,
    )
    print("in Europe:", json.loads(reply.choices[0].message.content or "")["in_europe"])


def main() -> None:
    url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080/v1"
    client = OpenAI(base_url=url, api_key=os.environ.get("QCONV_API_KEY", "unused"))
    stream_an_answer(client)
    call_a_tool(client)
    get_json(client)


if __name__ == "__main__":
    main()
