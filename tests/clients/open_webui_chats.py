"""Starts Open WebUI against a qconv server with two models, and lists them, chats and asks about a document.

open_webui_chats.py target/debug/qconv ../shared/models/tiny-dense EMBEDDING_MODEL --open-webui PATH

The chat model is steered, as steering.py describes. The embedding model's weights can be random. Open WebUI runs in an
empty folder and in offline mode. Its page is used in headless Chromium, from PATH or QCONV_CHROMIUM.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import openai
from playwright.sync_api import APIRequestContext, APIResponse, Error, Page, expect, sync_playwright
from steering import KEY, bare_environment, known_chats, serve, steered_copy

CHAT_MODEL, EMBEDDING_MODEL = "chat", "embedder"
QUESTION = "What is the capital of France?"
DOCUMENTS = ["The ferry leaves at nine.", "The owner of this notebook is Ada.", "Bread needs flour, water and salt."]
PATIENCE_SECONDS = 300


@contextmanager
def open_webui(program: Path, home: Path, url: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {
        "OPENAI_API_BASE_URL": url,
        "OPENAI_API_KEY": KEY,
        "RAG_EMBEDDING_ENGINE": "openai",
        "RAG_OPENAI_API_BASE_URL": url,
        "RAG_OPENAI_API_KEY": KEY,
        "RAG_EMBEDDING_MODEL": EMBEDDING_MODEL,
        "DEFAULT_MODELS": CHAT_MODEL,
        "DATA_DIR": str(home),
        "ENABLE_OLLAMA_API": "false",
        "ENABLE_RETRIEVAL_QUERY_GENERATION": "false",
        "OFFLINE_MODE": "true",
        "WEBUI_AUTH": "false",
        "GLOBAL_LOG_LEVEL": "WARNING",
    }
    command = [str(program.absolute()), "serve", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, env=bare_environment(home) | environment, cwd=home) as process:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def parsed(response: APIResponse) -> Any:
    assert response.ok, response.text()
    return response.json()


def sign_in(backend: APIRequestContext) -> None:
    """Waits for the backend to start. Its cookie then signs in the later requests."""
    end = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            parsed(backend.post("/api/v1/auths/signin", data={"email": "", "password": ""}))
            return
        except Error:
            if time.monotonic() > end:
                raise
            time.sleep(1)


def streamed(backend: APIRequestContext, question: str, **fields: object) -> dict[str, str]:
    request = {"model": CHAT_MODEL, "messages": [{"role": "user", "content": question}], "stream": True, **fields}
    response = backend.post("/api/chat/completions", data=request)
    assert response.ok, response.text()
    chunks = [json.loads(line[6:]) for line in response.text().splitlines() if line.startswith("data: {")]
    deltas = [choice["delta"] for chunk in chunks for choice in chunk.get("choices", [])]
    assert len(deltas) > 2, response.text()
    return {name: "".join(delta.get(name) or "" for delta in deltas) for name in ("reasoning_content", "content")}


def check_models(backend: APIRequestContext) -> None:
    listed = {model["id"] for model in parsed(backend.get("/api/models"))["data"]}
    assert {CHAT_MODEL, EMBEDDING_MODEL} <= listed, listed


def check_chat(backend: APIRequestContext, expected: dict[str, str]) -> None:
    message = streamed(backend, QUESTION)
    assert message.items() <= expected.items(), message


def upload(backend: APIRequestContext, text: str) -> str:
    file = {"name": "note.txt", "mimeType": "text/plain", "buffer": text.encode()}
    response = backend.post("/api/v1/files/?process_in_background=false", multipart={"file": file})
    return str(parsed(response)["id"])


def check_documents(backend: APIRequestContext, url: str, expected: dict[str, str]) -> None:
    files = [upload(backend, text) for text in DOCUMENTS]
    question = "Who is the owner of this notebook?"
    query = {"collection_names": [f"file-{file}" for file in files], "query": question, "k": len(files)}
    found = parsed(backend.post("/api/v1/retrieval/query/collection", data=query))
    scores = dict(zip(found["documents"][0], found["distances"][0], strict=True))

    reply = openai.OpenAI(base_url=url, api_key=KEY).embeddings.create(
        model=EMBEDDING_MODEL, input=[question, *DOCUMENTS]
    )
    asked, *stored = (np.array(item.embedding) for item in reply.data)
    # Open WebUI maps a cosine onto the range from 0 to 1.
    np.testing.assert_allclose([scores[text] for text in DOCUMENTS], (1 + stored @ asked) / 2, atol=1e-4)

    # The model is steered to this reply only by the document's text.
    message = streamed(backend, question, files=[{"type": "file", "id": files[1]}])
    assert message["content"] == expected["content"], message


def check_page(page: Page, expected: dict[str, str]) -> None:
    page.goto("/")
    page.get_by_role("button", name="Okay, Let's Go!").click()
    page.locator("#chat-input").fill(QUESTION)
    page.keyboard.press("Enter")
    expect(page.locator("#response-content-container")).to_contain_text(
        expected["content"], timeout=PATIENCE_SECONDS * 1000
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("qconv", type=Path, help="the binary")
    parser.add_argument("model", type=Path, help="a tiny model with its expected chats")
    parser.add_argument("embedding_model", type=Path)
    parser.add_argument("--open-webui", type=Path, required=True, metavar="PATH", help="the program of open-webui")
    parser.add_argument("--screenshot", type=Path)
    arguments = parser.parse_args()
    chats = known_chats(arguments.model)
    prompts = {DOCUMENTS[1]: chats["multi_turn"]["prompt"], QUESTION: chats["plain"]["prompt"]}

    with tempfile.TemporaryDirectory() as temporary, sync_playwright() as playwright:
        home = Path(temporary)
        models = [steered_copy(arguments.model, home / "model", prompts), arguments.embedding_model]
        with (
            serve(arguments.qconv, home, *models, "--name", CHAT_MODEL, "--name", EMBEDDING_MODEL) as url,
            open_webui(arguments.open_webui, home, url) as site,
        ):
            backend = playwright.request.new_context(base_url=site, timeout=PATIENCE_SECONDS * 1000)
            sign_in(backend)
            check_models(backend)
            check_chat(backend, chats["plain"]["message"])
            check_documents(backend, url, chats["multi_turn"]["message"])
            chromium = os.environ.get("QCONV_CHROMIUM") or shutil.which("chromium")
            page = playwright.chromium.launch(executable_path=chromium).new_page(base_url=site)
            page.set_default_timeout(PATIENCE_SECONDS * 1000)
            check_page(page, chats["plain"]["message"])
            if arguments.screenshot:
                page.screenshot(path=arguments.screenshot)
    print("ok")


if __name__ == "__main__":
    main()
