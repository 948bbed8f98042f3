"""labkit.accelerate on a whole pipeline, beside fp16 torch and torch.compile.

    python benchmarks/pipelines.py OUT_DIR NAME [--weights FOLDER] [--audio CLIP.wav]

It writes OUT_DIR/NAME.json as results come. Several may run at once: they prepare side by side,
and then take turns to time. --weights has a subfolder for each model, under its last name;
without it they come from Hugging Face. Without a GPU it only records, checks and saves.
"""

import argparse
import fcntl
import json
import statistics
import subprocess
import sys
import time
import wave
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

import labkit
from labkit.base.files import ROOT
from labkit.check.pipeline.recording import Clock, Recorder, Timer, now
from labkit.check.pipeline.results import Judge
from labkit.check.pipeline.swap import modules_in
from labkit.errors import EngineRefusedError

Made = tuple[Any, Callable[[], Any]]
DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
WARM_UPS, RUNS = 3, 5


def located(model: str, asked: argparse.Namespace) -> str:
    return str(asked.weights / model.rpartition("/")[2]) if asked.weights else model


def sentences() -> list[str]:
    """Real text that is at hand everywhere: Python's own manual."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split())
    return [each for each in text.split(". ") if 30 < len(each) < 240][:256]


def face(asked: argparse.Namespace) -> Made:
    names: dict[str, Any] = {"__name__": __name__}
    for cell in json.loads((ROOT / "notebooks/11_your_pipeline.ipynb").read_text())["cells"]:
        if "pipeline" in cell["metadata"].get("tags", ()):
            exec("".join(cell["source"]), names)
    torch.manual_seed(0)
    return names["face_animation"](DEVICE, 48)


def encode(asked: argparse.Namespace) -> Made:
    from sentence_transformers import SentenceTransformer

    name, text = located("sentence-transformers/all-MiniLM-L6-v2", asked), sentences()
    model = SentenceTransformer(name, device=DEVICE).to(DTYPE)
    return model, lambda: model.encode(text)


def rerank(asked: argparse.Namespace) -> Made:
    from sentence_transformers import CrossEncoder

    name = located("cross-encoder/ms-marco-MiniLM-L6-v2", asked)
    model = CrossEncoder(name, device=DEVICE).to(DTYPE)
    pairs = [("How is a name bound to an object?", each) for each in sentences()]
    return model, lambda: model.predict(pairs)


def sound_of(asked: argparse.Namespace) -> np.ndarray:
    if not asked.audio:
        sys.exit("speech needs --audio, a mono 16-bit WAV file, as espeak-ng -w makes")
    with wave.open(str(asked.audio)) as clip:
        sound = np.frombuffer(clip.readframes(clip.getnframes()), np.int16) / 2**15
        moments = np.arange(0, len(sound), clip.getframerate() / 16000)
    return np.interp(moments, np.arange(len(sound)), sound).astype(np.float32)


def speech(asked: argparse.Namespace) -> Made:
    from transformers import pipeline

    sound, name = sound_of(asked), located("openai/whisper-tiny", asked)
    hear = pipeline("automatic-speech-recognition", name, device=DEVICE, dtype=DTYPE)
    return hear, lambda: hear(sound.copy())


def detect(asked: argparse.Namespace) -> Made:
    from PIL import Image
    from skimage import data
    from transformers import pipeline

    photos = data.astronaut(), data.chelsea(), data.coffee(), data.stereo_motorcycle()[0]
    frames = [Image.fromarray(photo).resize((640, 480)) for photo in photos]  # As from a camera.
    name = located("facebook/detr-resnet-50", asked)
    see = pipeline("object-detection", name, device=DEVICE, dtype=DTYPE)
    return see, lambda: see(frames, threshold=0.9)


PIPELINES = {each.__name__: each for each in (face, encode, rerank, speech, detect)}


@contextmanager
def turn(folder: Path, kind: int) -> Iterator[None]:
    """Work that disturbs a timing shares the lock, and a timing has it alone."""
    with (folder / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, kind)
        yield


def outermost(made: Made) -> list[torch.nn.Module]:
    """The modules that the pipeline's own code calls."""
    pipeline, run = made
    clock, modules = Clock(), modules_in(pipeline)
    with ExitStack() as held:
        for name, module in modules.items():
            held.enter_context(Recorder(module, name, clock))
        run()
    return [module for name, module in modules.items() if clock.calls[name]]


def measured(run: Callable[[], Any], modules: list[Any], judge: Judge, out: Path) -> dict[str, Any]:
    """Median times, end to end and inside the modules, and whether the answer is the same."""
    clock = Clock()
    timers = [Timer(module, str(number), clock) for number, module in enumerate(modules)]

    def inside_ms() -> float:
        before = clock.ms[None]
        with ExitStack() as held:
            for timer in timers:
                held.enter_context(timer)
            run()
        return clock.ms[None] - before

    with turn(out, fcntl.LOCK_SH):
        for _ in range(WARM_UPS):
            problem, error = judge(run())
            inside_ms()
    whole, inside = [], []
    with turn(out, fcntl.LOCK_EX):
        for _ in range(RUNS):
            began = now()
            run()
            whole.append(now() - began)
            inside.append(inside_ms())
    times = {"whole_ms": statistics.median(whole), "inside_ms": statistics.median(inside)}
    return times | {"problem": problem, "error": error if np.isfinite(error) else None}


def in_a_fresh_process(asked: argparse.Namespace) -> None:
    """It is started early, so that its imports are done when the folder is."""
    pipeline, run = PIPELINES[asked.name](asked)
    judge, folder = Judge(run(), "fp16", None, None), asked.out / asked.name
    if not sys.stdin.readline():
        return
    with turn(asked.out, fcntl.LOCK_SH):
        began, loaded = time.monotonic(), labkit.load(folder, into=pipeline)
        found = {"seconds": time.monotonic() - began, "problem": judge(run())[0]}
    found["fallbacks"] = sum(swap.fallbacks for swap in loaded.swaps)
    loaded.undo()
    for swap in loaded.swaps:
        next(swap.module.parameters()).data.view(-1)[0] += 1
    try:
        labkit.load(folder, into=pipeline)
    except EngineRefusedError as error:
        found["refused_other_weights"] = str(error)
    print(json.dumps(found))


def main(asked: argparse.Namespace) -> None:
    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name() if DEVICE == "cuda" else None}

    def note(key: str, value: Any) -> None:
        results[key] = value
        (asked.out / f"{asked.name}.json").write_text(json.dumps(results, indent=1))
        print(asked.name, key, value if key != "stages" else "", flush=True)

    def started(role: str) -> Any:
        command, pipe = [sys.executable, *sys.argv, "--role", role], subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe) if DEVICE == "cuda" else None

    fresh, rival = started("fresh"), started("compiled")
    with turn(asked.out, fcntl.LOCK_SH):
        pipeline, run = made = PIPELINES[asked.name](asked)
        judge, modules = Judge(run(), "fp16", None, None), outermost(made)
        began, done = time.monotonic(), labkit.accelerate(pipeline, run, out=asked.out / asked.name)
    note("seconds", time.monotonic() - began)
    note("stages", json.loads(done.table().to_json(orient="index")))
    print(done, done.table().to_string(max_colwidth=200), sep="\n", flush=True)
    if not fresh:
        return
    note("fresh process", _last_line(fresh, b"load\n"))
    note("accelerate", measured(run, modules, judge, asked.out))
    note("fallbacks", sum(swap.fallbacks for swap in done.swaps))
    done.undo()
    note("torch", measured(run, modules, judge, asked.out))
    note("torch.compile", _last_line(rival))


def _last_line(process: Any, told: bytes | None = None) -> Any:
    said = process.communicate(told)[0].decode().strip().rpartition("\n")[2]
    return json.loads(said) if process.returncode == 0 else "failed"


def compiled(asked: argparse.Namespace) -> None:
    """In a process of its own, so that it compiles while the checks run."""
    # These two keep a module's outputs, which a CUDA graph's next replay would overwrite.
    mode = None if asked.name in ("speech", "face") else "reduce-overhead"
    with turn(asked.out, fcntl.LOCK_SH):
        _, run = made = PIPELINES[asked.name](asked)
        judge, modules = Judge(run(), "fp16", None, None), outermost(made)
    for module in modules:
        module.forward = torch.compile(module.forward, mode=mode)
    print(json.dumps(measured(run, modules, judge, asked.out) | {"mode": mode}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("name", choices=PIPELINES)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--audio", type=Path)
    parser.add_argument("--role", default="main", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    {"main": main, "fresh": in_a_fresh_process, "compiled": compiled}[arguments.role](arguments)
