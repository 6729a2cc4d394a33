"""`quantize_module`: any module, its batches, and its packed file."""

import copy

import jax
import numpy as np
import pytest
import torch
from torch import nn

import roundel as rd
import torch_bridge as tb
from torch_bridge.quantized.batches import joined
from torch_bridge.quantized.cutting import cut

WIDTH, FORMAT = 16, "int3-g16"
QUICK = rd.RoundingConfig.preset("yaqa", model_steps=4, batch_size=4)
NEAREST = rd.RoundingConfig(start="nearest", steps=0, batch_size=4)


class Tagger(nn.Module):
    """Residual blocks over tokens, which mix them only through a masked mean."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(24, WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.dropout = nn.Dropout(0.5)
        self.head, self.pooler = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.register_buffer("gain", torch.rand(WIDTH) + 0.5)

    def forward(self, ids, attention_mask):
        x, kept = (self.table(ids) * self.gain).cumsum(-1) / 3, attention_mask[..., None]
        for block in self.blocks:
            x = x + block(self.dropout(x + (x * kept).sum(1, True) / kept.sum(1, True)).tanh())
        return {"logits": self.head(x), "pooled": self.pooler(x[:, 0])}


def sentences(seed, lengths=(5, 8, 6, 8), padding=0):
    generator = torch.Generator().manual_seed(seed)
    batches = []
    for length in lengths:
        ids = torch.randint(24, (4, length), generator=generator)
        mask = torch.arange(length) < torch.tensor([length, length - 1, 3, 2])[:, None]
        batches.append({"ids": ids.where(mask, padding), "attention_mask": mask.long()})
    return batches


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])


@pytest.fixture(scope="module")
def tagger():
    torch.manual_seed(0)
    return Tagger()


RULES = [("head", None), ("*", FORMAT)]


@pytest.fixture(scope="module")
def quantized(tagger, tmp_path_factory):
    out = tmp_path_factory.mktemp("packed") / "tagger.safetensors"
    return tb.quantize_module(tagger, sentences(0), RULES, out=out, config=QUICK, quiet=True), out


@torch.no_grad()
def divergence(module, original):
    (batch,) = sentences(1, [8])
    kept = batch["attention_mask"].bool()
    ours, theirs = (
        copy.deepcopy(m).eval()(**batch)["logits"][kept].log_softmax(-1) for m in (module, original)
    )
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def test_it_beats_nearest_rounding_and_leaves_the_original(tagger, quantized):
    result, nearest = quantized[0], copy.deepcopy(tagger)
    for block in nearest.blocks:
        block.weight.data = tb.to_torch(rd.quantize(tb.to_jax(block.weight), FORMAT))
    assert divergence(result.module, tagger) < 0.6 * divergence(nearest, tagger)

    torch.manual_seed(0)
    torch.testing.assert_close(tagger.state_dict(), Tagger().state_dict(), rtol=0, atol=0)
    assert tagger.training and result.module.training


def test_it_tells_what_stays_in_floats(tagger, quantized):
    result = quantized[0]
    assert list(result.weights) == [f"blocks.{n}.weight" for n in range(3)]
    assert {*result.weights, *result.floats} == dict(tagger.named_parameters()).keys()
    lines = str(result).splitlines()
    assert lines[0] == "Quantized: 3 tensors with 768 weights, at 4.00 bits."
    assert [line.split()[0] for line in lines[2:]] == [
        "table.weight",
        "head.weight",
        "pooler.weight",
    ]
    assert "a rule skips it" in lines[3] and "that the output needs" in lines[4]


def test_the_file_loads_into_a_fresh_module(quantized):
    result, out = quantized
    fresh = tb.load_quantized(Tagger(), out)
    torch.testing.assert_close(fresh.state_dict(), result.module.state_dict(), rtol=0, atol=0)
    assert rd.load(out)["blocks.0.weight"].nbytes == WIDTH * WIDTH // 2
    other = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"does not fit this Linear:\n  missing: weight"):
        tb.load_quantized(other, out)


def test_what_padding_holds_changes_no_bit(tagger, quantized):
    tuples = [tuple(batch.values()) for batch in sentences(0, padding=7)]
    again = tb.quantize_module(tagger, iter(tuples), RULES, mask=1, config=QUICK, quiet=True)
    jax.tree.map(np.testing.assert_array_equal, again.weights, quantized[0].weights)


class TimeMajor(nn.Module):
    """As in torch's attention, the first product has no residual and its length comes first."""

    def __init__(self):
        super().__init__()
        self.first, self.dead = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, attention_mask):
        y = self.first(x.transpose(0, 1)).transpose(0, 1)
        return y + self.dead(0 * y)


def test_a_lone_layer_is_solved_without_its_padding_and_a_fallback_is_named():
    module, x = TimeMajor(), torch.randn(8, 6, WIDTH).cumsum(-1)
    mask = (torch.arange(6) < 4).expand(8, 6)
    config, found = rd.RoundingConfig.preset("yaqa", model_steps=0), []
    for padding in 0, 9:
        batch = {"x": x.where(mask[..., None], padding), "attention_mask": mask}
        with pytest.warns(UserWarning, match=r"rounds 'dead\.weight' to nearest"):
            found.append(tb.quantize_module(module, batch, FORMAT, config=config, quiet=True))
    assert found[0].module.first.weight.equal(found[1].module.first.weight)


def test_a_bfloat16_network_with_tied_weights_and_batch_norm(tmp_path):
    def network():
        shared = nn.Conv1d(8, 8, 3, padding=1)
        return nn.Sequential(shared, nn.BatchNorm1d(8), nn.ReLU(), shared).bfloat16()

    module, signals = network(), torch.randn(4, 8, 6).bfloat16()
    module(signals)  # That moves its statistics.
    out = tmp_path / "packed"
    with pytest.warns(UserWarning, match="padded with zeros to the largest"):
        batches = [signals, signals[..., :3]]
        result = tb.quantize_module(module, batches, "int4-g8", out=out, config=NEAREST, quiet=True)
    expected = rd.quantize(tb.to_jax(module[0].weight), "int4-g8", axis=1)
    fresh = tb.load_quantized(network(), out)
    assert fresh[3].weight.equal(tb.to_torch(expected)) and list(result.weights) == ["0.weight"]
    assert fresh[1].running_mean.equal(module[1].running_mean)
    assert fresh[1].num_batches_tracked == 1


def test_segments_give_the_models_output_and_repeat():
    def model(params, inputs):
        x, mask = inputs[0] @ params["first"], inputs[1] > 0
        for name in "a", "b", "shared", "c", "shared":
            x = x + jax.nn.relu(x * mask) @ params[name].T
        return [x * np.arange(4.0), x.sum()]

    random = np.random.default_rng(0)
    names = ["first", "a", "b", "c", "shared"]
    params = {name: random.normal(size=(4, 4)).astype(np.float32) for name in names}
    inputs = list(random.normal(size=(2, 1, 4)).astype(np.float32))
    segments, constants = cut(model, *jax.eval_shape(lambda: (params, inputs)), names)
    weights = [[name for name in segment.params if name in params] for segment in segments]
    assert weights == [["first"], ["a"], ["b"], ["shared", "c"], []]
    assert segments[1].function == segments[2].function != segments[3].function

    def chained(params, inputs, x=()):
        for function, names, positions in segments:
            x = function(
                [(params | constants)[n] for n in names], x, [inputs[p] for p in positions]
            )
        return x

    for found, expected in zip(
        *(jax.jit(f)(params, inputs) for f in (chained, model)), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_torchs_padding_masks_are_true_at_padding():
    batches = [
        {"src": torch.ones(1, n, 2), "src_key_padding_mask": torch.arange(n)[None] >= 2}
        for n in (2, 3)
    ]
    data = joined(batches, None)
    assert data.mask.tolist() == [[True, True, False]] * 2
    assert data.arguments["src_key_padding_mask"].equal(~data.mask)


class TimeFirst(nn.Linear):
    def forward(self, x):
        return super().forward(x).cumsum(0)


@pytest.mark.parametrize(
    ("module", "batches", "options", "message"),
    [
        (nn.Linear(2, 2), [], {}, "There are no batches"),
        (nn.Linear(2, 2), [np.ones((2, 2))], {}, "Batch 0 is a ndarray"),
        (nn.Linear(2, 2), [(torch.ones(2, 2), torch.ones(2))], {}, "leave out labels"),
        (nn.Linear(2, 2), [(torch.ones(2, 2), torch.ones(3))], {}, "the same samples on axis 0"),
        (nn.Linear(2, 2), [torch.ones(2, 2), torch.ones(2, 1, 2)], {}, "Batch 1 has"),
        (nn.Linear(2, 2), torch.ones(2, 2), {"mask": "mask"}, "names no tensor"),
        (nn.Linear(2, 2), torch.ones(2, 2), {"output": "logits"}, "no floats .* under 'logits'"),
        (nn.Linear(2, 2), torch.ones(2, 2), {"out": "absent/file"}, "a folder that exists"),
        (nn.Linear(2, 2), torch.ones(2, 2), {"format": [("wieght", FORMAT)]}, "matches nothing"),
        (TimeFirst(2, 2), torch.ones(2, 2), {}, "batch_first=True"),
    ],
)
def test_bad_input_is_refused(module, batches, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tb.quantize_module(module, batches, quiet=True, **options)
