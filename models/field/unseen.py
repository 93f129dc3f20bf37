"""Ten networks of other families than those that opfuse was built on."""

from itertools import pairwise

import torch
import transformers as hf
from torch import Tensor, nn
from torchvision import models as tv

from networks import First, Network, encoder, images, text


def convolutions(channels: int, width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for given in (channels, width):
        layers += [nn.Conv2d(given, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, channels: int = 3, width: int = 32, levels: int = 4) -> None:
        super().__init__()
        self.down, self.up = convolutions(channels, width), convolutions(2 * width, width)
        inner = UNet(width, 2 * width, levels - 1) if levels > 1 else convolutions(width, 2 * width)
        self.below = nn.Sequential(
            nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.up(torch.cat([x, self.below(x)], 1))


def perceptron(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class MixerBlock(nn.Module):
    def __init__(self, patches: int = 196, width: int = 512) -> None:
        super().__init__()
        self.norm, self.tokens = nn.LayerNorm(width), perceptron(patches, 256)
        self.channels = nn.Sequential(nn.LayerNorm(width), perceptron(width, 2048))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.tokens(self.norm(x).mT).mT
        return x + self.channels(x)


class Mixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 512, 16, stride=16), nn.Linear(512, 1000)
        self.blocks = nn.Sequential(*(MixerBlock() for _ in range(8)), nn.LayerNorm(512))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(x).flatten(2).mT).mean(1))


def pointwise(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for given, width in pairwise(widths):
        layers += [nn.Conv1d(given, width, 1), nn.BatchNorm1d(width), nn.ReLU()]
    return nn.Sequential(*layers)


class PointNet(nn.Module):
    """It labels each point of a cloud."""

    def __init__(self) -> None:
        super().__init__()
        self.local, self.whole = pointwise(3, 64, 64), pointwise(64, 128, 1024)
        self.head = nn.Sequential(pointwise(1088, 512, 256, 128), nn.Conv1d(128, 50, 1))

    def forward(self, points: Tensor) -> Tensor:
        local = self.local(points)
        whole = self.whole(local).amax(2, keepdim=True).expand(-1, -1, points.shape[2])
        return self.head(torch.cat([local, whole], 1)).log_softmax(1)


class GraphSage(nn.Module):
    """Each node of a graph averages its sampled neighbours."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(3))

    def forward(self, x: Tensor, neighbours: Tensor) -> Tensor:
        for layer in self.layers:
            x = nn.functional.normalize(layer(torch.cat([x, x[neighbours].mean(1)], 1)).relu())
        return x


def conformer() -> nn.Module:
    sizes = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048}
    return First(
        hf.Wav2Vec2ConformerModel(hf.Wav2Vec2ConformerConfig(num_hidden_layers=6, **sizes))
    )


UNSEEN: dict[str, Network] = {
    "regnet_y_1_6gf": (tv.regnet_y_1_6gf, images(32)),
    "googlenet": (lambda: tv.googlenet(aux_logits=False, init_weights=True), images(32)),
    "s3d": (tv.video.s3d, [([2, 3, 16, 224, 224], "normal")]),
    "unet": (UNet, images(4, 256)),
    "segformer_b0": (
        lambda: First(hf.SegformerForSemanticSegmentation(hf.SegformerConfig())),
        images(4, 512),
    ),
    "mlp_mixer": (Mixer, images(32)),
    "pointnet": (PointNet, [([16, 3, 2048], "normal")]),
    "graph_sage": (GraphSage, [([50000, 256], "normal"), ([50000, 10], "ids:50000")]),
    "conformer": (conformer, [([2, 80000], "normal")]),
    "mobilebert": (lambda: encoder(hf.MobileBertModel(hf.MobileBertConfig())), text(8, 128)),
}
