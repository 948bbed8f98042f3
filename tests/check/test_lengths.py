"""A batch that comes with its lengths is right on lengths that the check did not see."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import labkit
from labkit.base.records.bundle import read_manifest

X, SEEN = torch.randn(3, 7, 6, generator=torch.manual_seed(0)), torch.tensor([7, 4, 2])
UNSEEN = [torch.tensor(each) for each in ([5, 3, 3], [7, 7, 7], [2, 2, 2])]
RANGE = "x:1x2x6/3x7x6/8x30x6,lengths:1/3/8"


class Unpacking(nn.Module):
    def __init__(self, kind=nn.GRU, sorts=True, **padding):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.rnn, self.last = nn.Linear(6, 6), kind(6, 16), nn.Linear(16, 3)
        self.sorts, self.padding = sorts, padding

    def forward(self, x, lengths):
        packed = pack_padded_sequence(self.first(x), lengths, True, not self.sorts)
        y, lengths = pad_packed_sequence(self.rnn(packed)[0], **self.padding)
        inside = torch.arange(y.shape[0])[:, None] < lengths
        return self.last(y), y.mean(0), inside


class Strided(Unpacking):
    def forward(self, x, lengths):
        return super().forward(x[:, 1::2], lengths // 2)


class Masking(nn.Module):
    def forward(self, x, lengths):
        inside = torch.arange(lengths.max(), device=x.device) < lengths[:, None]
        return (x[:, : inside.shape[1]].tanh() * inside[..., None],)


class BatchFirst(Unpacking):
    def forward(self, x, lengths):
        packed = self.rnn(pack_padded_sequence(x, lengths, True))[0]
        y, _ = pad_packed_sequence(packed, True, -2.0)
        return (y.reshape(int(y.shape[0]), -1),)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "model",
    [Unpacking(), Unpacking(total_length=9), Unpacking(padding_value=-1.0), BatchFirst()],
    ids=["to the longest", "past the input", "with a value", "batch first"],
)
def test_an_export_pads_as_torch_does(model, tmp_path):
    given = {"x": X, "lengths": SEEN}
    export = labkit.export_onnx(model.eval(), given, tmp_path / "m.onnx", trace=True)
    for lengths in (*UNSEEN, torch.tensor([1, 1, 1])):
        ours = labkit.run_onnx(export, given | {"lengths": lengths}).values()
        for one, its in zip(ours, model(X, lengths), strict=True):
            torch.testing.assert_close(torch.tensor(one), its.detach())


@pytest.mark.tensorrt
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options", "engines"),
    [
        (Unpacking(sorts=False), {"shapes": RANGE}, 2),
        (Strided(), {"shapes": RANGE}, 2),
        (Unpacking(nn.LSTM), {"precision": "fp16", "shapes": RANGE}, 2),
        (Unpacking(total_length=7), {"precision": "fp16"}, 1),
        (Masking(), {}, 2),
    ],
    ids=["sorted", "strided", "fp16", "a total length", "a mask"],
)
def test_a_bundle_takes_any_lengths_in_tensorrt(check, model, options, engines, this_board):
    result = check(model.eval(), (X, SEEN), **options)
    assert result.bundle and not result.outside, repr(result)
    manifest = read_manifest(result.bundle)
    assert len(manifest.parts) == engines and "lengths" not in manifest.values
    if this_board.gpu:
        loaded = labkit.load(result.bundle)
        for lengths in UNSEEN:
            for ours, its in zip(loaded(X, lengths), model(X, lengths), strict=True):
                labkit.compare(ours, its.detach(), "fp16").require()
