"""PyTorch weights, modules and optimizers in JAX, and checks that they agree."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        'torch_bridge needs PyTorch: run pip install ".[torch]" in roundel\'s folder.', name="torch"
    )
