"""Turns a task's rows into prompts, as the official scripts do."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.benchmark import Reference
from kv_lm_eval.runs.files import Row, digest, encodable
from kv_lm_eval.runs.prompts import Prompt, Task, Text
from longbench.sources import Source, first_rows
from longbench.suite import Suite
from longbench.wrappers import Wrapper

_SHORTEST = 32  # tokens of prompt, below which a task does not fit the model
_LONG_ANSWER = 2048  # new tokens; to make room for more would cost a prompt much of its text


@dataclass(frozen=True)
class Samples:
    """A task's filled templates, checked before any model loads."""

    task: str
    texts: Sequence[Text]
    references: Sequence[Reference]
    source: dict[str, Any]
    compression: Mapping[str, Any] = field(default_factory=dict)  # see Task
    fields: Sequence[Row] = ()  # see Prompt


def _around_context(suite: Suite, task: str, row: Row, where: str) -> tuple[str, str, str]:
    before, _, after = suite.tasks[task].template.partition("{context}")
    fields = suite.template_fields(task, row, where)
    return before.format_map(fields), fields["context"], after.format_map(fields)


def question_of(suite: Suite, task: str, row: Row, where: str) -> str:
    """What a query-aware prompt compressor sees: the filled template, without the context."""
    return "".join(_around_context(suite, task, row, where)[::2])


def samples_of(suite: Suite, task: str, rows: Sequence[tuple[str, Row]], source: Mapping[str, Any]) -> Samples:
    texts = []
    for where, row in rows:
        before, context, after = _around_context(suite, task, row, where)
        texts.append(Text(encodable(before + context + after), question=len(before) + len(context)))
    references = suite.references(task, rows, predicted=False)
    checksum = digest([digest(text.text) for text in texts], references)
    return Samples(
        task, texts, references, {"file": source["file"], "checksum": checksum, "limited": source["limited"]}
    )


def load_samples(suite: Suite, task: str, source: Source, limit: int | None) -> Samples:
    rows, limited = first_rows(suite, source, limit)
    return samples_of(suite, task, rows, {"file": source.name, "limited": limited})


def official_max_length(suite: Suite, limit: int | None) -> int:
    """3500, 7500, 15500 and 31500 for models of 4K to 32K, and the same rule for other sizes."""
    if limit is None:
        raise UsageError("The model's position limit is unknown. Give --max_length.")
    fitting = limit // 1000 * 1000 - 500 if limit >= 2000 else limit
    return min(fitting, suite.max_length or fitting)


@dataclass(frozen=True)
class Prompting:
    suite: Suite
    tokenizer: Any
    limit: int | None  # the reader's positions
    wrapper: Wrapper | None  # in place of a chat template
    question_seen: bool
    max_length: int | None
    max_new_tokens: int | None
    thinking_tokens: int | None
    backend: str = "engine"

    def task(self, samples: Samples) -> Task:
        spec, limit = self.suite.tasks[samples.task], self.limit
        new_tokens = min(spec.new_tokens, self.max_new_tokens or spec.new_tokens)
        new_tokens += (self.thinking_tokens or 0) if spec.chat else 0
        if limit and self.max_length and self.max_length > limit:
            raise UsageError(f"--max_length {self.max_length} exceeds the model's {limit} positions.")
        max_length = self.max_length or official_max_length(self.suite, limit)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:  # tokenizers let go of the interpreter's lock
            fit = partial(self._fit, samples.task, max_length=max_length, new_tokens=new_tokens)
            fitted = [*map(fit, samples.texts[:1]), *pool.map(fit, samples.texts[1:])]  # its first call configures it
        prompts = [
            replace(prompt, reference=reference, evidence=reference.get("answers", ()))
            for prompt, reference in zip(fitted, samples.references, strict=True)
        ]
        options = {"max_new_tokens": new_tokens, **self.suite.generation_options(samples.task, self.tokenizer)}
        source = samples.source | {"max_length": max_length}
        if self.backend == "chat":
            options["thinking"] = bool(self.thinking_tokens) and spec.chat
        elif self.wrapper and spec.chat:
            source["wrapper"] = self.wrapper.name
            if self.wrapper.stop:
                options["stop_strings"] = [self.wrapper.stop]
        return Task(samples.task, prompts, options, source)

    def _wrapped(self, task: str, text: Text) -> Text:
        if not self.suite.tasks[task].chat or self.backend == "chat":  # a chat server applies its own template
            return text
        if self.wrapper:
            return self.wrapper.around(text)
        return text.as_user_turn(self.tokenizer, bool(self.thinking_tokens))

    def _fit(self, task: str, text: Text, max_length: int, new_tokens: int) -> Prompt:
        """The official scripts can overrun the model's positions after wrapping. Then we cut more of the middle."""
        tokenizer, limit = self.tokenizer, self.limit
        official = self.suite.tasks[task].new_tokens
        may_cut_more = official <= _LONG_ANSWER or new_tokens < official
        while max_length >= _SHORTEST:
            cut = text.without_middle(tokenizer, max_length)
            wrapped = self._wrapped(task, cut)
            prompt = wrapped.encode(tokenizer, self.question_seen)
            excess = len(prompt.tokens) + new_tokens - limit if limit else 0
            if excess <= 0:
                return replace(prompt, truncated=cut is not text, text="" if self.backend == "engine" else wrapped.text)
            if not may_cut_more:
                break
            max_length = min(max_length, len(prompt.tokens)) - excess - 1
        raise UsageError(
            f"{task} writes {new_tokens} new tokens, which leaves no room for its prompt in the model's {limit} "
            "positions. Leave it out of --tasks, or give --max_new_tokens."
        )
