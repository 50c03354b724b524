"""Requests to a server that `serving.py` started."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from serving import Server

PATIENCE_SECONDS = 900


@contextmanager
def send(server: Server, route: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
    """Leaving before the response has been read hangs up."""
    with closing(HTTPConnection(urlsplit(server.url).netloc, timeout=PATIENCE_SECONDS)) as connection:
        connection.request("GET" if body is None else "POST", route, body, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            yield response


def ask(server: Server, route: str, request: dict[str, Any]) -> Any:
    with send(server, route, json.dumps(request).encode()) as response:
        if response.status != 200:
            raise SystemExit(f"{route} answered {response.status}: {response.read().decode()}")
        return json.load(response)
