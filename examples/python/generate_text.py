"""Continues a prompt with a decoder as Optimum exports it. The cache stays on the device.

Usage: generate_text.py MODEL.onnx TOKENIZER.json PROMPT [TOKENS]
"""

import sys
from collections.abc import Iterator

import numpy as np
from tokenizers import Tokenizer

import opfuse


def generate(engine: opfuse.Engine, prompt: list[int], count: int) -> Iterator[int]:
    """The likeliest token each time."""
    engine.reset_state()
    ids, past = prompt, 0
    for _ in range(count):
        total = past + len(ids)
        inputs = {
            "input_ids": np.array([ids], np.int64),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(past, total, dtype=np.int64)[None],
        }
        ids, past = [int(engine.run(inputs)["logits"][0, -1].argmax())], total
        yield ids[0]


if __name__ == "__main__":
    model, vocabulary, text, *rest = sys.argv[1:]
    tokenizer = Tokenizer.from_file(vocabulary)
    engine = opfuse.compile(model, state=True)
    tokens = generate(engine, tokenizer.encode(text).ids, int(rest[0]) if rest else 20)
    print(text + tokenizer.decode(list(tokens)))
