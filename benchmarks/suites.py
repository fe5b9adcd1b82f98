"""Times whole kv-eval commands: a sweep beside its settings apart, streaming beside a token loop, and a report.

Commands run in this process after a warm-up, so imports are left out. Loading the model and writing reports count.
"""

import argparse
import io
import json
import math
import random
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from kv_lm_eval import Engine, Request
from kv_lm_eval.cli import main as kv_eval
from kv_lm_eval.methods import Setting
from kv_lm_eval.runs.files import digest
from kv_lm_eval.runs.store import Store
from kv_lm_eval.runs.study import result_key
from kv_lm_eval.suites.texts import books
from longbench.v1 import LONGBENCH

PYTHIA = "EleutherAI/pythia-70m-deduped"
METHODS = ["snapkv", "pyramidkv", "h2o", "tova", "streaming"]


def seconds(*arguments: object) -> float:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as log:
        start = time.perf_counter()
        status = kv_eval([*map(str, arguments), *([] if arguments[0] == "report" else ["--output_dir", folder])])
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


def report(data: Path) -> None:
    """A made-up store the size of a finished LongBench sweep: 4,750 samples under 21 settings."""
    budgets = (128, 256, 512, 1024, 2048)
    settings = [
        Setting.parse("dense"),
        *(Setting.create(name, budget=size) for name in METHODS[:4] for size in budgets),
    ]
    records = [{"key": digest(each.describe()), "label": str(each), "resolved": each.describe()} for each in settings]
    study = {"benchmark": "longbench", "model": {"name": "made-up"}, "protocol": {}, "departures": {}}
    reference = {"answers": ["Paragraph 7"], "all_classes": ["Paragraph 7"], "length": 1}
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder))
        for task in LONGBENCH.tasks:
            keys = [digest(task, index) for index in range(LONGBENCH.official_samples(task) or 0)]
            samples = [{"request": key, "reference": reference, "truncated": False, "thinking": False} for key in keys]
            plan = {"study": study | {"scoring": LONGBENCH.default_scoring}, "task": task, "run": "", "created": 0}
            store.put(
                "plan",
                task,
                plan | {"source": {}, "options": {}, "versions": {}, "settings": records, "samples": samples},
            )
            for setting, record in zip(settings, records, strict=True):
                kept = setting.budget or 8192
                cache = {"seen": 8192, "kept": kept, "bytes": kept << 17, "dense_bytes": 1 << 30, "shrunk": False}
                for key in keys:
                    output = f"Paragraph {random.randrange(9)}" + " and so on" * 10
                    store.put("result", result_key(key, record), {"output": output, "cache": cache})
        seconds("report", folder)
        again = seconds("report", folder)
        count = len(json.loads(Path(folder, "tables", "longbench.json").read_text())["studies"][0]["experiments"])
    print(f"Reporting {count} settings x 4,750 samples again: {again:.1f} s")


def main() -> None:
    jobs = {job.__name__: job for job in (longbench, perplexity, streaming, report)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=jobs)
    parser.add_argument("--data_dir", type=Path, required=True, help="with LongBench-E, WikiText-2 and pg19/")
    options = parser.parse_args()
    for name in options.jobs:
        jobs[name](options.data_dir)


if __name__ == "__main__":
    main()
