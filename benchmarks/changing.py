"""Bundles on shapes that change, from the first call after `load`, beside torch in fp16.

    python benchmarks/changing.py OUT_DIR NAME [--weights FOLDER] [--audio CLIP.wav] [--tolerance X]

NAME is `batches` (MiniLM), `speech` (whisper-tiny) or a causal language model, such as
openai-community/gpt2. The options, and running several at once, are as in pipelines.py.
"""

import argparse
import copy
import fcntl
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers as hf
from pipelines import located, sentences, sound_of, turn

import labkit

Rows = Iterator[tuple[str, Any]]
BATCHES, LONG_RUN, NEW_TOKENS = 200, 10_000, 64


def timed(work: Callable[..., Any], *given: Any, **named: Any) -> tuple[float, Any]:
    """Milliseconds until the GPU has finished, and the result."""
    torch.cuda.synchronize()
    began, result = time.perf_counter(), work(*given, **named)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1000, result


def checked(model: Any, example: Any, shapes: str | None, asked: argparse.Namespace) -> Any:
    out = asked.out / f"check-{asked.label}"
    result = labkit.check_model(
        model, example, precision="fp16", shapes=shapes, out=out, tolerance=asked.tolerance
    )
    print(repr(result), *result.notes, *result.moves, sep="\n", flush=True)
    return result


def mebibytes() -> dict[str, float]:
    return {
        "host": psutil.Process().memory_info().rss / 2**20,
        "gpu": torch.cuda.memory_reserved() / 2**20,
    }


def batches(asked: argparse.Namespace) -> Rows:
    name, text = located("sentence-transformers/all-MiniLM-L6-v2", asked), sentences()
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModel.from_pretrained(name, dtype=torch.float32)
    draw = random.Random(0)

    def batch(rows: int, tokens: int) -> dict[str, torch.Tensor]:
        texts = [" ".join(draw.sample(text, draw.randint(1, 5))) for _ in range(rows)]
        how = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        return dict(tokenizer(texts, max_length=tokens, **how))

    calls = [batch(draw.randint(1, 32), draw.randint(8, 128)) for _ in range(BATCHES)]
    calls = [{name: x.cuda() for name, x in call.items()} for call in calls]
    with turn(asked.out, fcntl.LOCK_SH):
        result = checked(model, batch(8, 64), "batch=1/8/32,tokens=2/64/128", asked)
        half = copy.deepcopy(model.cuda()).half()
        rivals = {"torch": half, "torch.compile": torch.compile(half, dynamic=True)}
        for rival in rivals.values():
            for call in calls:
                rival(**call)
    yield "check_seconds", result.seconds
    with turn(asked.out, fcntl.LOCK_EX):
        load_ms, bundle = timed(labkit.load, result.bundle)
        first, outputs = zip(*(timed(bundle, **call) for call in calls), strict=True)
        usual = [statistics.median(timed(bundle, **call)[0] for _ in range(3)) for call in calls]
        yield (
            "bundle",
            {
                "load_ms": load_ms,
                "mean_ms": statistics.mean(first),
                "median_ms": statistics.median(first),
            },
        )
        yield "worst_call_over_its_median", max(a / b for a, b in zip(first, usual, strict=True))
        for label, rival in rivals.items():
            times = [timed(rival, **call)[0] for call in calls]
            yield label, {"mean_ms": statistics.mean(times), "median_ms": statistics.median(times)}
    with turn(asked.out, fcntl.LOCK_SH):
        pairs = zip(outputs, calls, strict=True)
        found = [labkit.compare(dict(got), dict(model(**call)), "fp16") for got, call in pairs]
        yield (
            "right",
            {
                "batches": sum(map(bool, found)),
                "of": BATCHES,
                "nrmse": max(x.nrmse or 0 for x in found),
            },
        )
        yield "shapes", [shapes["input_ids"] for shapes in bundle.manifest.prepared]
        whole, memory = {name: x.cuda() for name, x in batch(32, 128).items()}, {}
        for count in range(1, LONG_RUN + 1):
            rows, tokens = draw.randint(1, 32), draw.randint(2, 128)
            bundle(**{name: x[:rows, :tokens] for name, x in whole.items()})
            if count in (LONG_RUN // 10, LONG_RUN):
                memory[count] = mebibytes()
        yield "mebibytes_after_calls", memory


def language(asked: argparse.Namespace) -> Rows:
    name = located(asked.name, asked)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    example, *prompts = (dict(tokenizer(each, return_tensors="pt")) for each in sentences()[:7])
    prompts = [{name: x.cuda() for name, x in prompt.items()} for prompt in prompts]
    how: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    how |= {"do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    with turn(asked.out, fcntl.LOCK_SH):
        result = checked(model, example, "batch=1/1/4,tokens=1/32/256", asked)
        half = copy.deepcopy(model.cuda()).half()
        compiled = partial(half.generate, cache_implementation="static")
        rivals = {
            "torch": partial(half.generate, disable_compile=True),
            "torch, compiled": compiled,
        }
        # The longest first, so that the static cache is made and compiled once.
        for prompt in sorted(prompts, key=lambda each: -each["input_ids"].shape[1])[:3]:
            for rival in rivals.values():
                rival(**prompt, **how)
    yield "check_seconds", result.seconds
    answers = {}
    with turn(asked.out, fcntl.LOCK_EX):
        load_ms, bundle = timed(labkit.load, result.bundle)
        yield "load_ms", load_ms
        for label, generate in ({"bundle": bundle.generate} | rivals).items():
            times, answers[label] = zip(
                *(timed(generate, **p, **how) for p in prompts), strict=True
            )
            yield f"{label}: tokens a second", [round(NEW_TOKENS / ms * 1000) for ms in times]
        others: dict[str, Any] = {"sampling": {"do_sample": True}, "4 beams": {"num_beams": 4}}
        for label, more in others.items():
            ways = {"bundle": bundle.generate, "torch": rivals["torch"]}
            times_ = {
                n: min(timed(way, **p, **how | more)[0] for p in prompts[:2])
                for n, way in ways.items()
            }
            yield f"{label}: ms", times_
    with turn(asked.out, fcntl.LOCK_SH):
        for label in ("bundle", "torch"):
            yield f"{label}: tokens", against_fp32(model, answers[label], tokenizer.eos_token_id)


def against_fp32(model: Any, answers: Any, end: int) -> dict[str, float]:
    """How many tokens fp32 would not have chosen there, and by how much of a logit at most."""
    gaps = []
    for tokens in answers:
        logits = model(tokens).logits[0, -NEW_TOKENS - 1 : -1]
        logits[:, end] = -torch.inf
        gaps += (logits.amax(1) - logits.gather(1, tokens[0, -NEW_TOKENS:, None])[:, 0]).tolist()
    return {"other": sum(gap > 0 for gap in gaps), "of": len(gaps), "largest_gap": max(gaps)}


def speech(asked: argparse.Namespace) -> Rows:
    name, sound = located("openai/whisper-tiny", asked), sound_of(asked)
    processor = hf.AutoProcessor.from_pretrained(name)
    model = hf.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    cuts = sound[len(sound) // 3 :], sound, sound[: len(sound) // 2], sound[len(sound) // 5 :]
    example, *clips = (processor(cut, sampling_rate=16000, return_tensors="pt") for cut in cuts)
    clips = [clip.input_features.cuda() for clip in clips]
    with turn(asked.out, fcntl.LOCK_SH):
        result = checked(model, dict(example), None, asked)
        half = model.cuda().half()
        half.generate(clips[0].half())
    yield "check_seconds", result.seconds
    with turn(asked.out, fcntl.LOCK_EX):
        load_ms, bundle = timed(labkit.load, result.bundle)
        yield "load_ms", load_ms
        texts = defaultdict(list)
        for label, way, dtype in (
            ("bundle", bundle, torch.float32),
            ("torch", half, torch.float16),
        ):
            times, tokens = zip(*(timed(way.generate, c.to(dtype)) for c in clips * 2), strict=True)
            texts[label] = [
                processor.batch_decode(each, skip_special_tokens=True) for each in tokens
            ]
            yield f"{label}: ms", [round(ms, 1) for ms in times]
    yield "same_text", texts["bundle"] == texts["torch"]
    yield "text", texts["bundle"][0][0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("name")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--audio", type=Path)
    parser.add_argument("--tolerance", type=float)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    arguments.label = arguments.name.rpartition("/")[2]
    results = {"gpu": torch.cuda.get_device_name()}
    with torch.no_grad():
        for key, value in {"batches": batches, "speech": speech}.get(arguments.name, language)(
            arguments
        ):
            results[key] = value
            print(arguments.label, key, value, flush=True)
            (arguments.out / f"changing-{arguments.label}.json").write_text(
                json.dumps(results, indent=1)
            )
