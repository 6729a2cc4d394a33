"""The presets beside AutoRound and Brevitas, on the first block of SmolLM2-135M.

    python -m benchmarks.learned_peers autoround VALID.TXT
    python -m benchmarks.learned_peers brevitas VALID.TXT

It needs the packages in `peers.txt`.
"""

import argparse
import dataclasses
import time
from pathlib import Path
from typing import Any

import jax
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

import roundel as rd
import torch_bridge
from benchmarks import learned_blocks as blocks
from benchmarks.timing import environment

GROUP, STEPS, WARM_UP = 64, 200, 5
# Without bfloat16 units, the peers' mixed precision is many times slower than float32.
MIXED = torch.cpu._is_avx512_bf16_supported()


def autoround(tokens: torch.Tensor, bits: int) -> dict[str, Any]:
    """The block's weights after AutoRound's default recipe, under torch.compile."""
    from auto_round import AutoRound

    model = blocks.language_model(1).to(torch.bfloat16 if MIXED else torch.float32)
    AutoRound(
        model,
        transformers.AutoTokenizer.from_pretrained(blocks.LANGUAGE_MODEL),
        bits=bits,
        group_size=GROUP,
        sym=True,
        dataset=list(tokens.split(1)),
        nsamples=len(tokens),
        seqlen=blocks.TOKENS,
        iters=STEPS,
        batch_size=blocks.BATCH,
        device_map="cpu",
        amp=MIXED,
        low_cpu_mem_usage=False,
        enable_torch_compile=True,
    ).quantize()
    return torch_bridge.to_jax(dict(model.model.layers[0].float().named_parameters()))


def brevitas(tokens: torch.Tensor, bits: int) -> dict[str, Any]:
    """The block's weights after Brevitas's LLM recipe, with its fixed absmax scales."""
    from brevitas.nn import QuantLinear
    from brevitas_examples.common.generative.quantizers import IntWeightSymmetricGroupQuant
    from brevitas_examples.common.learned_round.learned_round_trainer import LearnedRoundTrainer
    from brevitas_examples.llm.llm_quant import learned_round_utils as recipe

    model = blocks.language_model(1)
    block, layers = model.model.layers[0], {}
    quantizer = IntWeightSymmetricGroupQuant.let(
        bit_width=bits, group_size=GROUP, scaling_impl_type="parameter_from_stats"
    )
    for name, old in list(block.named_modules()):
        if isinstance(old, torch.nn.Linear):
            layers[name] = QuantLinear(old.in_features, old.out_features, False, quantizer)
            layers[name].weight.data = old.weight.data
            block.set_submodule(name, layers[name])
    with torch.no_grad():
        model.model(tokens[:1])  # The first call sets the scales.
    settings = argparse.Namespace(
        learned_round="identity",
        learned_round_iters=STEPS,
        learned_round_lr=5e-3,
        learned_round_scale=False,
        learned_round_scale_lr=1e-2,
        learned_round_scale_momentum=0.9,
        learned_round_fast_update=False,
    )
    config = recipe.parse_args_to_dataclass(settings)
    config.training_args.batch_size = blocks.BATCH
    config.training_args.amp_dtype = torch.bfloat16
    config.training_args.use_amp = MIXED
    LearnedRoundTrainer(config).train(
        model=model,
        model_forward=recipe.llm_forward,
        block_forward=recipe.llm_block_forward,
        data_loader=[{"input_ids": window} for window in tokens.split(1)],
        cache=recipe.CacheLLM(),
        get_blocks_fn=lambda model: model.model.layers,
    )
    model.eval()
    weights = {f"{name}.weight": layer.quant_weight().value for name, layer in layers.items()}
    return torch_bridge.to_jax(weights)


def beside_autoround(problem: blocks.Problem, tokens: torch.Tensor, bits: int) -> None:
    """Step times are means, each with its own keeping of the best weights and no compilation."""
    preset = rd.RoundingConfig.preset("autoround", batch_size=blocks.BATCH, steps=STEPS)
    format, stamps = rd.Int(bits, GROUP), []

    def timed(steps: int) -> tuple[Any, float]:
        began = time.perf_counter()
        learned = problem.learn(format, dataclasses.replace(preset, steps=steps))
        return jax.block_until_ready(learned), time.perf_counter() - began

    with register_optimizer_step_post_hook(lambda *_: stamps.append(time.perf_counter())):
        theirs = autoround(tokens, bits)
    their_step = (stamps[-1] - stamps[WARM_UP]) / (len(stamps) - 1 - WARM_UP)
    _, first = timed(STEPS)
    ours, whole = timed(STEPS)
    our_step = (whole - min(timed(0)[1] for _ in range(2))) / STEPS
    report(problem, format, theirs, ours)
    print(f"ms a step: the original {1e3 * their_step:.0f}, roundel {1e3 * our_step:.0f}")
    print(f"roundel's fit: {whole:.1f} s, and {first:.1f} s with compilation", flush=True)


def beside_brevitas(problem: blocks.Problem, tokens: torch.Tensor, bits: int) -> None:
    preset = rd.RoundingConfig.preset("brevitas_llm", batch_size=blocks.BATCH, steps=STEPS)
    format = rd.Int(bits, GROUP, full_range=False, scale_dtype="float32")
    report(problem, format, brevitas(tokens, bits), problem.learn(format, preset))


def report(problem: blocks.Problem, format: rd.Format, theirs: Any, ours: Any) -> None:
    errors = problem.error(problem.params | theirs), problem.error(ours)
    print(f"{format} error: the original {errors[0]:.3%}, roundel {errors[1]:.3%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["autoround", "brevitas"])
    parser.add_argument("text", type=Path, help="WikiText-2's valid.txt")
    parser.add_argument("--bits", type=int, default=3)
    arguments = parser.parse_args()
    print(environment("torch", "auto-round", "brevitas"))
    compare = beside_autoround if arguments.peer == "autoround" else beside_brevitas
    tokens = blocks.windows(arguments.text)[: blocks.SAMPLES]
    compare(blocks.language_block(arguments.text), tokens, arguments.bits)
