"""Times lm-eval's tasks on hf-kvcompressed, and on dense `hf` at several batch sizes.

The clock covers the model's request calls, tokenizing included. Loading the model and the data is left out.
"""

import argparse
import time
from collections import defaultdict
from typing import Any

from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from kv_lm_eval import DEFAULT_MODEL
from kv_lm_eval.engine.loading import default_device
from kv_lm_eval.harness.model import KVCompressedLM

ZERO_SHOT = "piqa,winogrande,hellaswag,arc_easy,arc_challenge,openbookqa"


def build_requests(names: list[str], limit: int, shots: int | None) -> dict[str, list[Any]]:
    requests = defaultdict(list)
    for task in TaskManager().load(names)["tasks"].values():
        if shots is not None:
            task.set_config("num_fewshot", shots)
        task.set_fewshot_seed(1234)
        task.build_all_requests(limit=limit)
        for request in task.instances:
            requests[request.request_type].append(request)
    return requests


def seconds(model: HFLM, requests: dict[str, list[Any]]) -> float:
    for kind, instances in requests.items():
        getattr(model, kind)(instances[:1], disable_tqdm=True)
    start = time.perf_counter()
    for kind, instances in requests.items():
        getattr(model, kind)(instances, disable_tqdm=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tasks", default=ZERO_SHOT)
    parser.add_argument("--limit", type=int, default=100, help="documents per task")
    parser.add_argument("--num_fewshot", type=int)
    parser.add_argument("--setting", default="snapkv:ratio=4")
    parser.add_argument("--batch_sizes", default="4,8,16,32")
    options = parser.parse_args()

    requests = build_requests(options.tasks.split(","), options.limit, options.num_fewshot)
    compressed = KVCompressedLM(options.model, method=options.setting, device=default_device())
    ours = seconds(compressed, requests)
    print(f"hf-kvcompressed, {options.setting}: {ours:.1f} s", flush=True)
    dense = []
    for size in filter(None, options.batch_sizes.split(",")):
        dense.append(seconds(HFLM(compressed.model, tokenizer=compressed.tokenizer, batch_size=int(size)), requests))
        print(f"hf, batch size {size}: {dense[-1]:.1f} s", flush=True)
    if dense:
        print(f"{min(dense) / ours:.2f}x hf at its best batch size")


if __name__ == "__main__":
    main()
