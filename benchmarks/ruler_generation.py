"""Times RULER's generators beside lm-eval's own, with the same tokenizer, essays and questions.

Corpora and word lists are loaded before the clock starts. Both sides split sentences with an untrained
splitter, so that this needs no download.
"""

import argparse
import importlib
import io
import json
import time
from collections.abc import Callable, Iterable
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import nltk
from transformers import AutoTokenizer

from kv_lm_eval import DEFAULT_MODEL
from ruler_tasks.corpora import Corpora, word_list
from ruler_tasks.counting import TokenCounter
from ruler_tasks.fitting import Samples
from ruler_tasks.generators import GENERATORS, Needles


def peer_generators(tokenizer: Any, corpora: Corpora, data_dir: Path) -> Callable[[str, int, int], Iterable[Any]]:
    with mock.patch("nltk.download"):
        names = "prepare_niah", "niah_utils", "vt_utils", "cwe_utils", "fwe_utils", "qa_utils"
        niah, templates, vt, cwe, fwe, qa = (importlib.import_module(f"lm_eval.tasks.ruler.{name}") for name in names)
    vars(niah)["sent_tokenize"] = nltk.tokenize.PunktSentenceTokenizer().tokenize
    vars(qa)["download_json"] = lambda url: json.loads(next(data_dir.glob(f"**/*{Path(url).name}")).read_bytes())
    questions, essay = {"qa_1": qa.read_squad(), "qa_2": qa.read_hotpotqa()}, corpora.essays.text.split()

    def generate(task: str, length: int, count: int) -> Iterable[Any]:
        sizes, kind = {"num_samples": count, "max_seq_length": length}, GENERATORS[task]
        if isinstance(kind, Needles):
            haystack = kind.haystack.replace("noise", "repeat")
            shape = {"num_needle_k": kind.keys, "num_needle_v": kind.values, "num_needle_q": kind.queries}
            types = {"type_haystack": haystack, "type_needle_k": kind.key, "type_needle_v": kind.value}
            text = essay if haystack == "essay" else niah.get_haystack(haystack)
            return niah.generate_samples(text, tokenizer, template=templates.TEMPLATE, **shape, **types, **sizes)
        if task == "vt":
            [example] = vt.sys_vartrack_w_noise_random(tokenizer, num_samples=1, max_seq_length=500, incremental=5)
            return vt.sys_vartrack_w_noise_random(tokenizer, icl_example=example, **sizes)
        if task in questions:
            asked, documents = questions[task]
            return qa.generate_samples(tokenizer=tokenizer, docs=documents, qas=asked, tokens_to_generate=32, **sizes)
        return {"cwe": cwe.sys_word_pair_random, "fwe": fwe.sys_kwext}[task](tokenizer=tokenizer, **sizes)

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True, help="a folder with the essays, SQuAD and HotpotQA")
    parser.add_argument("--lengths", default="4096,32768")
    parser.add_argument("--num_samples", type=int, default=500)
    parser.add_argument("--alone", action="store_true", help="leave lm-eval out")
    options = parser.parse_args()
    tokenizer, corpora = AutoTokenizer.from_pretrained(DEFAULT_MODEL), Corpora(options.data_dir, "untrained")
    for generator in GENERATORS.values():
        generator.substitutes(corpora)
        generator.offline_size()
    word_list("adjective"), word_list("noun")
    questions = {"qa_1": len(corpora.squad.questions), "qa_2": len(corpora.hotpot.questions)}

    def ours(task: str, length: int, count: int) -> Iterable[Any]:
        corpora.sentences = cache(corpora.sentences.__wrapped__)  # no task profits from the one before
        return Samples(task, length, 42, TokenCounter(tokenizer), corpora).rows(count)

    sides = {"ours": ours}
    if not options.alone:
        sides["lm-eval"] = peer_generators(tokenizer, corpora, options.data_dir)  # type: ignore[assignment]
    for length in map(int, options.lengths.split(",")):
        totals = dict.fromkeys(sides, 0.0)
        for task in GENERATORS:
            line = f"{length:7} {task:16}"
            count = min(options.num_samples, questions.get(task, options.num_samples))
            for side, generate in sides.items():
                start = time.perf_counter()
                with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                    made = sum(1 for _ in generate(task, length, count))
                totals[side] += (seconds := time.perf_counter() - start)
                line += f"  {side} {seconds:6.2f} s ({made})"
            print(line, flush=True)
        print(f"{length:7} {'all':16}" + "".join(f"  {side} {seconds:6.2f} s" for side, seconds in totals.items()))


if __name__ == "__main__":
    main()
