"""Cells run again in a real kernel, sent as JupyterLab sends them: each under its id."""

import pytest
from commands import environment, records
from jupyter_client.manager import start_new_kernel

BEGIN = "import labkit\nlab = labkit.Chapter('99_test', size=size)"
TIME = """
if lab.can_run("time", needs="torch", unless=missing, measures={"time": "ms"}):
    lab.measure("time", 1, "ms", over=best)
"""


@pytest.fixture
def run_cell(tmp_path):
    manager, client = start_new_kernel(cwd=tmp_path, env=environment(JUPYTER_PREFER_ENV_PATH=1))

    def run(cell, code, refused=None):
        # Otherwise the kernel aborts a cell that arrives just after one that failed.
        content = {"code": code, "silent": False, "allow_stdin": False, "stop_on_error": False}
        message = client.session.msg("execute_request", content, metadata={"cellId": cell})
        client.shell_channel.send(message)
        while (reply := client.get_shell_msg(timeout=300))["msg_type"] != "execute_reply":
            pass
        assert reply["content"]["status"] == ("error" if refused else "ok"), reply["content"]
        assert not refused or refused in reply["content"]["evalue"]
        if refused and reply["content"]["ename"] == "CellError":
            assert len(reply["content"]["traceback"]) == 1
        return [records(folder)["99_test"] for folder in sorted(tmp_path.glob("results/*/*"))]

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def figures(record):
    return [(row["name"], row["value"], row.get("over")) for row in record["measurements"]]


@pytest.mark.slow
def test_the_record_holds_what_each_cell_gave_last(run_cell):
    run_cell("parameters", "size, missing, best = 1, 'no nvcc', 'eager'")
    run_cell("begin", BEGIN)
    run_cell("export", "(lab.work / 'graph').touch()\nlab.measure('nodes', 3)")
    run_cell("time", TIME)
    (record,) = run_cell("finish", "lab.finish()")
    assert record["status"] == "partial"
    assert figures(record) == [("nodes", 3, None), ("time", None, None)]

    # The step now runs; and then its figure comes with another label, as when another rival wins.
    for best in ("eager", "eager", "compiled"):
        run_cell("parameters", f"missing, best = None, {best!r}")
        (record,) = run_cell("time", TIME)
        assert (record["status"], record["not_run"]) == ("passed", [])
        assert figures(record) == [("nodes", 3, None), ("time", 1, best)]

    assert run_cell("begin", BEGIN + "\nassert (lab.work / 'graph').exists()") == [record]

    # Other parameters are another experiment, and the first stays as it was.
    run_cell("parameters", "size = 2")
    run_cell("begin", BEGIN)
    first, second = run_cell("time", TIME)
    assert first == record
    assert (second["parameters"], figures(second)) == ({"size": 2}, [("time", 1, "compiled")])


@pytest.mark.slow
def test_figures_are_never_stored_under_other_parameters(run_cell, tmp_path):
    begin = "import labkit\nlab = labkit.Chapter('99_test', n=size, sizes=sizes)"
    measure = "(lab.folder / 'size').write_text(str(size))\nlab.measure('sum', size + sum(sizes))"
    run_cell("parameters", "size, sizes = 1, [10]")
    run_cell("begin", begin)
    kept = run_cell("measure", measure)
    assert run_cell("parameters", "size, sizes = 1, [10]") == kept == run_cell("measure", measure)

    edits = {
        "size = 2": "size has changed from 1 to 2",
        "sizes.append(20)": "sizes has changed from [10] to [10, 20]",
        "for size in (3, 4): pass": "size has changed from 2 to 4",
    }
    for edit, refusal in edits.items():
        run_cell(edit, edit)
        assert run_cell("measure", measure, refused=refusal) == kept
        assert run_cell("new", "lab.finish()", refused=refusal) == kept
        run_cell("begin", begin)
        *earlier, last = run_cell("measure", measure)
        assert earlier == kept
        kept.append(last)
    assert [(r["parameters"]["n"], figures(r)[0][1]) for r in kept] == [
        (1, 11),
        (2, 12),
        (2, 32),
        (4, 34),
    ]
    assert run_cell("measure", f"size = 5\n{measure}", refused="from 4 to 5") == kept
    assert sorted(path.read_text() for path in tmp_path.glob("results/*/*/size")) == list("1224")


def test_a_loop_may_not_record_under_a_parameters_name(run_cell):
    run_cell("parameters", "size = 1")
    begun = run_cell("begin", BEGIN)
    loop = "for size in (2, 3): lab.measure('time', size)"
    assert run_cell("loop", loop, refused="from 1 to 2") == begun


def test_a_step_runs_as_any_cell_or_records_what_it_would_have(run_cell):
    run_cell("parameters", "size, missing, extra = 1, 'no nvcc', ''")
    run_cell("begin", BEGIN + "\nlab.measure('nodes', 3)")
    step = """%step torch "time it", unless=missing, measures={"hidden": "s"}, subject="network"
lab.measure("time", 2, "ms", over=None, route="fast")
answer = 6 * 7
answer"""
    (record,) = run_cell("time", step)
    assert record["not_run"] == [{"step": "time it", "reason": "no nvcc"}]
    null = {"value": None, "subject": "network", "reason": "no nvcc"}
    assert record["measurements"][1:] == [
        {"name": "hidden", "unit": "s"} | null,
        {"name": "time", "unit": "ms", "route": "fast"} | null,
    ]
    run_cell("use", "answer", refused="answer")
    run_cell("parameters", "missing = None")
    (record,) = run_cell("time", step)
    assert (record["not_run"], figures(record)) == ([], [("nodes", 3, None), ("time", 2, None)])
    run_cell("use", "assert answer == _ == 42")

    assert run_cell("optional", '%step torch "more", when=extra\n1 / 0') == [record]
    run_cell("raises", '%step torch "divide"\nx = 1\nx / 0\nx', refused="division")
    run_cell("line", "import sys\nassert sys.last_traceback.tb_next.tb_lineno == 3")
    for wrong in ('%step tpu "a"', "%step gpu a", '%step gpu "a" b=', 'x = 1\n%step torch "a"'):
        assert run_cell("wrong", f"{wrong}\nlab.measure('ran', 1)", refused="%step") == [record]
    assert run_cell("object", "labkit.Chapter('99_test', net=object())", refused="net") == [record]
