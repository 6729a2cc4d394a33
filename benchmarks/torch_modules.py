"""`quantize_module` on a ResNet-50, a ViT and a sentence encoder, beside nearest rounding.

python -m benchmarks.torch_modules --text valid.txt

The images are crops of the photographs that scikit-learn and scikit-image ship, so install both.
No held-out crop is of a photograph that calibration sees. The packed file is loaded into a
copy of the model, and scored in torch.
"""

import copy
import importlib.util
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import huggingface_hub
import numpy as np
import torch
import transformers
import typer
from PIL import Image

import roundel as rd
import torch_bridge

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
}
SAMPLES = {"minilm": 128, "resnet": 16, "vit": 8}
CALIBRATION = ("china.jpg", "astronaut.png", "chelsea.png", "rocket.jpg", "coins.png", "grass.png")
HELD_OUT = ("flower.jpg", "coffee.png", "motorcycle_left.png", "camera.png", "brick.png", "ihc.png")
BATCH, SIDE, LONGEST = 4, 224, 48
Batch = Mapping[str, torch.Tensor]


class SentenceEncoder(torch.nn.Module):
    """The mean of a sentence's tokens at unit length, as sentence-transformers has it."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.model(input_ids, attention_mask).last_hidden_state
        return torch.nn.functional.normalize((tokens * attention_mask[..., None]).sum(1))


def main(
    text: Path | None = None,
    models: str = "minilm,resnet,vit",
    format: str = "int3-g64",
    samples: int | None = None,
    held_out: int = 24,
    model_steps: int = 4,
) -> None:
    """--text is WikiText-2's validation text. --samples replaces each model's own number.

    --held-out is the number of images that are scored. Eight times as many sentences are.
    """
    keys = models.split(",")
    if set(keys) - set(MODELS) or ("minilm" in keys and text is None):
        raise typer.BadParameter(f"--models takes {', '.join(MODELS)}; minilm needs --text.")
    transformers.logging.set_verbosity_error()
    for key in keys:
        name, count = MODELS[key], samples or SAMPLES[key]
        if key == "minilm":
            module, scored = SentenceEncoder(name), 8 * held_out
            calibration, test = sentences(name, text, count, scored)
            rules, size = format, 4 * BATCH
        else:
            module = transformers.AutoModelForImageClassification.from_pretrained(name)
            scored, size = held_out, BATCH
            calibration, test = crops(name, CALIBRATION, count), crops(name, HELD_OUT, scored)
            # As is usual, the first convolution and the classifier stay in floats.
            first = "embedder" if key == "resnet" else "patch_embeddings"
            rules = [(first, None), ("classifier", None), ("*", format)]
        config = rd.RoundingConfig.preset("yaqa", model_steps=model_steps, batch_size=size)
        print(f"{name}, {format}: {count} samples calibrate, and {scored} others are scored")
        compare(module.eval(), calibration, test, rules, config)


def compare(
    module: torch.nn.Module,
    calibration: list[Batch],
    test: list[Batch],
    rules: object,
    config: rd.RoundingConfig,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "packed.safetensors")
        result = torch_bridge.quantize_module(module, calibration, rules, out=out, config=config)
        floats = sum(x.nbytes for x in module.state_dict().values())
        print(f"{result}\n  file: {out.stat().st_size / 1e6:.1f} MB of {floats / 1e6:.1f} MB")
        weights = result.weights
        del result
        other = torch_bridge.load_quantized(copy.deepcopy(module), out)
    truth = outputs(module, test)
    print(f"  quantize_module: {score(outputs(other, test), truth, module)}")
    for name, weight in weights.items():
        values = torch_bridge.to_jax(module.get_parameter(name))
        nearest = rd.quantize(values, weight.format, axis=weight.axis)
        other.get_parameter(name).data = torch_bridge.to_torch(nearest)
    print(f"  nearest:         {score(outputs(other, test), truth, module)}")


@torch.no_grad()
def outputs(module: torch.nn.Module, batches: list[Batch]) -> torch.Tensor:
    results = [module(**batch) for batch in batches]
    return torch.cat([getattr(result, "logits", result) for result in results])


def score(found: torch.Tensor, truth: torch.Tensor, module: torch.nn.Module) -> str:
    if isinstance(module, SentenceEncoder):
        cosines = (found * truth).sum(-1)
        return f"cosine similarity {cosines.mean():.4f}, and {cosines.min():.4f} at least"
    ours, theirs = found.log_softmax(-1), truth.log_softmax(-1)
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
    divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean()
    return f"top-1 agreement {agreement:.1%}, KL {divergence:.4f}"


def sentences(name: str, text: Path, count: int, scored: int) -> tuple[list[Batch], list[Batch]]:
    """Sentences spread over each half of the text. Batches differ in length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    lines = [line for line in text.read_text("utf-8").splitlines() if "=" not in line]
    every = [f"{x.strip()} ." for line in lines for x in line.split(" . ") if len(x.split()) > 5]
    half = len(every) // 2

    def batches(pool: list[str], count: int) -> list[Batch]:
        chosen = [pool[n * len(pool) // count] for n in range(count)]
        options = {"padding": True, "truncation": True, "max_length": LONGEST}
        return [
            tokenizer(
                chosen[n : n + BATCH], return_token_type_ids=False, return_tensors="pt", **options
            )
            for n in range(0, count, BATCH)
        ]

    return batches(every[:half], count), batches(every[half:], scored)


def crops(name: str, photographs: tuple[str, ...], count: int) -> list[Batch]:
    """Random squares of half to all of a photograph's shorter side."""
    settings = huggingface_hub.hf_hub_download(name, "preprocessor_config.json")
    mean, std = (json.loads(Path(settings).read_text())[f"image_{x}"] for x in ("mean", "std"))
    images, random, squares = [photograph(x) for x in photographs], np.random.default_rng(0), []
    for number in range(count):
        image = images[number % len(images)]
        side = random.uniform(0.5, 1) * min(image.size)
        left, top = (random.uniform(0, length - side) for length in image.size)
        squares.append(image.resize((SIDE, SIDE), box=(left, top, left + side, top + side)))
    pixels = torch.tensor((np.stack(squares) / 255 - mean) / std, dtype=torch.float32)
    return [{"pixel_values": batch} for batch in pixels.permute(0, 3, 1, 2).split(BATCH)]


def photograph(name: str) -> Image.Image:
    for package, folder in ("sklearn", "datasets/images"), ("skimage", "data"):
        spec = importlib.util.find_spec(package)
        if spec and (path := Path(spec.origin).parent / folder / name).exists():
            return Image.open(path).convert("RGB")
    raise typer.BadParameter(f"{name} is not there. Run: pip install scikit-learn scikit-image")


if __name__ == "__main__":
    typer.run(main)
