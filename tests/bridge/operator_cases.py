"""Families of (input shape, torch function) cases. Each family is exported and compiled once."""

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
M, ROW, IMAGE, VOLUME = (3, 4), (2, 4, 7), (2, 4, 5, 7), (1, 2, 4, 5, 3)
IDS = torch.tensor([[2, 0, 1, 1], [1, 2, 2, 0]])


def corners(x):
    """Whole numbers from -7 to 7 with the gradient of x, to land on kinks and make ties."""
    return x - x.detach() + torch.tensor([[0, 1, -1, 6], [3, -3, 0, 3], [7, 7, -7, 2]])


def written_in_place(x):
    y = x * 1
    y[:, 1:3].mul_(2)
    y[0] = 1
    y[1, ::2] = x[2, 1::2]
    y[x > 0.5] = -1
    y[torch.tensor([2, 0]), torch.tensor([1, 3])] += x[0, :2]
    return y.add_(x).relu_()


def without_gradient(x):
    with torch.no_grad():
        scale = x.abs().max()
    return x / scale * x.detach()


def rotary(x):
    pairs = torch.view_as_complex(x.reshape(3, 2, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones(2), torch.arange(2.0)))


def autocast(x):
    with torch.autocast("cpu", enabled=False):
        return x @ x.T


def attention(**options):
    return lambda x: F.scaled_dot_product_attention(x, x.cos(), x.sin(), **options)


def resized(mode, **options):
    return lambda x: F.interpolate(x, mode=mode, **options)


UNARY = "abs acos asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor frac \
log1p neg reciprocal round sigmoid sign sin sinh square tan tanh trunc"
POSITIVE = "acosh lgamma log log10 log2 rsqrt sqrt"
BINARY = "add sub rsub mul div atan2 copysign hypot logaddexp maximum minimum max min fmod \
remainder eq ne lt le gt ge logical_and logical_or logical_xor"
ACTIVATIONS = "celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid \
mish relu relu6 selu silu softplus softshrink softsign tanhshrink"

POINTWISE = {
    **{n: (M, lambda x, n=n: getattr(torch, n)(x / 4)) for n in UNARY.split()},
    **{n: (M, lambda x, n=n: getattr(torch, n)(x + 5)) for n in POSITIVE.split()},
    **{n: (M, lambda x, n=n: getattr(torch, n)(x[1:], x[0])) for n in BINARY.split()},
    **{n: (M, lambda x, n=n: getattr(F, n)(corners(x))) for n in ACTIVATIONS.split()},
    "gelu_tanh": (M, nn.GELU("tanh")),
    "prelu": (M, nn.PReLU(4)),
    "abs_at_zero": (M, lambda x: corners(x).abs()),
    "clamp": (M, lambda x: (corners(x).clamp(-1, 3), x.clamp_max(0.1), x.clamp(min=x[0] - 0.2))),
    "alpha": (M, lambda x: (torch.add(x, x[0], alpha=3), torch.sub(x, x[0], alpha=2), 2 - x)),
    "powers": (M, lambda x: (x**2, x**3.0, 2**x, (x + 5) ** -0.5, (x + 5) ** x)),
    "where": (M, lambda x: (torch.where(x > 0, x, 2.0), x.masked_fill(~(x > 0) | (x > 1), -9))),
    "integers": (M, lambda x: [x.sum() * y for y in (IDS / 2, -IDS // 2, -IDS % 2, IDS << 1)]),
    "truncating": (M, lambda x: [torch.div(y, 2, rounding_mode="trunc") for y in (-IDS, 5 * x)]),
    "not_finite": (M, lambda x: (x.log().isnan(), (1 / corners(x)).isinf(), x.nan_to_num())),
    "rewritten": (M, lambda x: (x.lerp(x * x, 0.3), x.addcmul(x, x, value=2), x.sigmoid().logit())),
}

SHAPES = {
    "views": (ROW, lambda x: x.flatten(1).unflatten(1, (7, 4)).unsqueeze(0).squeeze().view(-1, 2)),
    "axes": (ROW, lambda x: (x.permute(2, 0, 1), x.mT, x[0].t(), x.movedim(0, -1))),
    "copies": (M, lambda x: (x.expand(2, -1, -1), x.repeat(2, 1, 2), x.repeat_interleave(2, 1))),
    "joins": (M, lambda x: (torch.cat([x, torch.empty(0), x], -1), torch.stack([x, -x], 1))),
    "splits": (ROW, lambda x: (x.split(3, 2), x.split([1, 3], 1), x.chunk(2, -1), x.unbind())),
    "reorder": (M, lambda x: (x.flip(0, 1), x.roll(5), x.roll((1, -1), (0, 1)), x.diff())),
    "triangles": (M, lambda x: (x.tril(), x.triu(1), x.diagonal(1), torch.eye(3) @ x)),
    "casts": (M, lambda x: ((3 * x).long(), x.bool(), x.half().float(), x.type_as(IDS))),
    "new": (M, lambda x: (x.new_ones(2), x.new_full((2,), 3), torch.full_like(x, 2) * x)),
    "ranges": (M, lambda x: (torch.arange(1, 9, 2) * x, torch.linspace(0, 1, 4) * x)),
    "grid": (M, lambda x: torch.meshgrid(x[0], x[:, 0], indexing="ij")),
    "windows": (IMAGE, lambda x: (x.unfold(2, 3, 2), F.unfold(x, 2, padding=1))),
    "fold": ((1, 8, 6), lambda x: F.fold(x, (3, 4), 2)),
    "shuffles": (IMAGE, lambda x: (F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2))),
    "slices": (ROW, lambda x: (x[1, ::2, -3:], x[..., None, 9:], x[:, -1], x.narrow(2, 1, 3))),
    "index": (ROW, lambda x: (x[:, IDS], x[IDS % 2, :, -IDS], x.index_select(2, IDS[0]))),
    "gather": (M, lambda x: (x.gather(0, IDS[:, :3]), x.take_along_dim(IDS, 0))),
    "scatter": (M, lambda x: (x.scatter(0, IDS, x[1:] ** 2), x.scatter(1, IDS, 2.0))),
    "scatter_add": (M, lambda x: (x.scatter_add(1, IDS, x[1:]), x.index_add(1, IDS[0], x * x))),
    "scatter_reduce": (
        M,
        lambda x: [
            x.scatter_reduce(1, IDS, x[1:], r, include_self=False) for r in ("mean", "amax")
        ],
    ),
    "embedding": (M, lambda x: F.embedding(IDS, x, padding_idx=1, scale_grad_by_freq=True)),
    "masked_scatter": (M, lambda x: x.masked_scatter(x[0] > 0, x.T * 2)),
    "bucketize": (
        M,
        lambda x: [torch.bucketize(corners(x), IDS[0].sort()[0], right=r) for r in (False, True)],
    ),
    "searchsorted": (
        M,
        lambda x: (
            torch.searchsorted(x.sort()[0], x * 2, side="right"),
            torch.searchsorted(corners(x)[0], 1, sorter=corners(x)[0].argsort()),
        ),
    ),
    "bags": (
        M,
        lambda x: [
            F.embedding_bag(IDS.flatten(), x, torch.tensor([0, 3, 3]), mode=mode, padding_idx=0)
            for mode in ("mean", "max")
        ],
    ),
    "weighted_bags": (M, lambda x: F.embedding_bag(IDS, x, mode="sum", per_sample_weights=x[1:])),
    "strided": (M, lambda x: (x.as_strided((3, 2), (2, 3), 1), x.T[1:].as_strided((2,), (4,)))),
    "bits": (M, lambda x: (x.view(torch.int32) >> 23, x.view(torch.uint8), IDS.int() << IDS)),
    "one_hot": (M, lambda x: F.one_hot(IDS, 4) * x[0]),
    "in_place": (M, written_in_place),
    "no_grad": (M, without_gradient),
    "complex": (M, rotary),
    "autocast": (M, autocast),
}

REDUCTIONS = {
    "sums": (ROW, lambda x: (x.sum(), x.mean((0, -1), True), x.prod(1), (x > 0).sum(0))),
    "running": (M, lambda x: (x.cumsum(1), x.cumprod(0), (x > 0).cumsum(1), x.logsumexp(1))),
    "ties": (M, lambda x: (corners(x).max(1), corners(x).amax(1), corners(x).max(), x.min(0))),
    "positions": (M, lambda x: (x.argmax(), x.argmin(1, True), (x > 0).any(0), (x > 0).all())),
    "spread": (ROW, lambda x: (x.var(), x.std(1), x.var(2, False), torch.var_mean(x, (0, 1)))),
    "norms": (M, lambda x: (x.norm(), x.norm(1, 0), x.norm(torch.inf, 1), F.normalize(x))),
    "norm_at_zero": (M, lambda x: (x - x.detach()).norm()),
    "order": (M, lambda x: (x.sort(0, True), x.argsort(), x.topk(2), x.topk(2, 0, False))),
    "softmax": (M, lambda x: (x.softmax(0), x.log_softmax(-1))),
    "cross_entropy": (M, lambda x: F.cross_entropy(x.T, IDS[0], ignore_index=0)),
    "smoothed": (M, lambda x: F.cross_entropy(x.T, IDS[0], label_smoothing=0.1)),
    "losses": (M, lambda x: [f(x, x.sigmoid()) for f in (F.mse_loss, F.l1_loss, F.huber_loss)]),
    "binary_loss": (M, lambda x: F.binary_cross_entropy_with_logits(x, x.detach().sigmoid())),
    "distances": (M, lambda x: (torch.cdist(x, x[1:] * 2), torch.cdist(x, x, 1))),
    "fourier": (M, lambda x: torch.fft.irfft(torch.fft.rfft(x, 6, norm="ortho")[:, :3])),
    "fourier_2d": (
        ROW,
        lambda x: (
            torch.fft.irfft2(torch.fft.rfft2(x, norm="forward") * x[..., :4], (4, 7)),
            torch.fft.ifftn(torch.fft.fft2(x, (3, 5))).imag,
        ),
    ),
    "medians": (M, lambda x: (x.median(1), corners(x).median(), x.nanmedian(0), x.kthvalue(2))),
    "records": (M, lambda x: (corners(x).cummax(1), corners(x).cummin(0), x.logcumsumexp(1))),
    "native_layer_norm": (M, lambda x: torch.native_layer_norm(x, [4], x[0], x[1], 0.1)),
    "native_group_norm": (
        ROW,
        lambda x: torch.native_group_norm(x, x[0, 0, :4], None, 2, 4, 7, 2, 0.1)[0],
    ),
    "cosine": (M, lambda x: F.cosine_similarity(x, x * x)),
    "layer_norm": (IMAGE, nn.LayerNorm((5, 7), eps=0.1)),
    "rms_norm": (ROW, nn.RMSNorm(7)),
    "group_norm": (IMAGE, nn.GroupNorm(2, 4)),
    "batch_norm": (IMAGE, nn.BatchNorm2d(4).eval()),
    "batch_norm_training": (ROW, nn.BatchNorm1d(4)),
    "instance_norm": (IMAGE, nn.InstanceNorm2d(4, affine=True)),
    "response_norm": (ROW, nn.LocalResponseNorm(3)),
}

PRODUCTS = {
    "linear": (ROW, nn.Linear(7, 3)),
    "matmul": (ROW, lambda x: (x @ x[0].T, x @ x[0, 0], x.bmm(x.mT), x[0, 0] @ x[1, 1])),
    "addmm": (M, lambda x: torch.addmm(x[:, 0], x, x.T, beta=2, alpha=3)),
    "einsum": (ROW, lambda x: (torch.einsum("bij,bkj->ik", x, x), x[0, 0].outer(x[1, 0]))),
    "bilinear": (M, lambda x: F.bilinear(x, x[:, 1:], torch.stack([x.T, x.T**2]), x[0, :2])),
    "conv1d": (ROW, nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2)),
    "conv2d": (IMAGE, nn.Conv2d(4, 4, 3, padding="same", groups=4, padding_mode="reflect")),
    "conv2d_same": (IMAGE[1:], nn.Conv2d(4, 2, (3, 5), padding="same", bias=False)),
    "conv3d": (VOLUME, nn.Conv3d(2, 3, 2, stride=(1, 2, 1))),
    "transposed1d": (ROW, nn.ConvTranspose1d(4, 6, 3, 3, 1, 2, groups=2, dilation=2)),
    "transposed2d": (IMAGE, nn.ConvTranspose2d(4, 3, (2, 3), 2, (0, 3), (1, 0))),
    "transposed3d": (VOLUME, nn.ConvTranspose3d(2, 2, 2, 2)),
    "weight_norm_back": (ROW, nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 2, 3), dim=-2)),
    "weight_norm": (ROW, nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 2, 3), dim=2)),
    "causal": (IMAGE, attention(is_causal=True, scale=0.3)),
    "long_causal": ((1, 1, 300, 2), attention(is_causal=True)),
    "causal_with_few_keys": (
        (1, 1, 300, 2),
        lambda x: F.scaled_dot_product_attention(x, x[:, :, :140], x[:, :, 160:], is_causal=True),
    ),
    "blind_query": (IMAGE, attention(attn_mask=torch.ones(5, 5).tril(-1).bool())),
    "added_mask": (IMAGE, attention(attn_mask=torch.randn(5, 5))),
    "grouped_queries": (
        IMAGE,
        lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True),
    ),
    "encoder": ((2, 3, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()),
    "lstm": (ROW, nn.LSTM(7, 3, 2, bidirectional=True, batch_first=True)),
    "projected_lstm": (ROW, nn.LSTM(7, 3, proj_size=2, bias=False)),
    "gru": (ROW, nn.GRU(7, 3)),
    "rnn": (ROW, nn.RNN(7, 3, nonlinearity="relu")),
    "lstm_cell": (M, nn.LSTMCell(4, 2)),
}

RESAMPLING = {
    "max_pool1d": (ROW, nn.MaxPool1d(2, ceil_mode=True)),
    "max_pool2d": (IMAGE, nn.MaxPool2d(3, 2, 1)),
    "max_pool_ties": (M, lambda x: F.max_pool2d(corners(x)[None], 2, 1)),
    "max_pool_dilated": (IMAGE, nn.MaxPool2d(2, 2, 1, dilation=2, ceil_mode=True)),
    "max_pool_indices": (VOLUME, nn.MaxPool3d(2, padding=1, return_indices=True)),
    "max_unpool": (
        (1, 2, 4, 6),
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    ),
    "avg_pool1d": (ROW, nn.AvgPool1d(4, 3, 1, ceil_mode=True)),
    "avg_pool2d": (IMAGE, nn.AvgPool2d(3, (3, 2), 1, ceil_mode=True, count_include_pad=False)),
    "avg_pool3d": (VOLUME, nn.AvgPool3d(2, divisor_override=3)),
    "adaptive_avg": (IMAGE, lambda x: [F.adaptive_avg_pool2d(x, s) for s in (1, (3, 9))]),
    "adaptive_max": (
        IMAGE,
        lambda x: (F.adaptive_max_pool2d(x, 3), F.adaptive_max_pool1d(x[0], 2)),
    ),
    **{
        f"pad_{mode}": (IMAGE, lambda x, mode=mode: F.pad(x, (2, 1, -1, 3), mode))
        for mode in ("constant", "reflect", "replicate", "circular")
    },
    "nearest": (IMAGE, resized("nearest", size=(13, 3))),
    "nearest_by_factor": (ROW, resized("nearest", scale_factor=1.7)),
    "nearest_just_larger": (IMAGE, resized("nearest", scale_factor=(1.1, 2.1))),
    "nearest_exact": (VOLUME, resized("nearest-exact", size=(3, 7, 4))),
    "linear": (ROW, resized("linear", scale_factor=1.5)),
    "bilinear": (IMAGE, resized("bilinear", size=(8, 3))),
    "bilinear_same_size": (IMAGE, resized("bilinear", scale_factor=(1.1, 2))),
    "aligned": (IMAGE, resized("bilinear", size=(1, 9), align_corners=True)),
    "bicubic": (IMAGE, resized("bicubic", size=(8, 4))),
    "trilinear": (VOLUME, resized("trilinear", scale_factor=2)),
    "area": (IMAGE, resized("area", size=(2, 3))),
    "antialiased": (IMAGE, resized("bilinear", size=(2, 9), antialias=True)),
    "antialiased_cubic": (IMAGE, resized("bicubic", size=(7, 3), antialias=True)),
    "grid_sample": (IMAGE, lambda x: F.grid_sample(x, x[..., :2] / 2, align_corners=False)),
}

FAMILIES = {
    "pointwise": POINTWISE,
    "shapes": SHAPES,
    "reductions": REDUCTIONS,
    "products": PRODUCTS,
    "resampling": RESAMPLING,
}
