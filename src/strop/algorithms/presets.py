"""Named algorithms. Each is a few settings, and a recipe can change any of them."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"credit": "dr_grpo", "aggregation": "constant"},
    "dapo": {"clip_high": 0.28, "dual_clip": 10.0, "refill_rounds": 4, "overlong_penalty": 1.0},
    "ppo": {"credit": "gae"},
    "gspo": {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0},
    "sapo": {"loss": "sapo"},
    "rloo": {"credit": "rloo"},
    "reinforce_pp": {"credit": "reinforce_pp"},
    "remax": {"credit": "remax"},
    "distill": {"credit": "none"},
    "sft": {"credit": "constant", "loss": "reinforce"},
}
