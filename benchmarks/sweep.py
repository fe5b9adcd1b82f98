"""Times generation jobs in kv-lm-eval and in kvpress, side by side.

kvpress pins an older transformers, so each side runs in a process of its own: this file, started with --side.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Generate = Callable[[torch.Tensor, int], None]


@dataclass(frozen=True)
class Job:
    device: str
    prompts: int
    length: int
    new_tokens: int
    settings: list[tuple[str, int]]  # (method, budget)
    peer_prompts: int  # kvpress takes one prompt at a time, so a few give its time per prompt


def _sweep(length: int, methods: str, budgets: list[int]) -> list[tuple[str, int]]:
    return [("dense", length), *((method, budget) for method in methods.split() for budget in budgets)]


JOBS = {
    "cpu-sweep": Job("cpu", 4, 1500, 16, _sweep(1500, "snapkv streaming tova pyramidkv h2o", [749, 374, 187]), 2),
    "cpu-one": Job("cpu", 16, 1500, 128, [("snapkv", 374)], 3),
    "gpu-sweep": Job("cuda", 8, 8192, 128, _sweep(8192, "snapkv h2o streaming tova", [128, 256, 512, 1024, 2048]), 1),
    "gpu-one": Job("cuda", 32, 8192, 128, [("snapkv", 2048)], 4),
}
# These show what fits in memory. kvpress does not run them.
JOBS |= {
    "gpu-128k": Job("cuda", 1, 131072 - 128, 128, _sweep(131072, "snapkv h2o", [2048]), 0),
    "gpu-32k": replace(JOBS["gpu-sweep"], prompts=2, length=32768, peer_prompts=0),
}


def load_model(device: str) -> Any:
    if device == "cpu":
        return transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    config = transformers.MistralConfig(sliding_window=None, max_position_embeddings=131072)  # the defaults are 7B's
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def ours(model: Any, job: Job) -> Generate:
    from kv_lm_eval import Engine, Request

    engine = Engine(model, fuse=job.device == "cuda")  # as in a long job; the warm-up compiles
    settings = [method if method == "dense" else f"{method}:budget={budget}" for method, budget in job.settings]

    def generate(prompts: torch.Tensor, new_tokens: int) -> None:
        requests = [Request(prompt) for prompt in prompts.tolist()]
        engine.generate(requests, settings, max_new_tokens=new_tokens, eos_token_id=[])

    return generate


def kvpress(model: Any, job: Job) -> Generate:
    import kvpress as peer
    from tokenizers import Tokenizer, models

    presses = {
        "snapkv": peer.SnapKVPress,
        "streaming": peer.StreamingLLMPress,
        "tova": peer.TOVAPress,
        "h2o": peer.ObservedAttentionPress,
        "pyramidkv": peer.SnapKVPress,  # its own PyramidKV fails under SDPA at ratio 2, and scores as SnapKV does
    }
    blank = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))  # ids go in, text is unused
    pipeline = peer.KVPressTextGenerationPipeline(model=model, tokenizer=blank, device=model.device)
    model.generation_config.eos_token_id = []

    def generate(prompts: torch.Tensor, new_tokens: int) -> None:
        for prompt in prompts:
            inputs = {"context_ids": prompt[None, :-1], "questions_ids": [prompt[None, -1:]]}
            for method, budget in job.settings:
                model.set_attn_implementation("eager" if method == "h2o" else "sdpa")
                press = None if method == "dense" else presses[method](compression_ratio=1 - budget / (job.length - 1))
                pipeline.forward(inputs, max_new_tokens=new_tokens, press=press)

    return generate


def measure(side: str, job: Job) -> dict[str, Any]:
    torch.manual_seed(0)
    model = load_model(job.device)
    generate = {"ours": ours, "kvpress": kvpress}[side](model, job)
    prompts = torch.randint(100, 32000, (job.prompts if side == "ours" else job.peer_prompts, job.length))
    # A GPU compiles kernels and plans for each new length, so it warms up on the very shapes that are timed.
    start = time.perf_counter()
    generate(*((prompts, job.new_tokens) if job.device == "cuda" else (prompts[:1, :200], 2)))
    warm_up, start = time.perf_counter() - start, time.perf_counter()
    generate(prompts, job.new_tokens)  # both sides end by reading tokens back, which waits for the device
    return {
        "seconds": (time.perf_counter() - start) / len(prompts),
        "warm_up": warm_up,
        "peak": f", peak {torch.cuda.max_memory_allocated() / 2**30:.0f} GiB" if job.device == "cuda" else "",
        "hardware": torch.cuda.get_device_name() if job.device == "cuda" else f"{torch.get_num_threads()} threads",
        "versions": f"torch {torch.__version__}, transformers {transformers.__version__}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--kvpress_python", help="the Python of an environment with kvpress; without it only we run")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(json.dumps(measure(options.side, JOBS[options.jobs[0]])))
        return
    pythons = {"ours": sys.executable} | ({"kvpress": options.kvpress_python} if options.kvpress_python else {})
    for name in options.jobs:
        seconds = {}
        for side, python in list(pythons.items())[: 2 if JOBS[name].peer_prompts else 1]:
            output = subprocess.check_output([python, __file__, name, "--side", side], text=True)
            result = json.loads(output.splitlines()[-1])
            seconds[side] = result["seconds"]
            details = "warm-up {warm_up:.1f} s{peak}; {hardware}; {versions}".format(**result)
            print(f"{name} {side}: {seconds[side]:.3f} s a prompt ({details})")
        if "kvpress" in seconds:
            print(f"{name}: {seconds['kvpress'] / seconds['ours']:.1f}x kvpress", flush=True)


if __name__ == "__main__":
    main()
