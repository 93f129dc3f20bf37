"""Token by token with an fp16 decoder from Optimum or ONNX Runtime GenAI, such as SmolLM2.

A time is the wall time of one token from Python, on GPU tensors, until its logits are ready. It
needs the package `opfuse`.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
from torch import Tensor

import opfuse
from results import Json
from traffic import TOLERANCE, summary

PROMPT, LONGEST, LONGEST_PLAIN = 32, 2048, 160


def fixed_size(port: opfuse.Port, axis: int) -> int:
    size = port.shape and port.shape[axis]
    if not isinstance(size, int):
        raise ValueError(f"{port.name} has no fixed size on axis {axis}")
    return size


class Decoder:
    """Feeds seeded tokens. Its tensors are made ahead, so that a token's time is the engine's."""

    def __init__(self, model: opfuse.Model) -> None:
        self.vocabulary = fixed_size(model.outputs[0], -1)
        self.ids = torch.randint(
            self.vocabulary, (1, LONGEST), generator=torch.manual_seed(0)
        ).cuda()
        self.mask, self.positions = torch.ones_like(self.ids), torch.arange(LONGEST)[None].cuda()
        self.names = {port.name for port in model.inputs}
        self.caches = [port for port in model.inputs if port.name.startswith("past_key_values")]

    def inputs(self, past: int, total: int) -> dict[str, Tensor]:
        tensors = {
            "input_ids": self.ids[:, past:total].clone(),
            "attention_mask": self.mask[:, :total],
            "position_ids": self.positions[:, past:total].clone(),
        }
        return {name: x for name, x in tensors.items() if name in self.names}

    def cache(self, prefix: str, length: int) -> dict[str, Tensor]:
        return {
            port.name.replace("past_key_values", prefix): self.empty(
                1, fixed_size(port, 1), length, fixed_size(port, 3)
            )
            for port in self.caches
        }

    @staticmethod
    def empty(*shape: int) -> Tensor:
        return torch.full(shape, torch.nan, dtype=torch.float16, device="cuda")

    def generate(
        self, engine: opfuse.Engine, longest: int, has_state: bool
    ) -> tuple[list[float], Tensor]:
        """The milliseconds of each token after the prompt, and the last logits."""
        times, past = [], 0
        cache = {} if has_state else self.cache("past_key_values", 0)
        for total in range(PROMPT, longest + 1):
            logits = self.empty(1, total - past, self.vocabulary)
            grown = {} if has_state else self.cache("present", total)
            inputs, outputs = self.inputs(past, total) | cache, {"logits": logits} | grown
            torch.cuda.synchronize()
            began = time.perf_counter()
            engine.run_into(inputs, outputs)
            torch.cuda.synchronize()
            times.append((time.perf_counter() - began) * 1e3)
            cache, past = dict(zip(cache, grown.values(), strict=True)), total
        return times[1:], logits[0, -1].float()

    def error(self, exact: opfuse.Engine, logits: Tensor, length: int) -> float:
        """Against one run on all tokens, with a plan for that shape alone."""
        outputs = exact.run(self.inputs(0, length) | self.cache("past_key_values", 0))
        expected = torch.from_dlpack(outputs["logits"])[0, -1].float()
        return float((logits - expected).norm() / expected.norm())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--output", type=Path, help="also write the figures as JSON")
    args = parser.parse_args()
    model = opfuse.Model(args.model)
    decoder, exact = Decoder(model), opfuse.compile(model, device="cuda", exact_shapes=True)
    row: Json = {"device": exact.describe()["device"]}
    for name, longest in (("state", LONGEST), ("plain", LONGEST_PLAIN)):
        engine = opfuse.compile(model, device="cuda", state=name == "state")
        row[name] = {"longest": longest}
        for attempt in ("first_pass", "second_pass"):
            engine.reset_state()
            times, logits = decoder.generate(engine, longest, name == "state")
            row[name][attempt] = summary(times)
        row[name] |= {
            "short_cache": summary(times[: LONGEST_PLAIN - PROMPT]),
            "plans": engine.describe()["plans"],
            "error": decoder.error(exact, logits, longest),
        }
        print(name, row[name], flush=True)
    if args.output:
        args.output.write_text(json.dumps(row, indent=1) + "\n")
    return int(not all(row[name]["error"] <= TOLERANCE for name in ("state", "plain")))


if __name__ == "__main__":
    sys.exit(main())
