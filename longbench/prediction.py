"""`kv-eval longbench` and `pred.py`: whole or compressed prompts, read by the engine or by another back end."""

import argparse
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from kv_lm_eval.errors import UsageError
from kv_lm_eval.plugins import split_parameters
from kv_lm_eval.runs.benchmark import Protocol
from kv_lm_eval.runs.prompts import Task
from longbench.prompting import Prompting, Samples, load_samples
from longbench.sources import find_sources
from longbench.suite import Suite
from longbench.wrappers import official_wrapper

if TYPE_CHECKING:
    from longbench.compressed_samples import Variants

_PROMPT_OPTIONS = (
    *("compressor", "kv_methods", "target_token", "compress_rate"),
    *("budget_policy", "chunk_size", "contrast_alpha", "rollout_m"),
)


def _reads_compressed(options: argparse.Namespace) -> bool:
    """`kvzip` names a method of each kind, and is the KV one unless a prompt option is given."""
    if "compressor" not in options:
        return False
    from kv_lm_eval.prompt import CompressorFactory

    def cuts_text(text: str) -> bool:
        with suppress(UsageError):
            name, _ = split_parameters(text, CompressorFactory.methods())
            return CompressorFactory.method(name).shown_name() != "kvzip"
        return False

    return any(getattr(options, name) is not None for name in _PROMPT_OPTIONS) or any(map(cuts_text, options.methods))


def _tasks(prompting: Prompting, loaded: "list[Samples | Variants]", plain: bool) -> Iterator[Task]:
    """With `plain`, KV methods also run on the whole prompts."""
    while loaded:  # each task's text is freed as it is done
        samples = loaded.pop(0)
        if isinstance(samples, Samples):
            yield prompting.task(samples)
            continue
        whole = prompting.task(samples.original)
        yield from [whole] * plain
        for each in samples.compressed:
            task = whole if each.texts == samples.original.texts else prompting.task(each)
            prompts = zip(task.prompts, whole.prompts, each.fields, strict=False)
            own = [replace(prompt, original=original, fields=fields) for prompt, original, fields in prompts]
            yield replace(task, prompts=own, compression=each.compression)


def predict(suite: Suite, options: argparse.Namespace) -> None:
    if options.max_length is not None and options.max_length < 32:
        raise UsageError("--max_length should be at least 32.")
    backend = getattr(options, "backend", None) or ("chat" if getattr(options, "base_url", None) else "engine")
    if (backend in ("chat", "completions")) != bool(getattr(options, "base_url", None)):
        raise UsageError("--base_url goes with --backend chat or completions, and they need it.")
    loaded: list[Samples | Variants] = []
    if compressed := _reads_compressed(options):
        from longbench.compressed_samples import CompressedData

        if (options.ratios or options.budgets) and not options.kv_methods:
            raise UsageError("--ratios and --budgets size --kv_methods. Give --target_token or --compress_rate.")
        if options.inspect is not None:
            raise UsageError("--inspect shows KV methods. Compressed prompts stand in the prediction files.")
        data = CompressedData(suite, options)
        loaded += map(data.variants, data.tasks())
        options.methods = options.kv_methods or ["dense"]
    if backend != "engine" and ([name.lower() for name in options.methods] != ["dense"] or options.inspect is not None):
        raise UsageError(f"KV methods run only on the engine, not on --backend {backend}.")
    from kv_lm_eval.suites.session import Session

    session = Session(options)
    for task, source in ({} if compressed else find_sources(suite, options.tasks, options.data_dir)).items():
        loaded.append(load_samples(suite, task, source, options.limit))
    lengths = {name: getattr(options, name) for name in ("max_length", "max_new_tokens", "thinking_tokens")}
    scoring = {"code_backend": options.code_backend or "difflib"}
    chosen = {"question": options.question, **scoring, **lengths}
    departures = {name: value for name, value in chosen.items() if value not in (None, "seen", "difflib")}
    shown = {"question": options.question}
    if backend != "engine":  # its max_length is no choice of the user's
        shown |= {"backend": backend, "max_length": departures.pop("max_length", "official")}
    protocol, seen = Protocol(suite, shown, departures, scoring), options.question == "seen"
    if backend == "engine":
        engine = session.engine
        wrapper = official_wrapper(session.workspace.model_name, engine.tokenizer)
        prompting = Prompting(suite, engine.tokenizer, engine.anatomy.max_length, wrapper, seen, **lengths)
        session.run(protocol, list(_tasks(prompting, loaded, plain=len(session.settings) > 1)))
        return
    from kv_lm_eval.suites.readers import open_reader

    reader = open_reader(backend, session.workspace.model_name, options)
    wrapper = official_wrapper(reader.name, reader.tokenizer)
    prompting = Prompting(suite, reader.tokenizer, reader.max_length, wrapper, seen, **lengths, backend=backend)
    tasks = [replace(task, work=reader.work) for task in _tasks(prompting, loaded, plain=False)]
    session.run_elsewhere(reader.identity, protocol, tasks)
