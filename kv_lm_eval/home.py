"""The folder for what outlives a run: checkpoints, and the hashes of models' files."""

import os
from pathlib import Path


def home() -> Path:
    return Path(os.environ.get("KV_EVAL_HOME") or Path.home() / ".cache" / "kv-lm-eval")
