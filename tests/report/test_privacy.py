"""No page names a home folder, a user or a host, and no ordinary word suffers for that."""

from dataclasses import replace
from pathlib import Path

import pytest
from nbformat.v4 import new_output
from sample_runs import SAMPLE, add_notebook, copy_run, displayed, editing, printed, words

from labkit.base.records.check import CheckResult
from labkit.base.records.runs import read_runs
from labkit.workbook.report.comparison import RunComparison
from labkit.workbook.report.pages import render
from labkit.workbook.report.privacy import anonymise_page, scrubber
from labkit.workbook.report.write import write_comparison, write_report

SUPERUSERS_HOME = Path("~root").expanduser()


@pytest.fixture
def become(monkeypatch):
    def set_names(user, host, home=None):
        monkeypatch.setenv("LOGNAME", user)
        monkeypatch.setenv("HOME", home or f"/home/{user}")
        monkeypatch.setattr("socket.gethostname", lambda: host)

    return set_names


@pytest.mark.parametrize("rewritten_elsewhere", [False, True])
def test_names_leave_every_part_of_a_report(tmp_path, become, rewritten_elsewhere):
    become(*(("other", "elsewhere") if rewritten_elsewhere else ("jdoe", "kestrel.example.org")))
    leak = "jdoe@kestrel:/home/jdoe/w.pth in /tmp/torchinductor_jdoe, by jdoe on kestrel"
    run = copy_run(tmp_path / "run")
    with editing(run, "08_precision") as record:
        record.update(error=leak, warnings=[leak], parameters={"weights": leak})
        record["plots"][0]["description"] = leak
    error = new_output("error", ename="E", evalue="", traceback=["File /home/\x1b[32mjdoe/a.py"])
    add_notebook(
        run, leak, f"path = {leak!r}", [printed(leak), displayed("text/html", leak), error]
    )
    page = write_report(run).read_text()
    assert "jdoe" not in page and "kestrel" not in page
    assert "[user]@[host]:~/w.pth in /tmp/torchinductor_[user], by [user] on [host]" in words(page)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/srv/people/jd/x and /srv/people/jd2/x", "~/x and /srv/people/jd2/x"),
        (f"-I{SUPERUSERS_HOME}/include file://{SUPERUSERS_HOME}/a", "-I~/include file://~/a"),
        ("/Users/Ann/x, C:\\Users\\Ann\\x", "~/x, ~\\x"),
        ("/mnt/nfs/home/first.last/x.", "/mnt/nfs/~/x."),
        ("/tmp/pytest-of-lab/x /media/lab/disk", "/tmp/pytest-of-[user]/x /media/[user]/disk"),
        ("lab@jetson:~$ ./lab run", "[user]@[host]:~$ ./lab run"),
        ("{'user': 'lab', 'hostname': 'jetson'}", "{'user': '[user]', 'hostname': '[host]'}"),
        (
            "/level2/root/Conv, the root cause, /rootfs",
            "/level2/root/Conv, the root cause, /rootfs",
        ),
    ],
)
def test_a_name_goes_where_it_is_used_as_one(become, text, expected):
    become("lab", "jetson", home="/srv/people/jd")
    assert scrubber(text)(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "/data/{}/net.onnx is not a file",
        "saved in /mnt/projects/{}.",
        "File '/nfs/a/{}/b/{}/net.py', line 3",
        "--out=/data/{} -I/opt/{}/include PATH=/a/{}:/b/{}",
        "file:///data/{}/x box:/srv/{} $SCRATCH/{} ~/backup/{}",
        "../{}/run ./{}/run {}/net.onnx models/{}/net.py:make results/{}/",
        "/mnt/My Drive/{}/run",
        "D:\\data\\{}\\run",
    ],
)
@pytest.mark.parametrize("name", ["max", "jd"])
def test_the_name_of_a_user_or_of_their_home_leaves_any_path(become, text, name):
    become("max", "kestrel", home="/srv/people/jd")
    assert scrubber()(text.replace("{}", name)) == text.replace("{}", "[user]")


@pytest.mark.parametrize(
    "text",
    [
        "max error, the max. x.max() max(a)/max(b) err/max $\\max_i$ max/ref.std()",
        "min/opt/max, min/max/mean, max/min. --shapes x:MIN/OPT/MAX",
        "/data/max_pool.onnx /data/maxwell/max.py /data/climax/ and the node /pool/Max",
        "https://example.org/docs/max/index.html",
    ],
)
def test_a_name_that_is_a_word_stays_outside_paths(become, text):
    become("max", "kestrel")
    assert scrubber()(text) == text


@pytest.mark.parametrize(
    ("node", "stated"),
    [
        ("/home/encoder/Conv", False),
        ("/Users/embed.0/MatMul_12", False),
        ("/net/root/fc/Tanh_output_0", False),
        ("/home/encoder/conv1", True),
        ("/home/blocks.0", True),
        ("/root/head", True),
    ],
)
def test_a_node_is_no_home_folder_and_names_no_user(become, node, stated):
    become("jdoe", "kestrel")
    text = f"At {node}, in the encoder and embed.0 of /data/encoder/net.py and {{}}/net.py."
    page = anonymise_page(text.format("/home/ann"), [node] if stated else [])
    assert page == text.format("~")


@pytest.mark.parametrize(
    "text",
    [
        "/home/jdoe/Conv",
        "/home/ann/Conv in /home/ann/net.py",
        "/home/ann/Documents",
        "/home/ann/Conv.onnx",
        "/home/ann/Conv/run",
        "/home/ann/Conv-2",
        "/home/ann/net.py",
    ],
)
def test_a_real_home_goes_however_much_it_looks_like_a_node(become, text):
    become("jdoe", "kestrel")
    page = anonymise_page(text, ["/home/jdoe/Conv", "/home/ann/Conv", "/home/ann/net.py"])
    assert "ann" not in page and "jdoe" not in page


def test_a_command_stays_usable(become):
    become("max", "kestrel")
    command = "labkit check {0}/net.py:make --inputs '{0}/my data/x.npz' --out {0}"
    assert scrubber()(command.format("/home/max")) == command.format("~")


def test_a_path_loses_the_name_on_every_kind_of_page(tmp_path, become):
    become("max", "kestrel")
    run, path = copy_run(tmp_path / "run"), "/data/max/net.onnx"
    with editing(run) as record:
        record["parameters"]["model"] = path
        record["warnings"] = [f"{path} is old"]
    check = replace(CheckResult.load(SAMPLE.with_name("check")), model=path)
    comparison = RunComparison(read_runs(SAMPLE, run))
    for page in (
        write_report(run).read_text(),
        write_comparison(comparison, tmp_path / "both.html").read_text(),
        render("check.html.j2", check=check, facts={}),
    ):
        assert "/data/[user]/net.onnx" in page and "/max/" not in page


@pytest.mark.parametrize(
    ("user", "host"),
    [("lab", "jetson"), ("root", "ubuntu"), ("nvidia", "h200"), ("engine", "jetson-orin")],
)
def test_ordinary_words_are_left_alone(tmp_path, become, user, host):
    run = copy_run(tmp_path / "run")
    prose = "./lab run on ubuntu, as root, with nvidia/cuda on a jetson-orin-nano, a jetson"
    add_notebook(run, prose, "lab.finish()", [printed(prose)])
    become("jdoe", "kestrel")
    usual = write_report(run).read_text()
    become(user, host)
    assert write_report(run).read_text() == usual and usual.count(prose) == 2


def test_images_and_markup_are_never_touched(become):
    become("jdoe", "kestrel")
    markup = '<img class="jdoe" src="data:image/png;base64,AA/home/jdoe+kestrel/A" alt="{}">{}'
    assert anonymise_page(markup.format("jdoe", "&lt;jdoe")) == markup.format(
        "[user]", "&lt;[user]"
    )


def test_a_user_without_a_name_or_a_home_still_gets_a_report(tmp_path, monkeypatch):
    def unknown():
        raise KeyError("getpwuid(): uid not found")

    monkeypatch.setenv("HOME", "/")
    monkeypatch.setattr("getpass.getuser", unknown)
    assert "./lab setup" in write_report(SAMPLE, tmp_path / "report.html").read_text()
