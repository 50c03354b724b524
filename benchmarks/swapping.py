"""Keeps a server with room for one of its two models busy with both, and fails unless every reply is sound.

swapping.py target/release/qconv A B --max-loaded 1

Flags that this script does not know go to `qconv serve`. Clients use all four dialects, streamed and whole, and some
hang up. A seeded request must get the same reply after every load as it did at the start. It needs Linux.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from itertools import accumulate, product
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit

from calls import send
from heap import anonymous_mib
from load import ALLOWED_GROWTH, CHAT, BrokenReplyError, chat, text
from serving import Server, status_mib

COMPLETIONS, RESPONSES, MESSAGES = "/v1/completions", "/v1/responses", "/v1/messages"
ROUTES = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]
LAST_EVENTS = ["[DONE]", "response.completed", "response.incomplete", "message_stop"]
NAMES = ["first", "second"]
KNOWN_SEEDS = range(4)
# A shorter run ends before the caches and the allocator have settled.
LEAST_MINUTES_FOR_FLATNESS = 4


class Question(NamedTuple):
    model: str
    route: str
    seed: int

    def body(self, **fields: Any) -> bytes:
        chance = random.Random(self.seed)
        prompts = {
            COMPLETIONS: {"prompt": text(chance), "max_tokens": 24},
            RESPONSES: {"input": text(chance), "max_output_tokens": 24},
        }
        settings = {"model": self.model, "seed": self.seed, "temperature": 1, "enable_thinking": False}
        return json.dumps(prompts.get(self.route, chat(chance)) | settings | fields).encode()


class Sample(NamedTuple):
    resident_mib: float
    anonymous_mib: int
    threads: int
    files: int
    children: int


@dataclass
class Tally:
    statuses: Counter[int] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)
    longest_seconds: float = 0


def text_of(route: str, value: Any) -> str:
    """The text in a whole reply, or in one event of a stream."""
    if route == COMPLETIONS:
        return "".join(choice["text"] for choice in value["choices"])
    if route == CHAT:
        return "".join(choice.get("message", choice.get("delta")).get("content") or "" for choice in value["choices"])
    if value.get("type") == "response.output_text.delta":
        return str(value["delta"])
    if route == RESPONSES:
        parts = [part for item in value.get("output", []) for part in item.get("content", [])]
    else:
        parts = value.get("content", [value.get("delta", {})])
    return "".join(part.get("text", "") for part in parts)


def events_of(body: bytes) -> list[Any]:
    payloads = [line.removeprefix(b"data: ") for line in body.splitlines() if line.startswith(b"data: ")]
    events = [{"type": "[DONE]", "choices": []} if data == b"[DONE]" else json.loads(data) for data in payloads]
    if not events or events[-1].get("type") not in LAST_EVENTS or any("error" in event for event in events):
        raise BrokenReplyError(body[-300:])
    return events


def answer(server: Server, question: Question, stream: bool, tally: Tally) -> str:
    began = time.monotonic()
    with send(server, question.route, question.body(stream=stream)) as response:
        tally.statuses[response.status] += 1
        body = response.read()
    tally.longest_seconds = max(tally.longest_seconds, time.monotonic() - began)
    if response.status != 200:
        raise BrokenReplyError(response.status, body[-300:])
    return "".join(text_of(question.route, value) for value in (events_of(body) if stream else [json.loads(body)]))


def hang_up(server: Server, question: Question, chance: random.Random) -> None:
    """At any stage: in the queue, during a load, or in the middle of the reply."""
    endless = {"max_output_tokens" if question.route == RESPONSES else "max_tokens": 2000, "ignore_eos": True}
    with closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:
        body = question.body(stream=chance.random() < 0.5, **endless)
        connection.request("POST", question.route, body, {"Content-Type": "application/json"})
        time.sleep(chance.expovariate(2))


def client(server: Server, seed: int, known: dict[Question, str], end: float) -> Tally:
    chance, tally = random.Random(seed), Tally()
    while time.monotonic() < end and anonymous_mib(server.pid) > 0:
        question = chance.choice(list(known))
        outcome = chance.choices(["repeated", "new", "hung up"], [5, 4, 1])[0]
        if outcome == "new":
            question = question._replace(seed=chance.randrange(len(KNOWN_SEEDS), 2**31))
        try:
            if outcome == "hung up":
                hang_up(server, question, chance)
            elif (reply := answer(server, question, chance.random() < 0.5, tally)) != known.get(question, reply):
                outcome = "changed"
                print(f"{question}: {reply!r} in place of {known[question]!r}", flush=True)
        except (BrokenReplyError, HTTPException, OSError, ValueError, LookupError) as error:
            outcome = "broken"
            print(f"{question}: {error!r}", flush=True)
        tally.outcomes[outcome] += 1
    return tally


def sample(pid: int) -> Sample:
    """Memory includes what the children do not share."""
    process = Path(f"/proc/{pid}")
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, check=False).stdout.split()
    of_children = sum(anonymous_mib(int(child)) for child in children)
    threads, files = (len(list((process / folder).iterdir())) for folder in ("task", "fd"))
    return Sample(
        status_mib(pid, "VmRSS") + of_children, anonymous_mib(pid) + of_children, threads, files, len(children)
    )


def watch(pid: int, end: float) -> list[list[Sample]]:
    """The samples of each minute, until the end or the server's."""
    minutes: dict[int, list[Sample]] = {}
    began = time.monotonic()
    with suppress(OSError, StopIteration):
        while (now := time.monotonic()) < end:
            latest = sample(pid)
            minutes.setdefault(int(now - began) // 60, []).append(latest)
            time.sleep(0.25)
    return list(minutes.values())


@contextmanager
def serve_logging(qconv: Path, arguments: list[str], log: IO[bytes]) -> Iterator[Server]:
    command = [str(qconv.resolve()), "serve", *arguments, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
        try:
            if not (process.stdout and (greeting := process.stdout.readline())):
                raise SystemExit(f"the server did not start; see {log.name}")
            yield Server(json.loads(greeting)["url"], process.pid, start_seconds=0)
        finally:
            process.kill()


def print_minutes(minutes: list[list[Sample]]) -> None:
    print("| Minute | Resident MiB | Anonymous MiB | Threads | Open files | Children | (median / most)")
    for number, samples in enumerate(minutes, 1):
        cells = [f"{statistics.median(column):.0f} / {max(column):.0f}" for column in zip(*samples, strict=True)]
        print("|", " | ".join([str(number), *cells]), "|")


def is_flat(minutes: list[list[Sample]]) -> bool:
    """By peaks, since the median jumps between the two models' sizes."""
    peaks = [max(sample.anonymous_mib for sample in samples) for samples in minutes]
    half = len(peaks) // 2
    return max(peaks[half:]) <= (1 + ALLOWED_GROWTH) * max(peaks[:half])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("qconv", type=Path)
    parser.add_argument("models", nargs=2, metavar="MODEL")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--log", type=Path, help="where to write the server's log [default: a temporary file]")
    arguments, flags = parser.parse_known_args()
    arguments.log = arguments.log or Path(tempfile.mkdtemp(), "serve.log")
    names = [f"--name={name}" for name in NAMES]

    with (
        arguments.log.open("wb") as log,
        serve_logging(arguments.qconv, [*arguments.models, *names, *flags], log) as server,
    ):
        questions = [Question(*parts) for parts in product(NAMES, ROUTES, KNOWN_SEEDS)]
        known = {question: answer(server, question, False, Tally()) for question in questions}
        end = time.monotonic() + arguments.seconds
        with ThreadPoolExecutor(arguments.clients) as pool:
            clients = [pool.submit(client, server, seed, known, end) for seed in range(arguments.clients)]
            minutes = watch(server.pid, end)
        with send(server, "/metrics") as response:
            metrics = response.read().decode()

    tallies = [done.result() for done in clients]
    statuses = sum((tally.statuses for tally in tallies), Counter[int]())
    outcomes = sum((tally.outcomes for tally in tallies), Counter[str]())
    logged = re.findall(rf"\b(loaded|unloaded) `?(?:{'|'.join(NAMES)})\b", arguments.log.read_text(errors="replace"))
    at_once = max(accumulate(1 if word == "loaded" else -1 for word in logged), default=0)
    replies = [[reply for question, reply in known.items() if question.model == name] for name in NAMES]

    print("requests:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    print("statuses:", ", ".join(f"{count} of {status}" for status, count in statuses.most_common()))
    print(f"loads: {logged.count('loaded')}, by the log in {arguments.log}")
    print(f"longest wait for a whole reply: {max(tally.longest_seconds for tally in tallies):.1f} s")
    print_minutes(minutes)
    checks = {
        "every reply was sound": not outcomes["broken"],
        "every seeded reply stayed the same": outcomes["repeated"] > 0 and not outcomes["changed"],
        "the two models' replies differ": replies[0] != replies[1],
        "the server counted no 5xx": 'status="200"' in metrics and 'status="5' not in metrics,
        "the models were loaded again, one at a time": logged.count("loaded") > len(NAMES) + 1 and at_once == 1,
    }
    if len(minutes) >= LEAST_MINUTES_FOR_FLATNESS:
        checks["memory in the second half is flat"] = is_flat(minutes)
    for name, holds in checks.items():
        print("ok    " if holds else "FAILED", name)
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
