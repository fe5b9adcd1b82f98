"""Lengths x depths x trials, as prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.prompts import Prompt, Task, Text
from niah.haystack import Haystack, Placed
from niah.needles import Needle
from niah.scoring import Place

RESERVED = 200  # tokens of a length that Kamradt's method leaves for the instruction and the answer
_OPENING = "This is a very long story book: <book> "


@dataclass(frozen=True)
class Grid:
    haystack: Haystack
    depths: Sequence[float]
    trials: int
    seed: int
    question_seen: bool

    def tasks(self, name: str, needle: Needle, length: int, source: dict[str, object]) -> list[Task]:
        """A task per depth, whose samples are its trials. So more depths or trials extend a run."""
        tokenizer = self.haystack.tokenizer
        typical = needle.drawn(Random(0))
        hidden = len(tokenizer.encode(f"\n{typical.text}\n", add_special_tokens=False))
        frame = len(self._prompt(typical, Placed("", "", 0), 0, 0).tokens) + needle.new_tokens
        tokens = length - max(RESERVED + hidden, frame + 16)  # a long question or template needs more than is reserved
        if tokens < 1:
            raise UsageError(f"Length {length} leaves no room for a haystack. Give at least {length - tokens + 1}.")
        prompts: dict[float, list[Prompt]] = {depth: [] for depth in self.depths}
        for trial in range(self.trials):
            stretch = self.haystack.cut(self.haystack.start(trial, self.seed), tokens)
            for depth in self.depths:
                drawn = needle.drawn(Random(f"{self.seed} {length} {depth} {trial}"))
                prompts[depth].append(self._prompt(drawn, stretch.place(depth), depth, trial))
        options = {"max_new_tokens": needle.new_tokens}
        return [Task(str(Place(name, length, depth)), trials, options, source) for depth, trials in prompts.items()]

    def _prompt(self, needle: Needle, placed: Placed, depth: float, trial: int) -> Prompt:
        tokenizer = self.haystack.tokenizer
        book = f"{_OPENING}{placed.before}\n{needle.text}\n{placed.after} </book>."
        text = Text(f"{book}\n Based on the content of the book, Question: {needle.question}\nAnswer:", len(book))
        text = text.as_user_turn(tokenizer)
        gap = " " if needle.answer_prefix and not text.text[-1].isspace() else ""
        prompt = replace(text, text=text.text + gap + needle.answer_prefix).encode(tokenizer, self.question_seen)
        reference = {"depth": depth, "real_depth": round(placed.depth, 2), "trial": trial}
        reference_texts = {"needle": needle.text, "answer": needle.answer}
        return replace(prompt, reference=reference | reference_texts, evidence=[needle.text])
