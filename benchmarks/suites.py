"""Times whole kv-eval commands: a sweep beside its settings apart, streaming beside a token loop, and a report.

Commands run in this process after a warm-up, so imports are left out. Loading the model and writing reports count.
"""

import argparse
import io
import math
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from kv_lm_eval import Engine, Request
from kv_lm_eval.cli import main as kv_eval
from kv_lm_eval.engine import CacheSize
from kv_lm_eval.methods import Setting
from kv_lm_eval.reasoning import RULES
from kv_lm_eval.runs.files import digest
from kv_lm_eval.runs.scoring import sample_key
from kv_lm_eval.runs.store import Store
from kv_lm_eval.runs.study import result_key
from kv_lm_eval.suites.texts import books
from longbench.v1 import LONGBENCH

PYTHIA = "EleutherAI/pythia-70m-deduped"
METHODS = ["snapkv", "pyramidkv", "h2o", "tova", "streaming"]


def seconds(*arguments: object) -> float:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as log:
        start = time.perf_counter()
        status = kv_eval([*map(str, arguments), "--output_dir", folder])
        if status:
            raise SystemExit(log.getvalue())
        return time.perf_counter() - start


def longbench(data: Path) -> None:
    rows = "longbench", "--e", "--data_dir", data, "--tasks", "hotpotqa,2wikimqa", "--limit", 2
    seconds(*rows, "--max_length", 64)
    one = seconds(*rows, "--methods", "dense")
    many = seconds(*rows, "--methods", ",".join(METHODS), "--ratios", "2,4,8")
    print(f"LongBench-E, 4 short-answer rows: dense {one:.1f} s, 16 settings {many:.1f} s, {many / one:.2f}x")


def perplexity(data: Path) -> None:
    text = "perplexity", "--data_dir", data, "--limit", 4
    seconds(*text, "--seq_length", 16)
    together = seconds(*text, "--methods", ",".join(METHODS), "--ratios", "2,4")
    apart = sum(seconds(*text, "--methods", method, "--ratios", ratio) for method in METHODS for ratio in (2, 4))
    print(f"Perplexity, 4 windows: 10 settings {together:.1f} s, apart {apart:.1f} s, {apart / together:.2f}x")


def streaming(data: Path) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from token_loop import TokenLoop  # the tests' reference

    engine = Engine(PYTHIA, max_length=3000)
    tokens = engine.tokenizer.encode(next(books(data)))[:3000]
    start = time.perf_counter()
    [[score]] = engine.score([Request(tokens[:1], tokens[1:])], ["keep_low:budget=512:keep_ratio=0.7:online=true"])
    ours, start = time.perf_counter() - start, time.perf_counter()
    logprobs = TokenLoop(engine.model, "keep_low", lambda _: 512, recent=358, skip=(0, 1)).score(tokens[:1], tokens[1:])
    loop = time.perf_counter() - start
    print(
        f"Streaming 3,000 tokens: {ours:.1f} s, token loop {loop:.1f} s, {loop / ours:.1f}x; "
        f"perplexity {math.exp(-score.logprob / 2999):.3f} and {math.exp(-sum(logprobs) / 2999):.3f}"
    )


def _made_up_store(folder: Path, samples: int, settings: int) -> None:
    """A finished LongBench sweep, written by eight processes. `samples` multiplies the official 4,750."""
    sized = (Setting.create(METHODS[at % 4], budget=128 + 32 * (at // 4)) for at in range(settings - 1))
    every = [Setting.parse("dense"), *sized]
    records = [{"key": digest(each.describe()), "label": str(each), "resolved": each.describe()} for each in every]
    study = {"benchmark": "longbench", "model": {"name": "made-up"}, "protocol": {}, "departures": {}}
    stores, scoring = [Store(folder) for _ in range(8)], LONGBENCH.default_scoring
    for task in LONGBENCH.tasks:
        keys = [digest(task, index) for index in range(samples * (LONGBENCH.official_samples(task) or 0))]
        references = [{"answers": ["Paragraph 7"], "all_classes": ["7"], "length": at} for at in range(len(keys))]
        rows = [
            {"request": key, "reference": reference, "truncated": False, "thinking": False}
            for key, reference in zip(keys, references, strict=True)
        ]
        plan = {"study": study | {"scoring": scoring}, "task": task, "run": "", "created": 0, "source": {}, **RULES}
        stores[0].put("plan", task, plan | {"options": {}, "versions": {}, "settings": records, "samples": rows})
        for at, (key, reference) in enumerate(zip(keys, references, strict=True)):
            store, sample = stores[at % 8], sample_key(LONGBENCH, task, reference, scoring)
            for setting, record in zip(every, records, strict=True):
                kept = setting.budget or 8192
                cache = CacheSize(8192.0, float(kept), kept << 17, 1 << 30, kept << 10, shrunk=False)
                output = f"Paragraph {random.random()}" + " and so on" * 10
                result = {"output": output, "cache": vars(cache), "new_tokens": 32, "finish_reason": "length"}
                store.put("result", result_key(key, record), result)
                store.put("score", digest(sample, output), random.random())  # as a run leaves it


def report(data: Path) -> None:
    """`kv-eval report` as a process of its own, on a usual sweep and on ten times its samples or settings."""
    program = "import resource, sys; from kv_lm_eval.cli import main; status = main(['report', sys.argv[1]]); "
    program += "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss); sys.exit(status)"
    for samples, settings in ((1, 21), (10, 21), (1, 211)):
        with tempfile.TemporaryDirectory() as folder:
            with ProcessPoolExecutor(1) as apart:  # a child would count this process's memory as its own
                apart.submit(_made_up_store, Path(folder), samples, settings).result()
            start = time.perf_counter()
            peak = int(subprocess.check_output([sys.executable, "-c", program, folder]).split()[-1]) / 2**20
            spent = time.perf_counter() - start
            print(
                f"Reporting {settings} settings x {4750 * samples:,} samples: {spent:.1f} s, {peak:.1f} GiB", flush=True
            )


_TIMED_PROGRAM = """
import sys, time
from kv_lm_eval.cli import main
from kv_lm_eval.engine import Engine
run, spent = Engine._run, []
def timed(*arguments):
    start = time.perf_counter()
    results = run(*arguments)
    spent.append(time.perf_counter() - start)
    return results
Engine._run = timed
status = main()
print(sum(spent))
sys.exit(status)
"""
_COMMANDS = {  # with the larger --limit
    "longbench --e --tasks 2wikimqa --data_dir {data}": 3,
    "ruler --tasks vt,niah_single_1 --context_lengths 1024": 4,
    "niah --context_lengths 512,1024 --depth_percents 20,80 --data_dir {data}": 3,
    "perplexity --data_dir {data}": 8,
    "zeroshot --tasks piqa,arc_easy --data_dir {data}": 100,
    "summarize --dataset xsum --timed_samples 0 --data_dir {data}": 12,
    "fixed-size --max_tokens 1000 --fix_kv_sizes 256 --data_dir {data}": 2,
}


def commands(data: Path) -> None:
    """Each command as a process of its own, with imports: all its seconds, and those outside the engine."""
    for command, larger in _COMMANDS.items():
        for limit in sorted({1, larger}):
            arguments = [word.format(data=data) for word in command.split()]
            methods = "keep_low" if command.startswith("fixed") else "snapkv"
            with tempfile.TemporaryDirectory() as folder:
                arguments += [f"--limit={limit}", f"--methods={methods}", f"--output_dir={folder}"]
                start = time.perf_counter()
                engine = float(subprocess.check_output([sys.executable, "-c", _TIMED_PROGRAM, *arguments]).split()[-1])
                spent = time.perf_counter() - start
            print(
                f"{arguments[0]}, limit {limit}: {spent:.1f} s, {spent - engine:.1f} s outside the engine", flush=True
            )


def main() -> None:
    jobs = {job.__name__: job for job in (longbench, perplexity, streaming, report, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=jobs)
    parser.add_argument("--data_dir", type=Path, required=True, help="with LongBench-E, WikiText-2 and pg19/")
    options = parser.parse_args()
    for name in options.jobs:
        jobs[name](options.data_dir)


if __name__ == "__main__":
    main()
