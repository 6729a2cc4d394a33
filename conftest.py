"""Settings for every test and doctest."""

import os

import hypothesis
import jax

os.environ.setdefault("MPLBACKEND", "agg")
jax.config.update("jax_num_cpu_devices", 2)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")
