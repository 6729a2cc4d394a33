"""Optimizers with the semantics and defaults of `torch.optim`."""

import optax


def adam(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 0.0,
) -> optax.GradientTransformation:
    """Adam, with weight decay added to the gradient (L2), as in `torch.optim.Adam`."""
    decay = optax.add_decayed_weights(weight_decay) if weight_decay else optax.identity()
    return optax.chain(decay, optax.adam(learning_rate, b1, b2, eps))
