"""Saves the same records as JSON Lines and, with pyarrow, as Parquet in several ways: `parquet_files.py FOLDER`."""

import datetime
import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

folder = Path(sys.argv[1])


def chat(number):
    arguments = {"city": "Zürich"} if number % 2 else {"days": number, "exact": True, "scale": 0.5}
    call = {"type": "function", "function": {"name": "look_up", "arguments": arguments}}
    messages = [
        {"role": "user", "content": f"What is number {number}? 海"},
        {"role": "assistant", "content": None, "reasoning_content": "I will ask.", "tool_calls": [call]},
        {"role": "tool", "content": str(number)},
        {"role": "assistant", "content": f"It is {number}.", "tool_calls": []},
    ]
    return {"messages": messages, "tools": json.dumps([{"name": "look_up", "parameters": {}}])}


def sharegpt(number):
    return {"conversations": [{"from": "human", "value": f"Say {number}."}, {"from": "gpt", "value": f"{number}!"}]}


SHAPES = {
    "text": lambda number: {"text": f'Line {number} of the "text" 🌊\n' * (number % 4)},
    "messages": chat,
    "sharegpt": sharegpt,
    "alpaca": lambda number: {"instruction": "Double it.", "input": str(number), "output": 2 * number, "history": []},
}
WAYS = {
    "snappy": {},
    "zstd": {"compression": "zstd", "row_group_size": 7, "write_page_index": True, "write_page_checksum": True},
    "gzip": {"compression": "gzip", "data_page_version": "2.0", "use_compliant_nested_type": False},
    "none": {"compression": "none", "use_dictionary": False},
    "brotli": {"compression": "brotli"},
}

for shape, make in SHAPES.items():
    # So few that all are tokenized. Of more, the share depends on the size of their JSON.
    records = [make(number) for number in range(16)]
    (folder / f"{shape}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    others = {"image": b"\xff\xd8", "seen": datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)}
    table = pa.Table.from_pylist([record | others for record in records])
    for way, options in WAYS.items():
        pq.write_table(table, folder / f"{shape}-{way}.parquet", **options)
pq.write_table(pa.table({"title": ["a"], "body": ["b"]}), folder / "unknown.parquet")
pq.write_table(pa.table({"prompt": ["a", "b"], "completion": ["c", None]}), folder / "gap.parquet")
