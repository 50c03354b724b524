"""Scores three small tasks with lm-evaluation-harness, through a qconv server and with its own `hf` backend.

lm_eval_scores.py target/debug/qconv CHECKPOINT --lm-eval PATH

The two must agree on every sample. PATH is the `lm_eval` of an environment with `lm-eval[api,hf]`, and runs offline.

Take a checkpoint such as SmolLM2-135M-Instruct, whose head has a row for each token and no more. qconv gives padding
rows no probability and transformers does, which over a long text adds up to more than the tolerance.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from steering import KEY, bare_environment, serve

# In nats for each sample, with both sides in f32. It is the limit for one logit, though a sample sums many.
TOLERANCE = 1e-3
# Shorter than the longest text, so that it takes several windows.
WINDOW = 64

CHOICES = [
    {"text": "The capital of France is", "options": ["Paris", "Oslo", "a river in Spain"], "answer": 0},
    {"text": "Hello! How can I", "options": ["swim", "help you today?", "help"], "answer": 1},
    {"text": "Water freezes when it is", "options": ["hot", "loud", "cold"], "answer": 2},
    {"text": "Hello in Chinese is", "options": ["你好 👋", "bonjour", "こんにちは"], "answer": 0},
    # The harness drops the last entry, so a stop token that follows the prompt must have one too.
    {"text": "<|im_start|>assistant\nAhoy there! Welcome", "options": ["aboard.", "home.", "back"], "answer": 0},
]
TEXTS = [
    {"text": "The river leaves the hills and crosses a plain. At the sea its fresh water mixes with the tide. " * 6},
    {"text": "def add(a, b):\n    return a + b\n\nprint(add(2, 3))  # 五 🌍\n"},
]
OPENINGS = [
    {"text": "The capital of France is", "answer": "Paris"},
    {"text": "The days of the week are Monday,", "answer": "Tuesday"},
    {"text": "Once upon a time there", "answer": "was"},
]
TASKS: dict[str, tuple[list[Any], dict[str, Any]]] = {
    "choices": (CHOICES, {"output_type": "multiple_choice", "doc_to_choice": "options"}),
    "perplexity": (TEXTS, {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}),
    "answers": (
        OPENINGS,
        {
            "output_type": "generate_until",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 16, "do_sample": False},
        },
    ),
}


def write_tasks(folder: Path) -> None:
    for name, (rows, settings) in TASKS.items():
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        task = {"task": name, "doc_to_text": "text", "doc_to_target": "answer"} | source | settings
        (folder / f"{name}.yaml").write_text(json.dumps(task), encoding="utf-8")


def evaluate(program: Path, home: Path, backend: str, settings: str, tasks: list[str], *options: str) -> dict[str, Any]:
    """Gives the model's responses to the samples of each task."""
    output = Path(tempfile.mkdtemp(dir=home))
    files = ",".join(str(home / f"{task}.yaml") for task in tasks)
    command = [program, "--model", backend, "--model_args", settings, "--tasks", files, "--device", "cpu", *options]
    environment = {"OPENAI_API_KEY": KEY, "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "TQDM_DISABLE": "1"}
    subprocess.run(
        [*command, "--log_samples", "--output_path", output], env=bare_environment(home) | environment, check=True
    )
    responses = {}
    for task in tasks:
        lines = next(output.rglob(f"samples_{task}_*.jsonl")).read_text(encoding="utf-8").splitlines()
        responses[task] = [response for line in lines for response in json.loads(line)["filtered_resps"]]
    return responses


def compare(name: str, ours: list[Any], theirs: list[Any]) -> None:
    difference = np.abs(np.array(ours, float) - np.array(theirs, float)).max()
    print(f"{name}: {len(ours)} log-likelihoods differ by at most {difference:.1e}")
    assert difference < TOLERANCE, (ours, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("qconv", type=Path, help="the binary")
    parser.add_argument("model", type=Path, help="a checkpoint that transformers loads")
    parser.add_argument("--lm-eval", type=Path, required=True, metavar="PATH")
    arguments = parser.parse_args()
    model = arguments.model.resolve()

    with tempfile.TemporaryDirectory() as temporary:
        home = Path(temporary)
        write_tasks(home)
        harness = (arguments.lm_eval, home)
        with serve(arguments.qconv, home, model, "--kv-cache", "f32", "--reasoning", "off") as url:
            # The API backend keeps two tokens of its length in reserve.
            api = f"model=qconv,base_url={url}/completions,tokenizer={model},max_length={WINDOW + 2},num_concurrent=2"
            ours = evaluate(*harness, "local-completions", api, list(TASKS), "--batch_size", "4")
            api = f"model=qconv,base_url={url}/chat/completions"
            our_chats = evaluate(*harness, "local-chat-completions", api, ["answers"], "--apply_chat_template")
        # Over a large vocabulary, torch's f32 softmax is too high by about 2e-5 for each token.
        local = f"pretrained={model},dtype=float32,softmax_dtype=float64,max_length={WINDOW},enable_thinking=False"
        theirs = evaluate(*harness, "hf", local, list(TASKS))
        their_chats = evaluate(*harness, "hf", local, ["answers"], "--apply_chat_template")

    (our_scores, our_greedy), (their_scores, their_greedy) = (
        zip(*side["choices"], strict=True) for side in (ours, theirs)
    )
    compare("choices", list(our_scores), list(their_scores))
    compare("perplexity", ours["perplexity"], theirs["perplexity"])
    for name, our_side, their_side in [
        ("greedy choices", our_greedy, their_greedy),
        ("completions", ours["answers"], theirs["answers"]),
        ("chats", our_chats["answers"], their_chats["answers"]),
    ]:
        print(f"{name}: {our_side}")
        assert all(our_side) and our_side == their_side, their_side


if __name__ == "__main__":
    main()
