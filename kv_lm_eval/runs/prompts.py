"""Prompts as the runner takes them, and the steps that turn a benchmark's text into one."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kv_lm_eval.chat import user_turn
from kv_lm_eval.errors import UsageError
from kv_lm_eval.reasoning import opened_by
from kv_lm_eval.runs.benchmark import Reference

if TYPE_CHECKING:
    from kv_lm_eval.engine import Request

Keep = Callable[[int, int, dict[str, Any]], None]  # stores a prompt's "output" and "cache" under a setting


@dataclass(frozen=True)
class Prompt:
    tokens: "array[int]"
    split: int  # tokens before it are the context, which is compressed
    reference: Reference = field(default_factory=dict)  # what the metric needs, as JSON
    truncated: bool = False
    thinking: bool = False  # the prompt ends inside the model's reasoning
    evidence: Sequence[str] = ()  # text that holds the answer; an inspection page marks it
    identity: str = ""  # tells apart samples that have no tokens of their own
    text: str = ""  # for a reader that takes no tokens
    original: "Prompt | None" = None  # where the context was cut as text: the whole prompt
    fields: Mapping[str, Any] = field(default_factory=dict)  # ... and what its prediction row shows

    def request(self) -> "Request":
        from kv_lm_eval.engine import Request

        return Request(self.tokens[: self.split], self.tokens[self.split :])


@dataclass(frozen=True)
class Task:
    name: str
    prompts: Sequence[Prompt]
    options: Mapping[str, Any]  # for Engine.generate, or for `work`
    source: Mapping[str, Any] = field(default_factory=dict)  # where the data came from, for provenance
    # In place of generation: work(engine, prompts, settings, keep, seed=seed, **options).
    work: Callable[..., None] | None = None
    divides_itself: bool = False  # every process calls `work` with all prompts
    call_tokens: int = 2**22  # per call of the engine, which holds them as Python numbers
    compression: Mapping[str, Any] = field(default_factory=dict)  # how the contexts were cut as text, if they were


@dataclass(frozen=True)
class Text:
    """A prompt's text, with the offset at which its question starts."""

    text: str
    question: int

    def as_user_turn(self, tokenizer: Any, thinking: bool = False) -> "Text":
        """One user turn and the header of the reply. A model without a chat template gets the text as it is."""
        if not tokenizer.chat_template:
            return self
        wrapped = user_turn(tokenizer, self.text, thinking)
        start = wrapped.rfind(self.text.strip())  # templates may trim the turn
        if start < 0:
            raise UsageError("The model's chat template rewrites the user's text, so the prompt cannot be checked.")
        return Text(wrapped, start + self.question - (len(self.text) - len(self.text.lstrip())))

    def encode(self, tokenizer: Any, question_seen: bool) -> Prompt:
        """Tokenizes the whole text once, with no second BOS after a chat template's."""
        has_bos = bool(tokenizer.bos_token) and self.text.startswith(tokenizer.bos_token)
        encoded = tokenizer(
            self.text, add_special_tokens=not has_bos, return_offsets_mapping=not question_seen, verbose=False
        )
        split = len(encoded["input_ids"])
        if not question_seen:
            split = max(1, first_token_past(encoded["offset_mapping"], self.question))
        return Prompt(array("I", encoded["input_ids"]), split, thinking=opened_by(self.text) is not None)

    def without_middle(self, tokenizer: Any, max_length: int) -> "Text":
        """LongBench's truncation: the first and the last half of `max_length` tokens, decoded apart."""
        encoded = tokenizer(self.text, return_offsets_mapping=True, verbose=False)
        tokens, half = encoded["input_ids"], max_length // 2
        if len(tokens) <= max_length:
            return self
        question = first_token_past(encoded["offset_mapping"], self.question)
        pieces = tokens[:half], tokens[-half:], tokens[: min(half, question)], tokens[len(tokens) - half : question]
        head, tail, *before_question = (tokenizer.decode(piece, skip_special_tokens=True) for piece in pieces)
        return Text(head + tail, sum(map(len, before_question)))


def first_token_past(offsets: Sequence[tuple[int, int]], character: int) -> int:
    return next((index for index, (_, end) in enumerate(offsets) if end > character), len(offsets))
