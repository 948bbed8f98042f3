"""A progress bar and a heartbeat for builds, which can take many minutes on full TensorRT."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from labkit.engine.backend import backend
from labkit.heartbeat import beat

# A build that ends sooner shows no bar at all.
QUIET_SECONDS = 2.0


@contextmanager
def build_progress(trt: Any, config: Any, *, show: bool) -> Iterator[None]:
    """TensorRT reports nested phases; the bar shows the innermost one."""
    phases: dict[str, tuple[int, int]] = {}  # The steps that are done, and the steps in all.
    interrupted, quiet_seconds = False, backend().quiet_seconds

    def draw() -> None:
        nonlocal interrupted
        try:
            beat(quiet_seconds)
            if phases:
                name = next(reversed(phases))
                bar.n, bar.total = phases[name]
                bar.set_description_str(name, refresh=False)
                bar.update(0)
        except KeyboardInterrupt:  # An exception cannot travel up through TensorRT.
            interrupted = True

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, name: str, _parent: str | None, steps: int) -> None:
            phases[name] = 0, steps
            draw()

        def step_complete(self, name: str, step: int) -> bool:
            if name in phases:
                phases[name] = step + 1, phases[name][1]
            draw()
            return not interrupted  # False cancels the build.

        def phase_finish(self, name: str) -> None:
            phases.pop(name, None)

    layout = "{desc}: {bar} {n}/{total} [{elapsed}]"
    with tqdm(
        total=1, delay=QUIET_SECONDS, leave=False, disable=not show, miniters=0, bar_format=layout
    ) as bar:
        monitor = Monitor()  # TensorRT does not own it, so the name holds it through the build.
        config.progress_monitor = monitor
        yield
    beat()
    if interrupted:
        raise KeyboardInterrupt
