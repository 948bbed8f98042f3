"""Torch models for `labkit check torch_cases.py:NAME`; expected.tsv has the arguments."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


@torch.library.custom_op("cases::decay_scan", mutates_args=())
def decay_scan(x: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
    """Stands for a fused kernel. Its body is plain torch, and the exporter does not look inside."""
    state, rows = torch.zeros_like(x[:, 0]), []
    for step in range(x.shape[1]):
        state = state * keep + x[:, step]
        rows.append(state)
    return torch.stack(rows, 1)


@decay_scan.register_fake
def _(x, keep):
    return torch.empty_like(x)


class ScanBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(8, 16), nn.Linear(16, 4)
        self.keep = nn.Parameter(torch.randn(16))

    def forward(self, x):
        return self.after(decay_scan(self.before(x), self.keep.sigmoid()))


def custom_op():
    torch.manual_seed(0)
    return ScanBlock().eval(), torch.randn(2, 6, 8)


class NativeShrink(torch.autograd.Function):
    """Stands for a compiled extension: the work happens in memory that torch cannot follow."""

    @staticmethod
    def forward(ctx, x):
        values = x.detach().cpu().numpy()
        return torch.from_numpy(values / (1 + abs(values))).to(x.device)

    @staticmethod
    def symbolic(g, x):
        return g.op("Softsign", x)


class ExtensionBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        return self.second(NativeShrink.apply(self.first(x)))


def symbolic_function():
    torch.manual_seed(0)
    return ExtensionBlock().eval(), torch.randn(1, 3, 10, 10)


class ComplexRotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        angles = torch.arange(12.0)[:, None] * 100 ** -torch.linspace(0, 1, 4)
        self.turns = torch.polar(torch.ones(12, 4), angles)  # a plain attribute, not a buffer

    def rotate(self, t, copies):
        pairs = torch.view_as_complex(t.reshape(*t.shape[:-1], 4, 2))
        return torch.view_as_real(pairs * self.turns.to(t.device).repeat(copies, 1)).flatten(-2)

    def forward(self, x, memory):
        q = self.qkv(x)[..., :16].unflatten(-1, (2, 8)).transpose(1, 2)
        k, v = self.qkv(memory)[..., 16:].unflatten(-1, (2, 2, 8)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(
            self.rotate(q, 1), self.rotate(k, k.shape[2] // 12), v
        )


def complex_rope():
    torch.manual_seed(0)
    return ComplexRotary().eval(), (torch.randn(1, 12, 16), torch.randn(1, 24, 16))


class PyramidPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.mix = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(12, 2, 1)

    def forward(self, x):
        x = self.stem(x)
        levels = [F.adaptive_avg_pool2d(x, bins) for bins in (3, 6)]
        levels = [F.interpolate(level, x.shape[2:], mode="bilinear") for level in levels]
        return self.mix(torch.cat([x, *levels], 1))


def pyramid_pool():
    torch.manual_seed(0)
    return PyramidPool().eval(), torch.randn(1, 3, 20, 20)


class PackedTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.tags = nn.LSTM(6, 16, batch_first=True, bidirectional=True), nn.Linear(32, 3)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        y, _ = pad_packed_sequence(self.rnn(packed)[0], batch_first=True, total_length=x.shape[1])
        return self.tags(y)


def packed_lstm():
    torch.manual_seed(0)
    return PackedTagger().eval(), (torch.randn(3, 7, 6), torch.tensor([4, 7, 2]))


def packed_gru():
    model, example = packed_lstm()
    model.rnn = nn.GRU(6, 16, batch_first=True, bidirectional=True)
    return model.eval(), example


class RefineChosen(nn.Module):
    """Every input and output has a fixed size; only the rows in between are counted by the data."""

    def __init__(self):
        super().__init__()
        self.embed, self.refine, self.head = nn.Linear(5, 16), nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, points):
        features = self.embed(points)
        chosen = points[:, 0] > 0
        result = features.clone()
        result[chosen] = self.refine(features[chosen]).relu()
        return self.head(result)


def mask_assign():
    torch.manual_seed(0)
    return RefineChosen().eval(), torch.randn(20, 5)


class Unproject(nn.Module):
    def __init__(self):
        super().__init__()
        self.depth = nn.Conv2d(3, 1, 3, padding=1)
        rows, columns = torch.meshgrid(torch.arange(8.0), torch.arange(8.0), indexing="ij")
        self.register_buffer("pixels", torch.stack([columns, rows, torch.ones(8, 8)]).flatten(1))

    def forward(self, image, camera):
        rays = torch.linalg.inv(camera) @ self.pixels
        return rays * F.softplus(self.depth(image)).flatten(2)


def camera_inverse():
    torch.manual_seed(0)
    camera = torch.tensor([[9.0, 0, 4], [0, 11, 3.5], [0, 0, 1]]) + 0.02 * torch.randn(2, 3, 3)
    return Unproject().eval(), (torch.randn(2, 3, 8, 8), camera)


class StreamingConv(nn.Module):
    """Each call continues the last one, through a buffer that forward overwrites."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 5)
        self.register_buffer("tail", torch.zeros(1, 4, 4))

    def forward(self, chunk):
        joined = torch.cat([self.tail, chunk], 2)
        self.tail.copy_(joined[..., -4:].detach())
        return self.conv(joined)


def stream_state():
    torch.manual_seed(0)
    return StreamingConv().eval(), torch.randn(1, 4, 8)


class SpectrumToWave(nn.Module):
    def __init__(self):
        super().__init__()
        self.spectrum = nn.Conv1d(10, 34, 3, padding=1)
        self.register_buffer("window", torch.hann_window(32))

    def forward(self, mel):
        level, phase = self.spectrum(mel).chunk(2, 1)
        return torch.istft(level.exp() * torch.exp(1j * phase), 32, 8, window=self.window)


def istft_head():
    torch.manual_seed(0)
    return SpectrumToWave().eval(), torch.randn(1, 10, 12)


class PolarToWave(SpectrumToWave):
    def forward(self, mel):
        level, phase = self.spectrum(mel).chunk(2, 1)
        return torch.istft(torch.polar(level.exp(), phase), 32, 8, window=self.window)


def istft_polar():
    torch.manual_seed(0)
    return PolarToWave().eval(), torch.randn(1, 10, 12)


class StretchedPositions(nn.Module):
    """A table of positions is resized by a factor that Python works out from the image's size."""

    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 8, 7, 7), nn.Linear(8, 2)
        self.table = nn.Parameter(torch.randn(1, 8, 5, 5))

    def forward(self, x):
        tokens = self.patches(x)
        factors = [float(side + 0.1) / math.sqrt(25) for side in tokens.shape[2:]]
        table = F.interpolate(self.table, scale_factor=factors, mode="bicubic")
        return self.head((tokens + table).flatten(2).transpose(1, 2))


def pos_embed():
    torch.manual_seed(0)
    return StretchedPositions().eval(), torch.randn(1, 3, 42, 42)


class Durations(nn.Module):
    """The number of frames is the sum of the durations that the model predicts."""

    def __init__(self):
        super().__init__()
        self.embed, self.duration = nn.Embedding(30, 8), nn.Linear(8, 1)
        self.decode = nn.Conv1d(8, 4, 3, padding=1)

    def forward(self, tokens):
        text = self.embed(tokens)
        ends = (1 + 3 * self.duration(text).sigmoid()).ceil().cumsum(1)
        frames = torch.arange(ends.max().long(), device=tokens.device)
        before = (frames < ends).float()
        owner = before - F.pad(before, (0, 0, 1, 0))[:, :-1]
        return self.decode(text.transpose(1, 2) @ owner)


def durations():
    torch.manual_seed(0)
    return Durations().eval(), torch.randint(30, (1, 9))


class StyledConv(nn.Module):
    """Each sample has its own kernel, so the batch is folded into the groups."""

    def __init__(self):
        super().__init__()
        self.gain, self.kernel = nn.Linear(6, 4), nn.Parameter(torch.randn(8, 4, 3, 3))

    def forward(self, x, style):
        batch = x.shape[0]
        kernels = self.kernel * (1 + self.gain(style))[:, None, :, None, None]
        kernels = kernels * kernels.square().sum((2, 3, 4), keepdim=True).rsqrt()
        y = F.conv2d(x.flatten(0, 1)[None], kernels.flatten(0, 1), padding=1, groups=batch)
        return y.reshape(batch, 8, *x.shape[2:])


def styled_conv():
    torch.manual_seed(0)
    return StyledConv().eval(), (torch.randn(2, 4, 8, 8), torch.randn(2, 6))
