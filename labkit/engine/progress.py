"""A progress bar for builds, which can take many minutes on full TensorRT."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

# A build that ends sooner shows no bar at all.
QUIET_SECONDS = 2.0


class _Phases:
    """TensorRT reports nested phases; the bar shows the innermost one."""

    def __init__(self, bar: Any) -> None:
        self.bar = bar
        self.open: dict[str, list[int]] = {}
        self.interrupted = False

    def start(self, name: str, _parent: str | None, steps: int) -> None:
        self.open[name] = [0, steps]
        self._show()

    def step(self, name: str, step: int) -> bool:
        if name in self.open:
            self.open[name][0] = step + 1
        self._show()
        return not self.interrupted  # False cancels the build.

    def finish(self, name: str) -> None:
        self.open.pop(name, None)

    def _show(self) -> None:
        try:
            for name, (done, steps) in list(self.open.items())[-1:]:
                self.bar.total = steps
                self.bar.set_description_str(name, refresh=False)
                self.bar.n = done
                self.bar.update(0)
        except KeyboardInterrupt:  # An exception cannot travel up through TensorRT.
            self.interrupted = True


@contextmanager
def build_progress(trt: Any, config: Any, *, show: bool) -> Iterator[None]:
    layout = "{desc}: {bar} {n}/{total} [{elapsed}]"
    with tqdm(
        total=1, delay=QUIET_SECONDS, leave=False, disable=not show, miniters=0, bar_format=layout
    ) as bar:
        phases = _Phases(bar)
        methods = {
            "phase_start": phases.start,
            "step_complete": phases.step,
            "phase_finish": phases.finish,
        }
        monitor = type("Monitor", (trt.IProgressMonitor,), methods)()
        if show:
            config.progress_monitor = monitor
        yield
    if phases.interrupted:
        raise KeyboardInterrupt
