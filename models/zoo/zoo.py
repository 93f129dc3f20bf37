"""Real architectures with seeded random weights, and their export to ONNX."""

import argparse
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from torchvision import models as tv

VISION = ("resnet50", "mobilenet_v3_large", "convnext_tiny", "vit_b_16")
SEQ_LEN = {"bert_base": 128, "gpt2": 512, "llama_135m": 512}
NAMES = (*VISION, *SEQ_LEN, "whisper_tiny_encoder")
DECODE = "llama_135m_decode"
DECODERS = (DECODE, "llama_1b_decode")
LLAMAS = {
    "llama_135m": {
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "num_attention_heads": 9,
        "vocab_size": 49152,
        "intermediate_size": 1536,
        "num_key_value_heads": 3,
    },
    # Llama 3.2 1B's layers. A step reads one row of the vocabulary, so that is kept small.
    "llama_1b": {
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "vocab_size": 1000,
        "intermediate_size": 8192,
        "num_key_value_heads": 8,
    },
}
DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
TINY_VOCAB = 1000
# Last parameter of each residual branch, damped so that depth does not amplify rounding errors.
BRANCH_ENDS = (
    "bn3.weight",
    "block.2.1.weight",
    "block.3.1.weight",
    "layer_scale",
    "out_proj.weight",
    "mlp.3.weight",
    "output.dense.weight",
    "c_proj.weight",
    "o_proj.weight",
    "down_proj.weight",
)


class HiddenStates(nn.Module):
    """Gives a transformers model positional tensor inputs and one tensor output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return self.model(x, attention_mask=attention_mask).last_hidden_state


class DecodeStep(nn.Module):
    """One token of a Llama. Each layer's cache is [past, batch, 2, heads, size]: keys and values
    with the sequence outermost, so that a new row can be appended in place."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, positions: Tensor, caches: list[Tensor]) -> list[Tensor]:
        x = self.model.embed_tokens(ids)
        cos, sin = self.model.rotary_emb(x, positions)
        grown = []
        for layer, cache in zip(self.model.layers, caches, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                linear(normed).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
                for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            q, k = hf.models.llama.modeling_llama.apply_rotary_pos_emb(q, k, cos, sin)
            grown.append(torch.cat([cache, torch.stack([k, v], 1).permute(3, 0, 1, 2, 4)]))
            k, v = grown[-1].permute(2, 1, 3, 0, 4)
            heads = nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
            x = x + attention.o_proj(heads.transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return [self.model.norm(x), *grown]


def _architecture(name: str, tiny: bool) -> nn.Module:
    small = {
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "vocab_size": TINY_VOCAB,
    }
    match name:
        case "resnet50":
            return (
                tv.ResNet(tv.resnet.Bottleneck, [2, 1, 1, 1], 10, width_per_group=8)
                if tiny
                else tv.resnet50()
            )
        case "mobilenet_v3_large":
            return (
                tv.mobilenet_v3_large(width_mult=0.25, num_classes=10)
                if tiny
                else tv.mobilenet_v3_large()
            )
        case "convnext_tiny":
            stages = [tv.convnext.CNBlockConfig(16, 32, 1), tv.convnext.CNBlockConfig(32, None, 1)]
            return tv.ConvNeXt(stages, num_classes=10) if tiny else tv.convnext_tiny()
        case "vit_b_16":
            return (
                tv.VisionTransformer(64, 16, 2, 4, 64, 256, num_classes=10)
                if tiny
                else tv.vit_b_16()
            )
        case "bert_base":
            config = hf.BertConfig(**small, intermediate_size=256) if tiny else hf.BertConfig()
            return HiddenStates(hf.BertModel(config, add_pooling_layer=False))
        case "gpt2":
            config = hf.GPT2Config(
                **(small if tiny else {}), use_cache=False, bos_token_id=0, eos_token_id=0
            )
            return HiddenStates(hf.GPT2Model(config))
        case "llama_135m" | "llama_1b":
            sizes = (
                dict(small, intermediate_size=176, num_key_value_heads=2) if tiny else LLAMAS[name]
            )
            rope = {"rope_type": "default", "rope_theta": 1e5}
            config = hf.LlamaConfig(
                **sizes, rms_norm_eps=1e-5, rope_parameters=rope, use_cache=False
            )
            return HiddenStates(hf.LlamaModel(config))
        case "whisper_tiny_encoder":
            sizes = (
                {
                    "d_model": 64,
                    "encoder_layers": 2,
                    "encoder_attention_heads": 4,
                    "encoder_ffn_dim": 256,
                    "max_source_positions": 50,
                }
                if tiny
                else {}
            )
            return HiddenStates(
                hf.models.whisper.modeling_whisper.WhisperEncoder(hf.WhisperConfig(**sizes))
            )
    raise ValueError(f"unknown model {name!r}; choose from {', '.join(NAMES)}")


def _randomize(model: nn.Module) -> None:
    """Replaces the stock weights, whose zeros and ones would hide a dropped bias or scale."""
    for path, param in model.named_parameters():
        owner = model.get_submodule(path.rpartition(".")[0])
        if path.endswith("bias"):
            param.normal_(0, 0.1)
        elif param.dim() == 1 or path.endswith("layer_scale"):
            param.uniform_(0.75, 1.25)
        elif isinstance(owner, nn.Embedding):
            param.normal_()
        else:
            fan_in = param.shape[0] if isinstance(owner, hf.Conv1D) else param[0].numel()
            param.normal_(0, fan_in**-0.5)
        if path.endswith(BRANCH_ENDS):
            param.mul_(0.25)


def _calibrate_batch_norms(model: nn.Module, images: Tensor) -> None:
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            module.train()
    model(images)


def build(name: str, tiny: bool = False) -> nn.Module:
    """Returns the fp32 CPU model in eval mode, with the same weights on every call."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model = _architecture(name, tiny).eval().requires_grad_(False)
        torch.default_generator.manual_seed(0)
        _randomize(model)
        if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
            _calibrate_batch_norms(model, *make_inputs(name, 8, tiny=tiny, seed=0))
    return model.eval()


def make_inputs(
    name: str,
    batch: int,
    device: str | torch.device = "cpu",
    *,
    tiny: bool = False,
    dtype: torch.dtype = torch.float32,
    seed: int = 1,
) -> tuple[Tensor, ...]:
    """Returns seeded positional inputs. `dtype` applies to floating-point inputs only."""
    if name not in NAMES:
        raise ValueError(f"unknown model {name!r}; choose from {', '.join(NAMES)}")
    rng = torch.Generator().manual_seed(seed)
    if name in SEQ_LEN:
        seq = 16 if tiny else SEQ_LEN[name]
        ids = torch.randint(TINY_VOCAB if tiny else 30000, (batch, seq), generator=rng)
        if name != "bert_base":
            return (ids.to(device),)
        lengths = torch.randint(seq // 2, seq, (batch, 1), generator=rng)  # Every row has padding.
        return ids.to(device), (torch.arange(seq) < lengths).long().to(device)
    side = 64 if tiny else 224
    shape = (batch, 3, side, side) if name in VISION else (batch, 80, 100 if tiny else 3000)
    # Pure noise pools to the same features for every sample; a per-channel offset sets them apart.
    offset = torch.randn(*shape[:2], *[1] * (len(shape) - 2), generator=rng)
    return ((torch.randn(shape, generator=rng) + 0.5 * offset).to(device, dtype),)


def build_decode(tiny: bool = False, name: str = DECODE) -> DecodeStep:
    """With the weights of the model that it is named after."""
    return DecodeStep(build(name.removesuffix("_decode"), tiny).model).eval()


def make_decode_inputs(
    step: DecodeStep, batch: int, past: int
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Seeded, with the model's type and on its device."""
    config, weight = step.model.config, step.model.norm.weight
    rng = torch.Generator().manual_seed(1)
    ids = torch.randint(TINY_VOCAB, (batch, 1), generator=rng).to(weight.device)
    shape = (past, batch, 2, config.num_key_value_heads, config.head_dim)
    caches = [torch.randn(shape, generator=rng).to(weight) for _ in step.model.layers]
    return ids, torch.full_like(ids, past), caches


def export_decode(
    out_dir: Path, dtype: str = "fp32", tiny: bool = False, name: str = DECODE
) -> Path:
    """Writes OUT_DIR/NAME.onnx, with `batch` and `past` free."""
    step = build_decode(tiny, name).to(DTYPES[dtype])
    layers = range(len(step.model.layers))
    out_dir.mkdir(parents=True, exist_ok=True)
    path = out_dir / f"{name}.onnx"
    torch.onnx.export(
        step,
        make_decode_inputs(step, 2, 5),
        path,
        input_names=["input_ids", "position_ids", *(f"past_{i}" for i in layers)],
        output_names=["output", *(f"present_{i}" for i in layers)],
        dynamic_shapes=({0: "batch"}, {0: "batch"}, [{0: "past", 1: "batch"} for _ in layers]),
        dynamo=True,
        verbose=False,
    )
    return path


def _avoid_exporter_bugs(model: nn.Module, name: str, exporter: str) -> None:
    """Edits `model` in ways that keep its function but let `exporter` write it correctly."""
    if exporter == "dynamo":
        # onnxscript names the bias it folds out of a BatchNorm after the Conv's input, so two
        # bias-free Convs on one input silently share a bias. A Conv's own bias keeps its name.
        for conv, norm in pairwise(model.modules()):
            if (
                isinstance(conv, nn.Conv2d)
                and isinstance(norm, nn.BatchNorm2d)
                and conv.bias is None
            ):
                assert norm.running_mean is not None
                conv.bias = nn.Parameter(-norm.running_mean, requires_grad=False)
                norm.running_mean.zero_()
    elif name == "vit_b_16":
        model.requires_grad_()  # TorchScript cannot export frozen attention's fused path.
    elif name in ("gpt2", "llama_135m"):
        # With no mask, transformers finds packed sequences by aten::diff, which has no export.
        model.register_forward_pre_hook(lambda _, args: (args[0], torch.ones_like(args[0])))


def export(
    name: str,
    out_dir: Path,
    batch: int = 1,
    dynamic: bool = False,
    dtype: str = "fp32",
    exporter: str = "dynamo",
    tiny: bool = False,
) -> Path:
    """Writes OUT_DIR/NAME.onnx. `dynamic` frees the batch axis and any sequence axis."""
    if name in DECODERS:
        return export_decode(out_dir, dtype, tiny, name)
    torch_dtype = DTYPES[dtype]
    model = build(name, tiny).to(torch_dtype)
    _avoid_exporter_bugs(model, name, exporter)
    # torch.export specialises an axis whose example size is 1.
    inputs = make_inputs(name, max(batch, 2) if dynamic else batch, tiny=tiny, dtype=torch_dtype)
    input_names = ["input_ids", "attention_mask"][: len(inputs)] if name in SEQ_LEN else ["input"]
    axes = {0: "batch", 1: "seq"} if name in SEQ_LEN else {0: "batch"}
    options: dict[str, Any]
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": (axes,) * len(inputs) if dynamic else None}
    else:
        options = {
            "dynamo": False,
            "dynamic_axes": dict.fromkeys([*input_names, "output"], axes) if dynamic else None,
        }
    out_dir.mkdir(parents=True, exist_ok=True)
    path = out_dir / f"{name}.onnx"
    torch.onnx.export(
        model,
        inputs,
        path,
        input_names=input_names,
        output_names=["output"],
        verbose=False,
        **options,
    )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command = parser.add_subparsers(required=True).add_parser(
        "export", help="write one .onnx file per model"
    )
    command.add_argument("out_dir", type=Path)
    command.add_argument("--names", nargs="+", choices=(*NAMES, *DECODERS), default=NAMES)
    command.add_argument("--batch", type=int, default=1)
    command.add_argument(
        "--dynamic", action="store_true", help="symbolic batch and text sequence length"
    )
    command.add_argument("--dtype", choices=("fp32", "fp16"), default="fp32")
    command.add_argument("--exporter", choices=("dynamo", "torchscript"), default="dynamo")
    command.add_argument("--tiny", action="store_true", help="few narrow layers and small inputs")
    options = vars(parser.parse_args())
    for name in options.pop("names"):
        print(export(name, **options), flush=True)


if __name__ == "__main__":
    main()
