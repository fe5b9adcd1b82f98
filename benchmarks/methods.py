"""Times what each method adds to a dense prefill when it keeps a quarter of the context.

The model has SmolLM2-135M's layers with random weights. Layers cost the same, so a few of them give the share.
"""

import argparse
import os
import tempfile
import timeit

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from kv_lm_eval import DEFAULT_MODEL, Engine, Request, Setting
from kv_lm_eval.engine.loading import default_device
from kv_lm_eval.methods import Compressor
from kv_lm_eval.methods.checkpoints import checkpoint_bytes, default_checkpoint
from kv_lm_eval.methods.registry import registered_methods
from kv_lm_eval.runs.files import write_bytes
from kv_lm_eval.suites.calibration import calibrate


def setting_for(name: str, length: int) -> Setting:
    if not issubclass(registered_methods()[name], Compressor):
        return Setting.create(name)
    return Setting.create(name, budget=length // 4, skip_layers=(), **({"untrained": True} if name == "lst" else {}))


def seconds(engine: Engine, name: str, length: int, repeats: int) -> float:
    request, setting = Request(torch.randint(100, 32000, (length + 1,)).tolist(), [100]), setting_for(name, length)
    return min(timeit.repeat(lambda: engine.score([request], [setting]), number=1, repeat=repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", default=",".join(name for name in registered_methods() if name != "dense"))
    parser.add_argument("--lengths", default="1024,8192")
    parser.add_argument("--layers", type=int, default=2)
    options = parser.parse_args()
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(DEFAULT_MODEL, num_hidden_layers=options.layers, max_position_embeddings=2**17)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(default_device()).eval()
    engine = Engine(model, AutoTokenizer.from_pretrained(DEFAULT_MODEL))
    with tempfile.TemporaryDirectory() as os.environ["KV_EVAL_HOME"]:
        for name in ("kvquant", "palu"):
            tensors = calibrate(name, engine, torch.randint(100, 32000, (1, 256)))
            write_bytes(default_checkpoint(name, engine.facts), checkpoint_bytes(name, engine.facts, tensors, {}))
        repeats = {length: max(2, 5000 // length) for length in map(int, options.lengths.split(","))}
        dense = {length: seconds(engine, "dense", length, 2 * count) for length, count in repeats.items()}
        print(f"{'dense':20}" + "".join(f"{length:8}: {value:6.3f} s" for length, value in dense.items()))
        for name in options.methods.split(","):
            added = (seconds(engine, name, length, count) / dense[length] - 1 for length, count in repeats.items())
            print(f"{name:20}" + "".join(f"{share:+18.0%}" for share in added), flush=True)


if __name__ == "__main__":
    main()
