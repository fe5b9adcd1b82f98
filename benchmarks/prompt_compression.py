"""Times prompt compressors beside the llmlingua package, and against the context's length.

The package runs in an environment of its own: this file, started there with --side. Loading is left out.
"""

import argparse
import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

MODELS = {
    "llmlingua": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "llmlingua-2": "microsoft/llmlingua-2-bert-base-multilingual-cased-meetingbank",
}
RATES = [0.5, 0.1, 0.2, 0.33, 0.7]
LENGTHS = [10_000, 100_000]


def timed(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ours(job: str, texts: list[str]) -> dict[str, Any]:
    from kv_lm_eval.prompt import CompressorFactory, PromptBudget

    setting = "llmlingua:rank_chunks=true" if job == "llmlingua" else job
    compressor = CompressorFactory.create(setting, MODELS[job], device="cpu")
    compressor.compress(texts[0][:2000], compress_rate=0.5)

    def compress(budgets: list[PromptBudget]) -> tuple[Any, ...]:
        contexts = [compressor.split(text) for text in texts]
        scores = compressor.score(contexts)
        return contexts, scores, compressor.cut(contexts, scores, budgets)

    if job == "llmlingua":
        documents = [[each.token_text(at[0], at[-1]) for at in each.chunks] for each in map(compressor.split, texts)]
        return {"seconds": {"2,000 tokens": timed(lambda: compress([PromptBudget()]))}, "documents": documents}
    budgets = [PromptBudget(compress_rate=rate) for rate in RATES]
    seconds = {"one budget": timed(lambda: compress(budgets[:1])), "five budgets": timed(lambda: compress(budgets))}
    probabilities, kept = list[float](), list[bool]()
    for context, scores, [result] in zip(*compress(budgets[:1]), strict=True):
        firsts = np.flatnonzero(context.starts_word)
        known = firsts[np.array(context.ids)[firsts] != compressor.model.tokenizer.unk_token_id]  # the package drops it
        probabilities += scores[known].tolist()
        kept += np.isin(known, result.kept).tolist()
    return {"seconds": seconds, "probabilities": probabilities, "kept": kept}


def package(job: str, texts: list[Any]) -> dict[str, Any]:
    from llmlingua import PromptCompressor

    compressor = PromptCompressor(MODELS[job], device_map="cpu", use_llmlingua2=job == "llmlingua-2")
    compressor.compress_prompt(["".join(texts[0])[:2000]], rate=0.5)
    if job == "llmlingua":
        return {
            "seconds": {
                "2,000 tokens": timed(lambda: [compressor.compress_prompt(x, target_token=2000) for x in texts])
            }
        }

    def compress(rates: list[float], **options: Any) -> list[Any]:
        return [compressor.compress_prompt(text, rate=rate, **options) for rate in rates for text in texts]

    seconds = {"one budget": timed(lambda: compress(RATES[:1])), "five budgets": timed(lambda: compress(RATES))}
    probabilities, to_words = list[float](), compressor._PromptCompressor__token_prob_to_word_prob

    def recording(*arguments: Any, **options: Any) -> Any:
        probabilities.extend(map(float, found := to_words(*arguments, **options)))
        return found

    compressor._PromptCompressor__token_prob_to_word_prob = recording
    results = compress(RATES[:1], return_word_label=True, word_sep="\n")
    kept = [word.endswith("1") for each in results for word in each["fn_labeled_original_prompt"].split("\n")]
    return {"seconds": seconds, "probabilities": probabilities, "kept": kept}


def beside_package(job: str, texts: list[str], python: str) -> None:
    def side(name: str, program: str, given: list[Any]) -> Any:
        output = subprocess.check_output([program, __file__, job, "--side", name], input=json.dumps(given), text=True)
        return json.loads(output.splitlines()[-1])

    own = side("ours", sys.executable, texts)
    peer = side("package", python, own.get("documents", texts))  # both rank the same documents
    for name, seconds in own["seconds"].items():
        slower = peer["seconds"][name]
        print(f"{job}, {name}: {seconds:.1f} s, the package {slower:.1f} s, {slower / seconds:.2f}x", flush=True)
    if "kept" in own:
        gaps, (mine, theirs) = (
            np.abs(np.subtract(own["probabilities"], peer["probabilities"])),
            np.array([own["kept"], peer["kept"]]),
        )
        print(
            f"{len(gaps)} words: probabilities differ by {np.median(gaps):.1e} in the median, {gaps.max():.1e} at most"
        )
        print(f"kept: ours {mine.sum()}, the package's {theirs.sum()}, both {(mine & theirs).sum()}", flush=True)


def seconds_and_peak(work: Callable[[], Any]) -> tuple[float, float]:
    """Seconds, and the most MiB that the process held meanwhile."""
    process, peak = psutil.Process(), 0
    worker = threading.Thread(target=work)
    start = time.perf_counter()
    worker.start()
    while worker.is_alive():
        peak = max(peak, process.memory_info().rss)
        worker.join(0.02)
    return time.perf_counter() - start, peak / 2**20


def by_length(methods: list[str], text: str) -> None:
    """Causal methods run on the model's first two layers."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from kv_lm_eval import Engine
    from kv_lm_eval.prompt import CompressorFactory

    name = MODELS["llmlingua"]
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", num_hidden_layers=2)
    engine = Engine(model, AutoTokenizer.from_pretrained(name))
    for method in methods:
        compressor = CompressorFactory.create(method, None if method == "llmlingua-2" else engine)
        compressor.compress(text[:9000], "Who?", compress_rate=0.25)
        whole = compressor.split(text * 9)
        for length in LENGTHS:
            part = whole.token_text(0, length - 1)
            seconds, peak = seconds_and_peak(lambda: compressor.compress(part, "Who?", compress_rate=0.25))  # noqa: B023
            print(f"{method}, {length} tokens: {seconds:.1f} s, {peak:.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=[*MODELS, "length"])
    parser.add_argument("--data_dir", type=Path, help="holds LongBench's qasper.jsonl")
    parser.add_argument("--rows", type=int, default=3)
    parser.add_argument("--peer", help="the Python of an environment with llmlingua")
    parser.add_argument("--methods", default="dac,kvzip,rollout-qa,llmlingua", help="for the job `length`")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(json.dumps({"ours": ours, "package": package}[options.side](options.jobs[0], json.load(sys.stdin))))
        return
    texts = [json.loads(line)["context"] for line in (options.data_dir / "qasper.jsonl").read_bytes().splitlines()[:6]]
    for job in options.jobs:
        if job == "length":
            by_length(options.methods.split(","), "\n".join(texts))
        else:
            beside_package(job, texts[: options.rows], options.peer)


if __name__ == "__main__":
    main()
