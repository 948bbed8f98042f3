"""The models of race.py, with published weights and real inputs where those can be had.

Each row gives a model and a function from a number to a batch, so that a result can be judged on
inputs that its maker never saw. Set RACE_MODELS to a folder that holds the hub's models by name.
"""

import os
import pydoc_data.topics
import random
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import skimage.data
import torch
import torchvision
import transformers as hf
import zoo
from torch import nn
from torch.nn import functional
from torchvision.transforms import v2

Batch = dict[str, torch.Tensor]
Entrant = tuple[nn.Module, Callable[[int], Batch]]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def published(kind: Any, name: str, **options: Any) -> Any:
    return kind.from_pretrained(str(Path(os.environ.get("RACE_MODELS", ""), name)), **options)


@cache
def photographs() -> list[torch.Tensor]:
    names = ("astronaut", "chelsea", "coffee", "rocket")
    return [torch.tensor(getattr(skimage.data, name)()).permute(2, 0, 1) for name in names]


def pictures(name: str, batch: int, side: int, seed: int) -> Batch:
    torch.manual_seed(seed)
    crop = v2.RandomResizedCrop(side, scale=(0.3, 1))
    crops = torch.stack([crop(photographs()[(seed + i) % 4]) for i in range(batch)]) / 255
    return {name: v2.functional.normalize(crops, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])}


def sentences(batch: int, tokens: int, seed: int) -> Batch:
    """Paragraphs of Python's own manual."""
    paragraphs = " ".join(pydoc_data.topics.topics.values()).split("\n\n")
    chosen = random.Random(seed).sample([text for text in paragraphs if len(text) > 200], batch)
    options = {"padding": "max_length", "truncation": True, "return_token_type_ids": False}
    tokenizer = published(hf.AutoTokenizer, MINILM)
    return dict(tokenizer(chosen, max_length=tokens, return_tensors="pt", **options))


def chirp(seed: int) -> Batch:
    time = torch.arange(16000 * 8) / 16000
    sound = torch.sin(2 * torch.pi * (200 + 50 * seed + 40 * time) * time) / 4
    extractor = published(hf.AutoFeatureExtractor, "openai/whisper-tiny")
    return dict(extractor(sound.numpy(), sampling_rate=16000, return_tensors="pt"))


def volumes(side: int, seed: int) -> Batch:
    """Two smooth scans."""
    torch.manual_seed(seed)
    pair = functional.interpolate(torch.rand(2, 1, 12, 12, 12), side, mode="trilinear")
    return {"moving": pair[:1], "fixed": pair[1:]}


class Registration(nn.Module):
    """A small 3D U-Net gives a velocity, three warps integrate it, and a fourth moves the scan."""

    identity: torch.Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            nn.Conv3d(a, b, 3, 2, 1) for a, b in ((2, 16), (16, 32), (32, 32))
        )
        self.up = nn.ModuleList(nn.Conv3d(a, b, 3, 1, 1) for a, b in ((64, 32), (48, 16)))
        self.velocity = nn.Conv3d(16, 3, 3, 1, 1)
        grid = functional.affine_grid(torch.eye(3, 4)[None], [1, 1, side, side, side], True)
        self.register_buffer("identity", grid)

    def warp(self, volume: torch.Tensor, flow: torch.Tensor) -> torch.Tensor:
        grid = self.identity + flow.permute(0, 2, 3, 4, 1)
        return functional.grid_sample(volume, grid, padding_mode="border", align_corners=True)

    def forward(self, moving: torch.Tensor, fixed: torch.Tensor) -> torch.Tensor:
        x, skips = torch.cat([moving, fixed], 1), []
        for layer in self.down:
            x = functional.leaky_relu(layer(x), 0.2)
            skips.append(x)
        for layer, skip in zip(self.up, skips[1::-1], strict=True):
            x = torch.cat([functional.interpolate(x, scale_factor=2), skip], 1)
            x = functional.leaky_relu(layer(x), 0.2)
        flow = functional.interpolate(
            self.velocity(x).float() / 8, scale_factor=2, mode="trilinear"
        )
        for _ in range(3):
            flow = flow + self.warp(flow, flow)
        return self.warp(moving, flow)


def from_hub(kind: Any, name: str, inputs: Callable[[int], Batch]) -> Entrant:
    return published(kind, name, dtype=torch.float32).eval(), inputs


def from_torchvision(name: str, batch: int) -> Entrant:
    torch.manual_seed(0)
    model, _ = zoo.lifelike(torchvision.models.get_model(name), torch.rand(1, 3, 224, 224))
    return model, partial(pictures, "x", batch, 224)


def whisper() -> Entrant:
    model, inputs = from_hub(hf.WhisperModel, "openai/whisper-tiny", chirp)
    return model.get_submodule("encoder"), inputs


def bert() -> Entrant:
    torch.manual_seed(0)
    return hf.BertModel(hf.BertConfig()).eval(), partial(sentences, 32, 128)


def registration() -> Entrant:
    torch.manual_seed(0)
    return Registration(128).eval(), partial(volumes, 128)


def on_pictures(kind: Any, name: str, batch: int, side: int = 224) -> Callable[[], Entrant]:
    return partial(from_hub, kind, name, partial(pictures, "pixel_values", batch, side))


RESNET = hf.ResNetForImageClassification, "microsoft/resnet-50"
DINO = hf.Dinov2Model, "facebook/dinov2-small"
ROWS: dict[str, Callable[[], Entrant]] = {
    "resnet50_1": on_pictures(*RESNET, 1),
    "resnet50_32": on_pictures(*RESNET, 32),
    "minilm_1x64": partial(from_hub, hf.BertModel, MINILM, partial(sentences, 1, 64)),
    "minilm_64x128": partial(from_hub, hf.BertModel, MINILM, partial(sentences, 64, 128)),
    "dinov2_1": on_pictures(*DINO, 1),
    "dinov2_32": on_pictures(*DINO, 32),
    "whisper_encoder": whisper,
    "detr_640": on_pictures(hf.DetrForObjectDetection, "facebook/detr-resnet-50", 1, 640),
    "bert_32x128": bert,
    "convnext_32": partial(from_torchvision, "convnext_tiny", 32),
    "swin_32": partial(from_torchvision, "swin_t", 32),
    "registration_128": registration,
}
RANDOM_WEIGHTS = ("bert_32x128", "convnext_32", "swin_32", "registration_128")
