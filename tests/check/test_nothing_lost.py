"""A check's folder keeps its good bundle, and its scratch goes, however the check ends."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from commands import environment

from labkit.base.records.check import CheckResult
from labkit.check.ship.output import require_free, write_results
from labkit.errors import UsageError

GOOD = "g (float[4] x) => (float[4] y) { y = Relu(x) }"
BAD = "g (float[4] x) => (float[4] y) { y = local.Mine(x) }"
RELEASED = Path(__file__).parents[1] / "released"


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.tensorrt
def test_failed_checks_keep_the_good_bundle_with_its_own_record(check, graph_file):
    good, bad = graph_file(GOOD), graph_file(BAD, "bad.onnx")
    out = check(good).folder
    before = contents(out)
    for _ in range(2):
        failed = check(bad)
        assert failed.bundle is None and not (out / "bundle").exists()
        assert contents(out / "last-good") == before
        assert "last-good/bundle" in failed.verdict
    for mine in (out / "last-good/mine", out / "last-good/bundle/mine"):
        mine.touch()
        with pytest.raises(UsageError, match="mine"):
            check(good)
        mine.unlink()
    assert check(good).bundle.exists() and not (out / "last-good").exists()


def write(folder, name, *, bundle):
    """A check's results, of which the record and the bundle both have this name."""

    def write_bundle(place):
        place.mkdir()
        (place / "manifest.json").write_text(json.dumps({"files": {}, "of": name}))

    result = CheckResult.load(next(RELEASED.glob("**/check.json")).parent)
    result.model, result.folder = name, folder
    require_free(folder, [])
    write_results(result, {}, {}, write_bundle if bundle else None)


def bundles_in(folder):
    """Whose they are. Each must lie beside its own record."""
    found = []
    for manifest in folder.glob("**/bundle/manifest.json"):
        if ".check.partial" not in manifest.parts:
            found.append(json.loads(manifest.read_text())["of"])
            assert CheckResult.load(manifest.parents[1]).model == found[-1]
    return found


@pytest.mark.parametrize("passes", [True, False])
@pytest.mark.parametrize("ending", [KeyboardInterrupt, SystemExit])
def test_a_stop_at_any_rename_loses_nothing(tmp_path, monkeypatch, passes, ending):
    write(tmp_path / "first", "old", bundle=True)
    rename = os.replace
    for last in itertools.count():
        out, renames = shutil.copytree(tmp_path / "first", tmp_path / str(last)), itertools.count()

        def stopping(*paths, renames=renames, last=last):
            if next(renames) == last:
                raise ending
            rename(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", stopping)
            try:
                write(out, "new", bundle=passes)
            except ending:
                pass
            else:
                break
        assert bundles_in(out)
        write(out, "failed", bundle=False)
        assert len(bundles_in(out)) == 1 and not (out / "bundle").exists()
    assert last > 4


HOLDS_A_SAMPLE = """
import time
from labkit.base.worker import Worker
from labkit.base.files import scratch_folder
with scratch_folder() as folder, Worker() as worker:
    (folder / "sample").touch()
    worker.call("tempfile:mkstemp")
    print(flush=True)
    time.sleep(600)
"""


def hold_a_sample(temporary):
    process = subprocess.Popen(
        ["sh", "-c", 'ulimit -c 0; exec "$@"', "-", sys.executable, "-c", HOLDS_A_SAMPLE],
        env=environment(TMPDIR=temporary),
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: [signal.signal(n, signal.SIG_DFL) for n in (1, signal.SIGQUIT)],
    )
    with process.stdout:
        assert process.stdout.readline()
    return process


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM", "SIGQUIT", "SIGKILL"])
def test_no_signal_leaves_a_sample_behind(tmp_path, name):
    process = hold_a_sample(tmp_path)
    assert [folder.stat().st_mode & 0o777 for folder in tmp_path.iterdir()] == [0o700, 0o700]
    os.killpg(process.pid, signal.Signals[name])
    assert process.wait() == -signal.Signals[name]
    for _ in range(600):
        if any(tmp_path.iterdir()):
            time.sleep(0.05)
    assert not any(tmp_path.iterdir())


def test_a_check_removes_abandoned_scratch_and_no_other(check, graph_file, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    living = hold_a_sample(temporary)
    in_use = set(temporary.iterdir())
    dead = hold_a_sample(temporary)
    for each in [*psutil.Process(dead.pid).children(), dead]:
        each.kill()
    dead.wait()
    abandoned = set(temporary.iterdir()) - in_use
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    try:
        check(graph_file(GOOD))
        left = set(temporary.iterdir())
    finally:
        living.kill()
        living.wait()
    assert len(abandoned) == 2 and not abandoned & left and in_use <= left
