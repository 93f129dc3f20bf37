"""FLAN-T5, whose residual stream overflows fp16, converted by `optimize --precision fp16`."""

import numpy as np
import onnxruntime
import pytest
import torch

NAME = "google/flan-t5-small"
MEASURED = ["Translate to German: The house is wonderful.", "What is the capital of France?"]
UNSEEN = "Translate to French: My brother reads a book in the garden."
MOST_TOKENS = 12


class Logits(torch.nn.Module):
    def __init__(self, t5):
        super().__init__()
        self.t5 = t5

    def forward(self, prompt, reply):
        masks = {"attention_mask": prompt >= 0, "decoder_attention_mask": reply >= 0}
        return self.t5(prompt, decoder_input_ids=reply, use_cache=False, **masks).logits


def load():
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    try:
        t5 = T5ForConditionalGeneration.from_pretrained(NAME, attn_implementation="eager")
        return Logits(t5).eval(), AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")


def generate(path, prompts):
    """The inputs of each prompt's last greedy step."""
    session, steps = onnxruntime.InferenceSession(path), []
    for prompt in prompts:
        inputs = {"prompt": prompt, "reply": np.zeros((1, 1), np.int64)}
        for _ in range(MOST_TOKENS):
            token = session.run(None, inputs)[0][:, -1:].argmax(-1)
            inputs["reply"] = np.hstack([inputs["reply"], token])
        steps.append(inputs)
    return steps


@pytest.mark.filterwarnings("ignore")
def test_the_converted_file_gives_the_tokens_of_fp32(opfuse, tmp_path):
    model, tokenizer = load()
    prompts = [np.array([tokenizer.encode(text)]) for text in [*MEASURED, UNSEEN]]
    source, half, samples = tmp_path / "t5.onnx", tmp_path / "half.onnx", tmp_path / "samples"
    torch.onnx.export(
        model,
        (torch.from_numpy(prompts[0]), torch.zeros(1, 3, dtype=torch.int64)),
        source,
        input_names=["prompt", "reply"],
        dynamic_axes={"prompt": {1: "prompt_length"}, "reply": {1: "reply_length"}},
        dynamo=False,
    )
    expected = generate(source, prompts)
    samples.mkdir()
    for number, inputs in enumerate(expected[: len(MEASURED)]):
        np.savez(samples / f"{number}.npz", **inputs)

    flags = "--precision", "fp16", "--samples", samples
    report = opfuse.json("optimize", source, "-o", half, *flags)["conversion"]
    assert "overflow" in {node["cause"] for node in report["kept_fp32"]}
    assert half.stat().st_size < 0.6 * source.stat().st_size
    for actual, wanted in zip(generate(half, prompts), expected, strict=True):
        np.testing.assert_array_equal(actual["reply"], wanted["reply"])
    # ONNX Runtime computes much in fp32 on the CPU, where an unfused run rounds every value.
    inputs = expected[-1]
    (logits,) = opfuse.run(half, inputs, "--device", "cpu", "--no-fuse").values()
    np.testing.assert_array_equal(logits.argmax(-1)[:, :-1], inputs["reply"][:, 1:])
    for path in (source, half):
        path.unlink()  # pytest keeps the folders of its last runs.
