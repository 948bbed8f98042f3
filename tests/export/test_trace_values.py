"""A trace is refused if Python reads a size that the data decides, and for no other size."""

from functools import partial

import pytest
import torch

from labkit.engine.export.failures import ValueRead
from labkit.engine.export.tracing import export_by_tracing

X = torch.arange(48.0).reshape(6, 8)


def written_back(x, rows):
    y = x.clone()
    y[rows] = x[rows] * 2
    return y


DECIDED = {
    "nonzero": lambda _, rows: len(rows.nonzero()),
    "a column": lambda _, rows: len(rows.nonzero()[:, 0]),
    "a tuple": lambda _, rows: len(rows.nonzero(as_tuple=True)[0]),
    "where": lambda _, rows: len(torch.where(rows)[0]),
    "unique": lambda x, _: len(x.argmax(1).unique()),
    "computed on": lambda x, rows: len(x[rows].relu() @ torch.ones(8, 3)),
    "gathered": lambda x, rows: int(x[rows.nonzero().flatten()].shape[0]),
    "turned": lambda x, rows: int(x[rows].T.shape[-1]),
    "a second axis": lambda x, rows: int(x.T[:, rows].exp().shape[1]),
    "joined": lambda x, rows: len(torch.cat([x, x[rows]])),
    "flattened": lambda x, rows: len(x[rows].flatten()),
    "empty": lambda x, rows: 1 if (x[rows] + 1).numel() == 0 else 2,
    "made to its size": lambda x, rows: len(torch.zeros(x[rows].shape[0], 3)),
    "sliced to a count": lambda x, rows: len(x[: rows.sum()]),
    "counted up": lambda _, rows: len(torch.arange(rows.sum())),
    "repeated": lambda x, rows: len(x.repeat_interleave(rows.long(), 0)),
    "looped over": lambda x, rows: sum(x[i] for i in rows.nonzero().flatten()),
}
FIXED = {
    "its width": lambda x, rows: int(x[rows].relu().shape[1]),
    "its heads": lambda x, rows: int(x[rows].reshape(-1, 2, 4).shape[-1]),
    "summed": lambda x, rows: len(x[rows].sum(0)),
    "written back": lambda x, rows: len(written_back(x, rows)),
    "added back": lambda x, rows: len(x.index_add(0, rows.nonzero()[:, 0], x[rows])),
    "a constant mask": lambda x, _: len(x[torch.arange(6) > 2].relu()),
    "one row": lambda x, rows: len(x[rows.sum() - 1]),
    "sliced by a size": lambda x, _: len(x[: torch._shape_as_tensor(x)[0] - 1]),
}


def trace(read, least, folder):
    class Reading(torch.nn.Module):
        def forward(self, x):
            return x * read(x, x[:, 0] >= least)

    export = partial(torch.onnx.export, args=(X,), input_names=["x"])
    return export_by_tracing(export, Reading().eval(), {"x": X}, {}, 18, folder)[0]


@pytest.mark.parametrize("least", [0, 24, 40, 99], ids=["all rows", "three", "one", "none"])
@pytest.mark.parametrize("name", DECIDED)
def test_a_size_that_the_data_decides_is_not_frozen(name, least, tmp_path):
    with pytest.raises(ValueRead):
        trace(DECIDED[name], least, tmp_path)


@pytest.mark.parametrize("least", [0, 24, 40], ids=["all rows", "three", "one"])
@pytest.mark.parametrize("name", FIXED)
def test_a_fixed_size_beside_a_selection_may_be_read(name, least, tmp_path):
    assert [node.op_type for node in trace(FIXED[name], least, tmp_path).graph][-1] == "Mul"


def test_torchvisions_nms_is_traced_and_what_it_keeps_is_a_selection(tmp_path):
    ops = pytest.importorskip("torchvision.ops")

    def kept(x, rows):
        return ops.batched_nms(x[rows, :4], x[rows, 4], x[rows].argmax(1), 0.5)

    graph = trace(lambda x, rows: kept(x, rows).sum(), 24, tmp_path).graph
    assert "NonMaxSuppression" in [node.op_type for node in graph.all_nodes()]
    with pytest.raises(ValueRead):
        trace(lambda x, _: len(kept(x, slice(None))), 24, tmp_path)
