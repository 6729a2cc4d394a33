"""Fine-tune a Hugging Face language model with 4-bit weights in JAX, and hand it back to torch.

python examples/hugging_face_4bit.py --text mine.txt --out smol-4bit

It needs roundel's `llm` extra. The folder is a plain checkpoint whose layers hold 4-bit values.
"""

from pathlib import Path
from pydoc_data.topics import topics

import jax
import optax
import torch
import transformers
import typer

import roundel as rd
import torch_bridge

Weights = dict[str, jax.Array]
HELD_OUT = 8


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M",
    text: Path | None = None,
    out: Path = Path("tuned-4bit"),
    format: str = "int4-g32",
    layers: str = "*_proj.weight",
    steps: int = 30,
    length: int = 128,
    rate: float = 1e-4,
) -> dict[str, float]:
    """Tune on --text, or else on Python's language reference. --layers is what gets rounded."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    module = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    words = text.read_text(encoding="utf-8") if text else "".join(topics.values())
    tokens = tokenizer(words, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < (HELD_OUT + 1) * length:
        raise typer.BadParameter(f"The text needs {(HELD_OUT + 1) * length} tokens or more.")
    windows = tokens.unfold(0, length, length)
    held_out, training = windows[:HELD_OUT], windows[HELD_OUT:]

    apply, params = torch_bridge.module_to_jax(module, (training[:1],), {"use_cache": False})

    def loss(params: Weights, window: jax.Array) -> jax.Array:
        logits = apply(params, window[None])["logits"][0]
        return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], window[1:]).mean()

    # Torch keeps a weight as (out, in), so the format's groups lie along the inputs. The optimizer
    # steps float32 weights, which collect what is too small for 4 bits.
    narrow, wide = [(layers, format), ("*", None)], [("*", None)]
    tx = optax.chain(rd.shadow(narrow, wide, rd.nearest), rd.clip_grad_norm(1.0), rd.adam(rate))
    rounded = jax.jit(rd.narrow_params)

    @jax.jit(donate_argnums=(0, 1))
    def step(
        params: Weights, state: optax.OptState, window: jax.Array
    ) -> tuple[Weights, optax.OptState, jax.Array]:
        value, grads = jax.value_and_grad(loss)(rd.narrow_params(params, state), window)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    @torch.no_grad()
    def perplexity_in_torch(weights: Weights) -> float:
        # A tied head has no entry of its own.
        module.load_state_dict(torch_bridge.to_torch(weights), strict=False)
        return module(held_out, labels=held_out).loss.exp().item()

    state = jax.jit(tx.init)(params)
    scores = {"float32": perplexity_in_torch(params)}
    scores["rounded"] = perplexity_in_torch(rounded(params, state))
    picks = torch.randint(len(training), (steps,), generator=torch.Generator().manual_seed(0))
    for number, window in enumerate(training[picks]):
        params, state, value = step(params, state, torch_bridge.to_jax(window))
        print(f"step {number:4}  loss {value:.3f}")
    scores["tuned"] = perplexity_in_torch(rounded(params, state))

    module.save_pretrained(out)
    tokenizer.save_pretrained(out)
    print("Held-out perplexity:", ", ".join(f"{name} {x:.2f}" for name, x in scores.items()))
    return scores


if __name__ == "__main__":
    typer.run(main)
