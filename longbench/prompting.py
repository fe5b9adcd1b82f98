"""Turns a task's rows into prompts, as the official scripts do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.benchmark import Reference
from kv_lm_eval.runs.files import digest
from kv_lm_eval.runs.prompts import Prompt, Task, Text
from longbench.sources import Source, read_rows
from longbench.suite import Suite

if TYPE_CHECKING:
    from kv_lm_eval.engine import Engine

_SHORTEST = 32  # tokens of prompt, below which a task does not fit the model


@dataclass(frozen=True)
class Samples:
    """A task's filled templates, checked before any model loads."""

    task: str
    texts: Sequence[Text]
    references: Sequence[Reference]
    source: dict[str, Any]


def load_samples(suite: Suite, task: str, source: Source, limit: int | None) -> Samples:
    rows = list(read_rows(suite, source, limit and limit + 1))
    if not rows:
        raise UsageError(f"{source} has no rows.")
    limited, rows = bool(limit and len(rows) > limit), rows[:limit]
    before, _, after = suite.tasks[task].template.partition("{context}")
    texts = []
    for where, row in rows:
        fields = suite.template_fields(task, row, where)
        context = before.format_map(fields) + fields["context"]
        text = (context + after.format_map(fields)).encode(errors="replace").decode()  # a lone surrogate becomes "?"
        texts.append(Text(text, question=len(context)))
    references = suite.references(task, rows, predicted=False)
    checksum = digest([digest(text.text) for text in texts], references)
    return Samples(task, texts, references, {"file": source.name, "checksum": checksum, "limited": limited})


def official_max_length(suite: Suite, limit: int | None) -> int:
    """3500, 7500, 15500 and 31500 for models of 4K to 32K, and the same rule for other sizes."""
    if limit is None:
        raise UsageError("The model's config gives no position limit. Give --max_length.")
    fitting = limit // 1000 * 1000 - 500 if limit >= 2000 else limit
    return min(fitting, suite.max_length or fitting)


@dataclass(frozen=True)
class Prompting:
    suite: Suite
    engine: "Engine"
    question_seen: bool
    max_length: int | None
    max_new_tokens: int | None
    thinking_tokens: int | None

    def task(self, samples: Samples) -> Task:
        spec, tokenizer = self.suite.tasks[samples.task], self.engine.tokenizer
        limit = self.engine.anatomy.max_length
        new_tokens = min(spec.new_tokens, self.max_new_tokens or spec.new_tokens)
        new_tokens += (self.thinking_tokens or 0) if spec.chat else 0
        if limit and self.max_length and self.max_length > limit:
            raise UsageError(f"--max_length {self.max_length} exceeds the model's {limit} positions.")
        max_length = self.max_length or official_max_length(self.suite, limit)
        prompts = [
            replace(
                self._fit(samples.task, text, max_length, new_tokens),
                reference=reference,
                evidence=reference.get("answers", ()),
            )
            for text, reference in zip(samples.texts, samples.references, strict=True)
        ]
        own = self.suite.generation_options(samples.task, tokenizer, self.engine.resolve_options().eos_token_id)
        return Task(
            samples.task, prompts, {"max_new_tokens": new_tokens, **own}, samples.source | {"max_length": max_length}
        )

    def _fit(self, task: str, text: Text, max_length: int, new_tokens: int) -> Prompt:
        """The official scripts can overrun the model's positions after wrapping. Then we cut more of the middle."""
        tokenizer, limit = self.engine.tokenizer, self.engine.anatomy.max_length
        while max_length >= _SHORTEST:
            cut = text.without_middle(tokenizer, max_length)
            wrapped = cut.as_user_turn(tokenizer, bool(self.thinking_tokens)) if self.suite.tasks[task].chat else cut
            prompt = wrapped.encode(tokenizer, self.question_seen)
            excess = len(prompt.tokens) + new_tokens - limit if limit else 0
            if excess <= 0:
                return replace(prompt, truncated=cut is not text)
            max_length = min(max_length, len(prompt.tokens)) - excess - 1
        raise UsageError(
            f"{task} writes {new_tokens} new tokens, which leaves no room for a prompt in the model's {limit} "
            "positions. Leave it out of --tasks, or give --max_new_tokens."
        )
