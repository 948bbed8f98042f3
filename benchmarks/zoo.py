"""Common architectures with random weights, each as a function that `labkit check` can call.

    labkit check benchmarks/zoo.py:resnet50 --precision fp16

They need torchvision, timm and transformers, and download nothing.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import timm
import torch
import torchvision
import transformers as hf
from torch import nn

Example = tuple[nn.Module, Any]
MODELS: dict[str, Callable[[], Example]] = {}
_DECODER = "input_ids:1x1/1x1/1x32,past_key_values*:1x{0}x0x64/1x{0}x16x64/1x{0}x96x64"
SHAPES = {"gpt2": _DECODER.format(12), "llama": _DECODER.format(2)}


def lifelike(model: nn.Module, example: Any) -> Example:
    """Fresh weights hide faults: some start at zero, and untrained batch norms fade the signal."""
    norms = [part for part in model.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)]
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if not weight.any() and not name.endswith("bias"):
                weight.normal_(std=0.02)
        model.eval()
        for norm in norms:
            norm.train().momentum = 1
        if norms:
            values = example.values() if isinstance(example, Mapping) else [example]
            model(*(torch.rand(8, *x.shape[1:]) for x in values))
    return model.eval(), example


def add(name: str, make: Callable[[], nn.Module], example: Callable[[], Any]) -> None:
    def model_and_example() -> Example:
        torch.manual_seed(0)
        return lifelike(make(), example())

    MODELS[name] = globals()[name] = model_and_example


def image(side: int = 224) -> Callable[[], torch.Tensor]:
    return partial(torch.rand, 1, 3, side, side)


def tokens() -> dict[str, torch.Tensor]:
    mask = (torch.arange(128) < 100).long()[None]
    return {"input_ids": torch.randint(1000, (1, 128)), "attention_mask": mask}


def decoding(layers: int, heads: int) -> dict[str, Any]:
    past = [tuple(torch.randn(2, 1, heads, 16, 64)) for _ in range(layers)]
    return {"input_ids": torch.randint(1000, (1, 1)), "past_key_values": hf.DynamicCache(past)}


def from_torchvision(name: str, example: Callable[[], Any], **options: Any) -> None:
    add(name, partial(torchvision.models.get_model, name, weights=None, **options), example)


def from_hf(name: str, kind: str, example: Callable[[], Any], **options: Any) -> None:
    def make() -> nn.Module:
        return (model := getattr(hf, kind))(model.config_class(**options))

    add(name, make, example)


for classifier in ("resnet18", "resnet50", "mobilenet_v3_large", "efficientnet_b0", "densenet121"):
    from_torchvision(classifier, image())
for classifier in ("convnext_tiny", "swin_t", "vit_b_32"):
    from_torchvision(classifier, image())
for segmenter in ("deeplabv3_resnet50", "lraspp_mobilenet_v3_large"):
    from_torchvision(segmenter, image(256), weights_backbone=None)
from_torchvision("ssdlite320_mobilenet_v3_large", image(320), weights_backbone=None, num_classes=21)
from_torchvision(
    "fcos_resnet50_fpn", image(320), weights_backbone=None, num_classes=5, min_size=320,
    score_thresh=0.05,
)  # fmt: skip
from_torchvision("r3d_18", partial(torch.rand, 1, 3, 8, 112, 112))

for name in ("regnety_008", "mobilevit_xs", "poolformer_s12"):
    add(name, partial(timm.create_model, name), image())

from_hf("bert", "BertModel", tokens, num_hidden_layers=6)
from_hf("t5_encoder", "T5EncoderModel", tokens)
from_hf("gpt2", "GPT2LMHeadModel", partial(decoding, 6, 12), n_layer=6)
from_hf(
    "llama", "LlamaForCausalLM", partial(decoding, 4, 2), num_hidden_layers=4, hidden_size=512,
    intermediate_size=1408, num_attention_heads=8, num_key_value_heads=2,
)  # fmt: skip
from_hf("whisper_encoder", "WhisperForAudioClassification", partial(torch.randn, 1, 80, 3000))
from_hf("wav2vec2", "Wav2Vec2ForCTC", partial(torch.randn, 1, 32000), num_hidden_layers=6)
from_hf("dinov2", "Dinov2Model", image(), hidden_size=384, num_attention_heads=6, image_size=518)
from_hf("segformer", "SegformerForSemanticSegmentation", image(256), num_labels=19)
from_hf("depth_anything", "DepthAnythingForDepthEstimation", image(266))
from_hf(
    "yolos", "YolosForObjectDetection", image(320), hidden_size=192, num_attention_heads=3,
    intermediate_size=768,
)  # fmt: skip
from_hf(
    "videomae", "VideoMAEForVideoClassification", partial(torch.rand, 1, 8, 3, 224, 224),
    num_frames=8, hidden_size=384, num_attention_heads=6, intermediate_size=1536,
)  # fmt: skip
