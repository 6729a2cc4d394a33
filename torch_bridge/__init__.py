"""PyTorch weights, modules and optimizers in JAX, and checks that they agree."""
