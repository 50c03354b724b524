"""Saves a small random model laid out as Qwen3-Embedding-8B is, and the vectors that sentence-transformers gives.

Usage: sentence_embeddings.py TOKENIZER_JSON FOLDER
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer, processors
from transformers import Qwen3Config, Qwen3Model

END = "<|endoftext|>"
QUERY = "Instruct: Given a web search query, retrieve relevant passages that answer the query\nQuery:"
SHORT_DIMENSIONS = 48
TEXTS = [
    "The cat sat on the mat.",
    "a",
    "",
    QUERY + "What is the capital of China?",
    "中国的首都是北京。 Grüße aus Köln, привет, नमस्ते 🙂",
    "<|im_start|>user\nWhat is this?<|im_end|>\n",
    f"It ends in the appended token{END}",
    "  Spaces\tand lines\r\n\r\nstay.  \n",
    " ".join(f"Line {number} of a long report holds the value {number * 37 % 101}." for number in range(60)),
]


def write(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


def save_tokenizer(source: Path, folder: Path) -> Tokenizer:
    """As in the real repositories, the appended token is not the one that the tokenizer's config calls its end."""
    tokenizer = Tokenizer.from_file(str(source))
    appending = processors.TemplateProcessing(f"$A {END}", f"$A $B {END}", [(END, tokenizer.token_to_id(END))])
    tokenizer.post_processor = processors.Sequence([tokenizer.post_processor, appending])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": False, "eos_token": "<|im_end|>", "pad_token": END}
    write(folder / "tokenizer_config.json", config)
    return tokenizer


def save_weights(tokenizer: Tokenizer, folder: Path) -> None:
    """The class has no output head, and its tensors' names no `model.` before them."""
    config = Qwen3Config(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=4096,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=False,
        eos_token_id=tokenizer.token_to_id("<|im_end|>"),
    )
    model = Qwen3Model(config)
    # As initialized, norms are constant and attention is flat, which would hide most mistakes.
    for parameter in model.parameters():
        parameter.add_((0.3 if parameter.dim() == 1 else 0.05) * torch.randn_like(parameter))
    model.to(torch.bfloat16).save_pretrained(folder)


def save_modules(folder: Path) -> None:
    """In the spelling of sentence-transformers 4, with which the real ones were saved."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(paths.items())
    ]
    write(folder / "modules.json", modules)
    others = ["cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"]
    switches = {f"pooling_mode_{mode}": mode == "lasttoken" for mode in [*others, "lasttoken"]}
    write(folder / "1_Pooling/config.json", {"word_embedding_dimension": 256, **switches, "include_prompt": True})
    prompts = {"prompts": {"query": QUERY, "document": ""}, "default_prompt_name": None, "similarity_fn_name": "cosine"}
    write(folder / "config_sentence_transformers.json", prompts)


def record(folder: Path) -> None:
    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    cases = [
        {
            "text": text,
            "tokens": model.preprocess([text])["input_ids"][0].tolist(),
            "vector": model.encode(text).tolist(),
            "short": model.encode(text, truncate_dim=SHORT_DIMENSIONS, normalize_embeddings=True).tolist(),
        }
        for text in TEXTS
    ]
    write(folder / "expected.json", cases)
    # The installed version spells the same modules in its own way.
    model.save(str(folder / "saved-again"), create_model_card=False)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(1)
    destination = Path(sys.argv[2])
    destination.mkdir(parents=True, exist_ok=True)
    save_weights(save_tokenizer(Path(sys.argv[1]), destination), destination)
    save_modules(destination)
    record(destination)
