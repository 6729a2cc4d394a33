"""Named methods, as changes to the default `RoundingConfig`."""

from typing import Any

_BREVITAS = {"start": "nearest", "scales": None, "sampling": "replace"}
_BREVITAS_LLM = {**_BREVITAS, "offsets": {"learning_rate": 5e-3}}

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "yaqa": {"start": "yaqa", "steps": 0, "keep_best": False, "model_steps": 24},
    "autoround": {
        "start": "nearest",
        "relaxation": {"name": "identity", "limit": 2.0**24},
        "scales": None,
        "clipping": {},
    },
    "brevitas_llm": _BREVITAS_LLM,
    "brevitas_llm_scales": {
        **_BREVITAS_LLM,
        "ranges": {"optimizer": {"name": "sgd", "momentum": 0.9}, "learning_rate": 1e-2},
    },
    "brevitas_vision": {
        **_BREVITAS,
        "steps": 1000,
        "batch_size": 1,
        "relaxation": "hard_sigmoid",
        "loss": "regularised_mse",
        "offsets": {"optimizer": "adam", "learning_rate": 1e-3, "schedule": "constant"},
        "saturated_gradient": "straight",
        "keep_best": False,
    },
}
