"""The chapters use labkit's public names alone."""

import ast
import re
import symtable
from dataclasses import replace
from types import SimpleNamespace

import nbformat
import pytest
from boards import ORIN_NANO, RTX_5060_TI
from IPython.core.inputtransformer2 import TransformerManager

import labkit
from labkit.base.files import ROOT

CHAPTERS = sorted((ROOT / "notebooks").glob("*.ipynb"))
COLOURS = {"BLUE", "GREEN", "GREY", "ORANGE", "RED", "SKY"}
MODULES = {
    "errors": {name for name in vars(labkit.errors) if name[0].isupper()} | {"summary"},
    "models": {
        "TinyBlock",
        "Warp",
        "WarpNet",
        "resnet18",
        "Transformer",
        "random_grid",
        "smooth_grid",
        "IMAGENET",
    },
    "plots": COLOURS
    | {"plot_error_against_time", "plot_node_precisions", "plot_stages"}
    | {"plot_accuracy_against_time"},
    "warps": {"colour_table", "bilateral_grid", "rays", "rotated_scans", "smooth_warp"}
    | {"camera_lift", "photograph", "time_warp", "time_users_work", "WORK"},
    "shape_choice": {"choose", "memory_of"},
}
each_chapter = pytest.mark.parametrize("path", CHAPTERS, ids=lambda path: path.stem)


def code_cells(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    return [TransformerManager().transform_cell(cell.source) for cell in cells]


def private_names(source):
    """Paths into labkit that are not public, and imports that would hide one from this test."""
    tree, found = ast.parse(source), []
    continued = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                paths = [ast.unparse(name) for name in names]
                found += [path for path in paths if path.startswith(("labkit.", "labkit as "))]
                continue
            case ast.ImportFrom(module, names):
                paths = [f"{module}.{name.name}" for name in names]
            case ast.Attribute() if node not in continued:
                paths = [ast.unparse(node).partition("(")[0]]
            case _:
                continue
        found += [path for path in paths if path.startswith("labkit.") and not is_public(path)]
    return found


def is_public(path):
    _, name, member, *_ = [*path.split("."), None]
    return member in MODULES[name] if name in MODULES else name in dir(labkit)


@each_chapter
def test_a_chapter_uses_only_public_names(path):
    assert [name for cell in code_cells(path) for name in private_names(cell)] == []


@pytest.mark.parametrize("module", MODULES)
def test_the_public_modules_have_their_names(module):
    assert [name for name in MODULES[module] if not hasattr(getattr(labkit, module), name)] == []


@pytest.mark.parametrize(
    ("source", "private"),
    [
        ("import labkit\nlabkit.backend().trt.Builder", False),
        ("from labkit.plots import BLUE\nlabkit.errors.RunError", False),
        ("from labkit.engine.store import write_engine", True),
        ("from labkit import engine", True),
        ("from labkit.plots import save_png", True),
        ("import labkit.base.files", True),
        ("import labkit as kit", True),
        ("labkit.engine.measure.ceilings.MEASURES", True),
        ("labkit.compare(labkit.base.comparing.to_numpy(x), y).require()", True),
    ],
)
def test_a_private_name_is_noticed(source, private):
    assert bool(private_names(source)) == private


@pytest.mark.parametrize(
    ("board", "batches", "expected"),
    [
        (RTX_5060_TI, [128, 1, 64], [1, 64, 128]),
        (replace(ORIN_NANO, memory_gib=7.4), [128, 1, 64], [1, 64]),
        (replace(ORIN_NANO, memory_gib=7.4), [512, 256], [256]),
    ],
)
def test_chapter_06_sweeps_the_batches_that_fit(board, batches, expected, capsys):
    cells = nbformat.read(CHAPTERS[5], 4).cells
    (source,) = (cell.source for cell in cells if "def batch_profile" in cell.source)
    exec(source, found := {"lab": SimpleNamespace(board=board), "batches": batches})
    assert found["ranges"]["one wide profile"] == [expected]
    assert ("Left out" in capsys.readouterr().out) == (len(expected) < len(batches))


def reads_and_writes(source):
    """The globals that a cell takes from other cells, also in its functions, and those it sets."""
    top = symtable.symtable(source, "cell", "exec")
    writes = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    reads, tables = set(), [top]
    for table in tables:
        reads |= {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
        tables += table.get_children()
    return reads - writes, writes


def last_writers(cells):
    """For each cell by its number, which cell set each name that it reads."""
    writers, found = {}, {}
    for number, source in cells:
        reads, writes = reads_and_writes(source)
        found[number] = {name: writers.get(name) for name in reads}
        writers |= dict.fromkeys(writes, number)
    return found


@each_chapter
def test_no_cell_sees_other_values_if_the_early_ones_run_first(path):
    tags = [
        c.metadata.get("tags", ()) for c in nbformat.read(path, 4).cells if c.cell_type == "code"
    ]
    cells = list(enumerate(code_cells(path)))
    early = [cell for cell in cells if {"parameters", "early"} & set(tags[cell[0]])]
    assert last_writers(early + [cell for cell in cells if cell not in early]) == last_writers(
        cells
    )
    assert not [source for _, source in early if re.search("cuda|'step'|save_plot", source)]
