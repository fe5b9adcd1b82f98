"""Times generation jobs in kv-lm-eval and in kvpress, side by side.

kvpress pins an older transformers, so each side runs in a process of its own: this file, started with --side.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from kv_lm_eval import DEFAULT_MODEL, Setting
from kv_lm_eval.suites import speed_jobs
from kv_lm_eval.suites.speed_jobs import Job

Timer = Callable[[Job], float]
JOBS = speed_jobs.JOBS | {  # these two show what fits in memory
    "gpu-32k": replace(speed_jobs.JOBS["gpu-sweep"], lengths=[32768] * 2),
    "gpu-128k": Job([131072 - 128], 128, ["dense", "snapkv:budget=2048", "h2o:budget=2048"], 1),
}
# kvpress takes one prompt at a time, so a few give its time per prompt. It does not run the other jobs.
PEER_PROMPTS = {"cpu-sweep": 2, "cpu-one": 3, "gpu-sweep": 1, "gpu-one": 4}


def load_model(on_gpu: bool) -> Any:
    if on_gpu:
        return speed_jobs.random_model(speed_jobs.shape_of_7b(), "cuda", torch.bfloat16)
    return transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)


def ours(model: Any, fuse: bool) -> Timer:
    from kv_lm_eval import Engine

    engine = Engine(model, fuse=fuse)
    return lambda job: job.seconds(engine)


def kvpress(model: Any) -> Timer:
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

    def seconds(job: Job) -> float:
        prompts, start = torch.tensor(job.random_prompts()), time.perf_counter()
        for prompt in prompts:
            inputs = {"context_ids": prompt[None, :-1], "questions_ids": [prompt[None, -1:]]}
            for setting in map(Setting.parse, job.settings):
                method, press = setting.method.name, None
                model.set_attn_implementation("eager" if method == "h2o" else "sdpa")
                if setting.budget:
                    press = presses[method](compression_ratio=max(0, 1 - setting.budget / (len(prompt) - 1)))
                pipeline.forward(inputs, max_new_tokens=job.new_tokens, press=press)
        return time.perf_counter() - start

    return seconds


def measure(name: str, timer: Timer, job: Job, runs: int) -> dict[str, Any]:
    on_gpu = name.startswith("gpu")
    warm_up = timer(replace(job.first(2), new_tokens=10) if on_gpu else replace(job, lengths=[200], new_tokens=2))
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    times = [timer(job) for _ in range(runs)]
    seconds = statistics.median(times)
    details = [f"{job.generated_tokens / seconds:.0f} new tokens a second"]
    details.append(f"runs of {min(times):.2f} to {max(times):.2f} s, after a warm-up of {warm_up:.1f} s")
    if on_gpu:
        details += [f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB", torch.cuda.get_device_name()]
    else:
        details.append(f"{torch.get_num_threads()} threads")
    details.append(f"torch {torch.__version__}, transformers {transformers.__version__}")
    return {"job": name, "seconds": seconds / len(job.lengths), "details": "; ".join(details)}


def run_side(options: argparse.Namespace) -> None:
    """Prints a line of JSON for each job."""
    torch.manual_seed(0)
    on_gpu = options.jobs[0].startswith("gpu")
    model = load_model(on_gpu)
    timer = ours(model, fuse=on_gpu and not options.unfused) if options.side == "ours" else kvpress(model)
    for name in options.jobs:
        if options.side == "ours":
            print(json.dumps(measure(name, timer, JOBS[name], options.runs)), flush=True)
        elif name in PEER_PROMPTS:
            print(json.dumps(measure(name, timer, JOBS[name].first(PEER_PROMPTS[name]), options.runs)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--kvpress_python", help="the Python of an environment with kvpress; without it only we run")
    parser.add_argument("--runs", type=int, default=3, help="the median counts (default: 3)")
    parser.add_argument("--unfused", action="store_true", help="a GPU otherwise fuses, as it would in a long job")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if len({name[:3] for name in options.jobs}) > 1:
        parser.error("give either CPU jobs or GPU jobs")
    if options.side:
        run_side(options)
        return
    pythons = {"ours": sys.executable} | ({"kvpress": options.kvpress_python} if options.kvpress_python else {})
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    our_seconds: dict[str, float] = {}
    for side, python in pythons.items():
        output = subprocess.check_output([python, *sys.argv, "--side", side], text=True, env=environment)
        for result in (json.loads(line) for line in output.splitlines() if line.startswith("{")):
            name, seconds = result["job"], result["seconds"]
            print(f"{name} {side}: {seconds:.3f} s a prompt ({result['details']})", flush=True)
            if side == "ours":
                our_seconds[name] = seconds
            else:
                print(f"{name}: {seconds / our_seconds[name]:.1f}x kvpress")


if __name__ == "__main__":
    main()
