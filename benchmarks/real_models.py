"""labkit check on three public models, in fp32 and fp16, through the command line.

    python benchmarks/real_models.py OUT_DIR [--random] [--minilm FILE.onnx]

It needs timm and transformers. With --random, the two torch models get random weights and
nothing is downloaded for them. --minilm names a file to use in place of the download.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

RANDOM = "REAL_MODELS_RANDOM"


def resnet18() -> tuple[torch.nn.Module, Any]:
    import timm

    torch.manual_seed(0)
    if RANDOM in os.environ:  # By default timm would zero every residual branch.
        model = timm.create_model("resnet18.a1_in1k", zero_init_last=False)
    else:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return model, torch.randn(1, 3, 224, 224)


def dinov2() -> tuple[torch.nn.Module, Any]:
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    if RANDOM in os.environ:
        model = Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518))
    else:
        model = Dinov2Model.from_pretrained("facebook/dinov2-small")
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


def minilm() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("--random", action="store_true")
    parser.add_argument("--minilm")
    parser.add_argument("--only", help="one of resnet18, minilm and dinov2")
    asked = parser.parse_args()
    environment = os.environ | ({RANDOM: "1"} if asked.random else {})
    models = {
        "resnet18": [f"{__file__}:resnet18"],
        "minilm": [asked.minilm or minilm(), "--shapes", "*:1x8/4x128/8x256"],
        "dinov2": [f"{__file__}:dinov2"],
    }
    for name in [asked.only] if asked.only else models:
        for precision in ("fp32", "fp16"):
            folder = asked.out / f"{name}-{precision}"
            command = [sys.executable, "-m", "labkit", "check", *models[name]]
            command += ["--precision", precision, "--out", str(folder)]
            if subprocess.run(command, env=environment, check=False).returncode < 2:
                result = json.loads((folder / "check.json").read_bytes())
                print(f"==> {name}, {precision}: {result['status']} in {result['seconds']} s\n")


if __name__ == "__main__":
    main()
