"""The options of `kv-eval longbench`, `compress.py`, `pred.py` and `eval.py`."""

import argparse
from pathlib import Path

from kv_lm_eval.suites import options as shared
from kv_lm_eval.suites.options import listed, typed
from kv_lm_eval.validation import KeptShare, NonNegativeInt, PositiveInt
from longbench.infinite import INFINITEBENCH
from longbench.metrics import CODE_BACKENDS
from longbench.v1 import LONGBENCH, LONGBENCH_E
from longbench.v2 import LONGBENCH_V2

SUITES = {suite.name: suite for suite in (LONGBENCH, LONGBENCH_E, LONGBENCH_V2, INFINITEBENCH)}
_SCRIPT_TASKS = "--tasks", "--dataset", "--datasets"  # in a sweep file, `dataset` belongs to other suites


def _add_benchmark_options(parser: argparse.ArgumentParser, scored: bool = True) -> None:
    benches = parser.add_mutually_exclusive_group()
    benches.add_argument("--bench", type=str.lower, choices=SUITES)
    benches.add_argument("--e", dest="bench", action="store_const", const=LONGBENCH_E.name, help="--bench longbench-e")
    if scored:
        parser.add_argument("--code_backend", choices=CODE_BACKENDS, help="for code similarity (default: difflib)")


def _add_data_options(parser: argparse.ArgumentParser, tasks: tuple[str, ...]) -> None:
    parser.add_argument(*tasks, type=listed(), help="default: all, or all that --data_dir holds")
    parser.add_argument(
        "--data_dir", type=Path, help="a folder with the benchmark's files (default: the Hugging Face hub)"
    )


def _add_run_options(parser: argparse.ArgumentParser, tasks: tuple[str, ...]) -> None:
    def run(options: argparse.Namespace) -> None:
        from longbench.prediction import predict

        predict(SUITES[options.bench or LONGBENCH.name], options)

    add, number = parser.add_argument, typed(PositiveInt)
    _add_benchmark_options(parser)
    shared.add_generation_options(parser)
    _add_data_options(parser, tasks)
    add("--max_length", type=number, help="longer prompts lose their middle (default: the official one for the model)")
    add("--max_new_tokens", type=number, help="a cap on each task's official allowance")
    add("--thinking_tokens", type=number, help="lets the model think first, with this many more tokens")
    parser.set_defaults(run=run)


def _add_prompt_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("prompt compression")
    add, sizes = group.add_argument, group.add_mutually_exclusive_group().add_argument
    sizes("--target_token", "--target_len", type=listed(PositiveInt), metavar="K,...", help="to keep (default: 2000)")
    sizes("--compress_rate", type=listed(KeptShare), metavar="R,...", help="the share of tokens to keep")
    add("--budget_policy", type=str.lower, choices=["chunk", "global"], help="default: chunk")
    add("--chunk_size", type=typed(PositiveInt), help="tokens that are scored together (default: 1024)")
    add("--contrast_alpha", type=typed(float), help="the negative suffix's weight (default: 1)")
    add("--rollout_m", type=typed(NonNegativeInt), help="layers that rollout-contrast-qa rolls through (default: 1)")
    return group


def sweep(parser: argparse.ArgumentParser) -> None:
    """Run LongBench, LongBench-E, LongBench v2 or InfiniteBench, and report."""
    shared.add_sweep_options(parser, output_dir="results/longbench")
    _add_run_options(parser, ("--tasks",))


def compress(parser: argparse.ArgumentParser) -> None:
    """Cut a benchmark's contexts as text, into <model>_compressed/. Saved scores serve every later budget."""

    def run(options: argparse.Namespace) -> None:
        from longbench.compression import compress_files

        compress_files(SUITES[options.bench or LONGBENCH.name], options)

    add = parser.add_argument
    add("--methods", "--method", type=listed(), required=True, help="as in ppl,ehpc:window=1")
    shared.add_loading_options(parser)
    _add_benchmark_options(parser, scored=False)
    _add_data_options(parser, _SCRIPT_TASKS)
    shared.add_limit_option(parser)
    add("--output_dir", "--save_dir", type=Path, default=Path(), help="a rerun there resumes (default: .)")
    _add_prompt_options(parser)
    parser.set_defaults(run=run)


def predict(parser: argparse.ArgumentParser) -> None:
    """Answer under a KV method, into pred/, or from compressed files, into <compressor>_pred/."""
    shared.add_sweep_options(parser, output_dir=".", methods="dense")
    parser.add_argument("--save_dir", dest="output_dir", type=Path, default=argparse.SUPPRESS, help="--output_dir")
    _add_run_options(parser, _SCRIPT_TASKS)
    add = _add_prompt_options(parser).add_argument
    add("--compressor", help="the model that compress.py ran (default: the only one in the folder)")
    add("--kv_methods", type=listed(), help="also compress the cache of each prompt, to --ratios or --budgets")
    add("--no_baseline", action="store_true", help="leave out `original`, and with it the paired differences")
    add = parser.add_argument_group("reader").add_argument
    add("--backend", type=str.lower, choices=["engine", "vllm", "chat", "completions"], help="default: engine")
    add("--base_url", help="of an OpenAI-compatible server, as in http://localhost:8000/v1; alone, it means chat")
    add("--api_key_env", default="OPENAI_API_KEY", help="the variable that holds its key (default: OPENAI_API_KEY)")
    add("--concurrency", type=typed(PositiveInt), default=8, help="requests at a time (default: 8)")
    add("--timeout", type=typed(PositiveInt), default=600, help="seconds per request (default: 600)")
    add("--tokenizer", help="counts and cuts a server's prompts (default: the model's)")
    add("--vllm_args", default="", help="for lm-eval's vllm model, as in tensor_parallel_size=2")


def evaluate(parser: argparse.ArgumentParser) -> None:
    """Score prediction folders, ours, the official tools' or KVCache-Factory's. Needs no model."""

    def run(options: argparse.Namespace) -> None:
        from longbench.evaluation import evaluate

        evaluate([SUITES[options.bench]] if options.bench else list(SUITES.values()), options)

    add = parser.add_argument
    add("--model", "--model_name", help="one experiment's name under pred/, or part of a reader's name (default: all)")
    add("--methods", "--method", type=listed(), help="parts of methods' names")
    add("--paras", "--parameters", type=listed(), help="parts of their parameters, as in t2000")
    add("--compressor", type=listed(), help="parts of compressors' names")
    add(*_SCRIPT_TASKS, type=listed(), help="default: all")
    add("--view", choices=["different_ratio", "different_compressor", "pred"], help="in place of the workbooks")
    add("--data_dir", type=Path, help="the folder that holds the predictions' folders (default: --output_dir)")
    add("--output_dir", "--save_dir", type=Path, help="default: --data_dir, else the current folder")
    _add_benchmark_options(parser)
    shared.add_report_options(parser)
    parser.set_defaults(run=run)
