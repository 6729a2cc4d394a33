"""Learned rounding: choosing each weight's code so that a model's output changes least.

A reader who knows GPTQ can start at `feedback`, which is that paper's loop, and go on to:

    the solver    `feedback`, `wavefront` (along outputs too), `admm`, `scale_search`, `solver`
    statistics    `layers` (any weight as matrices), `taps`, `hessians` (H), `heads`, `probe` (G)
    one block     `layer_by_layer` solves it, by way of `aiming`; `descent` and `fit` tune it
    the stages    `stages` runs them all; `distillation` tunes the whole model's scales
    data          `samples`, `streams`, and `paths` through the float and the quantized model
    entry points  `one_block` and `many_blocks`, after `planning` has checked the `config`
"""
