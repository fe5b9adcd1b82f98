"""RULER's 13 tasks. Each draws one sample of a given size; fitting.py finds the size."""

import math
import string
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import ClassVar

from kv_lm_eval.errors import UsageError
from ruler_tasks.corpora import Corpora, QuestionSet, word_list

NOISE = "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again."
_SHORT = 4096  # below this length some tasks take smaller steps and fewer repeats


@dataclass(frozen=True)
class Setup:
    length: int
    corpora: Corpora
    wrap: Callable[[str], str]  # as a user turn, with the header of the reply
    count: Callable[[str], int]  # tokens


@dataclass(frozen=True)
class Sample:
    input: str
    answer_prefix: str
    outputs: list[str]


class Generator(ABC):
    new_tokens: ClassVar[int]
    question_start: ClassVar[str] = "\nQuestion:"  # its last occurrence in an input
    smallest: ClassVar[int] = 1

    @abstractmethod
    def draw(self, setup: Setup, random: Random, size: int, index: int) -> Sample: ...

    def step(self, length: int) -> int:
        """By how much the size changes for a sample that does not fit."""
        return 10

    def offline_size(self) -> float:
        """Sizes above this need a download."""
        return math.inf

    def substitutes(self, corpora: Corpora) -> list[str]:
        """What stands in for official material. Asking loads the task's corpus."""
        return []


def _distinct(draw: Callable[[], str], count: int) -> list[str]:
    found: dict[str, None] = {}
    while len(found) < count:
        found[draw()] = None
    return list(found)


def _insert(items: list[str], places: list[int], extras: list[str]) -> list[str]:
    """Puts `extras`, in order, before the items at `places`."""
    items = list(items)
    for place, extra in reversed(list(zip(sorted(places), extras, strict=True))):
        items.insert(place, extra)
    return items


_KINDS: dict[str, Callable[[Random], str]] = {
    "words": lambda random: f"{random.choice(word_list('adjective'))}-{random.choice(word_list('noun'))}",
    "numbers": lambda random: str(random.randrange(10**6, 10**7)),
    "uuids": lambda random: str(uuid.UUID(int=random.getrandbits(128), version=4)),
}
_DEPTHS = [round(100 * step / 39) for step in range(40)]


@dataclass(frozen=True)
class Needles(Generator):
    haystack: str
    key: str = "words"
    value: str = "numbers"
    keys: int = 1
    values: int = 1  # per key
    queries: int = 1

    new_tokens = 128
    question_start = "\nWhat "

    def step(self, length: int) -> int:
        return 500 if self.haystack == "essay" else 25 if length >= _SHORT else 5

    def substitutes(self, corpora: Corpora) -> list[str]:
        if self.haystack != "essay":
            return []
        essays = [f"haystack of {corpora.essays.label}"] * corpora.essays.substitute
        corpora.sentences(1)
        return essays + ["untrained sentence splitter"] * (corpora.splitter != "punkt")

    def _needle(self, key: str, value: str) -> str:
        return f"One of the special magic {self.value} for {key} is: {value}."

    def _context(self, setup: Setup, random: Random, size: int, keys: list[str], needles: list[str]) -> str:
        if self.haystack == "essay":
            sentences = setup.corpora.sentences(size)
            places = [len(sentences) * depth // 100 for depth in random.sample(_DEPTHS, len(needles))]
            return " ".join(_insert(sentences, places, needles))
        places, lines = random.sample(range(size), len(needles)), [NOISE] * size
        if self.haystack == "needle":
            lines = []
            while len(lines) < size:
                if (key := _KINDS[self.key](random)) not in keys:
                    lines.append(self._needle(key, _KINDS[self.value](random)))
        return "\n".join(_insert(lines, places, needles))

    def draw(self, setup: Setup, random: Random, size: int, index: int) -> Sample:
        keys = _distinct(lambda: _KINDS[self.key](random), self.keys)
        values = {key: _distinct(lambda: _KINDS[self.value](random), self.values) for key in keys}
        asked = random.sample(keys, self.queries)
        needles = [self._needle(key, value) for key in keys for value in values[key]]
        random.shuffle(needles)
        context = self._context(setup, random, size, keys, needles)
        query = f"{', '.join(asked[:-1])}, and {asked[-1]}" if asked[1:] else asked[0]
        single = self.queries * self.values == 1
        some, are, are_all, kind = (
            ("A", "is", "is", self.value[:-1]) if single else ("Some", "are", "are all", self.value)
        )
        text = (
            f"{some} special magic {kind} {are} hidden within the following text. Make sure to memorize it. I will "
            f"quiz you about the {kind} afterwards.\n{context}\nWhat {are_all} the special magic {kind} for {query} "
            "mentioned in the provided text?"
        )
        prefix = f" The special magic {kind} for {query} mentioned in the provided text {are}"
        return Sample(setup.wrap(text), prefix, [value for key in asked for value in values[key]])


class VariableTracking(Generator):
    new_tokens = 30
    smallest = 0
    _EXAMPLE_TOKENS = 500

    def step(self, length: int) -> int:
        return 10 if length >= _SHORT else 5

    def _chain(self, random: Random, size: int, letters: int) -> Sample:
        names = _distinct(lambda: "".join(random.choices(string.ascii_uppercase, k=letters)), 5)
        value = random.randint(10000, 99998)
        chain = [f"VAR {names[0]} = {value}", *(f"VAR {names[hop + 1]} = VAR {names[hop]} " for hop in range(4))]
        places = random.sample(range(size), 5) if size >= 5 else random.choices(range(size + 1), k=5)
        context = "\n".join(_insert([NOISE] * size, places, chain))
        text = (
            f"Memorize and track the chain(s) of variable assignment hidden in the following text.\n\n{context}\n"
            f"Question: Find all variables that are assigned the value {value} in the text above."
        )
        prefix = (
            " Answer: According to the chain(s) of variable assignment in the text above, 5 variables are assigned "
            f"the value {value}, they are: "
        )
        return Sample(text, prefix, names)

    def _example(self, setup: Setup, seed: float) -> str:
        def solved(size: int) -> str:
            example = self._chain(Random(seed), size, letters=3)
            return f"{example.input}{example.answer_prefix} {' '.join(example.outputs)}\n\n"

        line = setup.count(f"{NOISE}\n{NOISE}") - setup.count(NOISE)
        size = max(0, (self._EXAMPLE_TOKENS - setup.count(solved(0))) // line)
        while size and setup.count(solved(size)) > self._EXAMPLE_TOKENS:
            size -= 1
        return solved(size)

    def draw(self, setup: Setup, random: Random, size: int, index: int) -> Sample:
        example, task = self._example(setup, random.random()), self._chain(random, size, letters=5)
        return Sample(setup.wrap(example + task.input), task.answer_prefix, task.outputs)


class CommonWords(Generator):
    new_tokens = 120
    smallest = 10
    _PREFIX = " Answer: The top 10 words that appear most often in the list are:"

    def offline_size(self) -> float:
        return len(word_list("noun", "adjective", "verb"))

    @staticmethod
    def _numbered(words: list[str]) -> str:
        return " ".join([f"{number}. {word}" for number, word in enumerate(words, 1)])

    def _list(self, setup: Setup, random: Random, size: int, common: int, rare: int) -> tuple[str, list[str]]:
        pool = word_list("noun", "adjective", "verb") if size <= self.offline_size() else setup.corpora.many_words
        if size > len(pool):
            raise UsageError(f"cwe at length {setup.length} needs more than the {len(pool)} words of its list.")
        words = random.sample(pool, size)
        repeated = words[:10] * common + words[10:] * rare
        random.shuffle(repeated)
        text = (
            "Below is a numbered list of words. In these words, some appear more often than others. Memorize the ones "
            f"that appear most often.\n{self._numbered(repeated)}\nQuestion: What are the 10 most common words in the "
            "above list?"
        )
        return setup.wrap(text), words[:10]

    def draw(self, setup: Setup, random: Random, size: int, index: int) -> Sample:
        shown, repeats = ((40, 10, 3), (30, 3)) if setup.length >= _SHORT else ((20, 3, 1), (6, 1))
        example, solution = self._list(setup, random, *shown)
        text, outputs = self._list(setup, random, size, *repeats)
        return Sample(f"{example}{self._PREFIX} {self._numbered(solution)}\n{text}", self._PREFIX, outputs)


class FrequentWords(Generator):
    new_tokens = 50
    smallest = 50  # so that the three answers are more frequent than the rest

    def step(self, length: int) -> int:
        return max(1, (length - self.new_tokens) // 32)

    def draw(self, setup: Setup, random: Random, size: int, index: int) -> Sample:
        ranks = min(max(4, (setup.length - self.new_tokens) // 50), math.isqrt(size))  # later ranks never appear
        words = ["...", *_distinct(lambda: "".join(random.choices(string.ascii_lowercase, k=6)), ranks - 1)]
        coded = [word for rank, word in enumerate(words, 1) for _ in range(int(size / rank**2 / (math.pi**2 / 6)))]
        random.shuffle(coded)
        text = (
            "Read the following coded text and track the frequency of each coded word. Find the three most frequently "
            f"appeared coded words. {' '.join(coded)}\nQuestion: Do not provide any explanation. Please ignore the "
            "dots '....'. What are the three most frequently appeared words in the above coded text?"
        )
        prefix = " Answer: According to the coded text above, the three most frequently appeared words are:"
        return Sample(setup.wrap(text), prefix, words[1:4])


_INSTRUCTION = (
    "Answer the question based on the given documents. Only give me the answer and do not output any other words."
)


@dataclass(frozen=True)
class QuestionAnswering(Generator):
    corpus: str

    new_tokens = 32
    question_start = f"\n\n{_INSTRUCTION}"

    def substitutes(self, corpora: Corpora) -> list[str]:
        source: QuestionSet = getattr(corpora, self.corpus)
        return [] if source.official_size else [f"{len(source.questions)} questions of {self.corpus}"]

    def draw(self, setup: Setup, random: Random, size: int, index: int) -> Sample:
        source: QuestionSet = getattr(setup.corpora, self.corpus)
        if index >= len(source.questions):
            raise UsageError(
                f"This copy of {self.corpus} has only {len(source.questions)} questions. Lower --num_samples."
            )
        question = source.questions[index]
        chosen = dict.fromkeys(question.documents)
        for pool in (question.related, source.documents):
            for document in random.sample(pool, min(len(pool), size)):
                if len(chosen) < size:
                    chosen[document] = None
        documents = list(chosen)
        documents = (documents * math.ceil(size / len(documents)))[
            : max(size, len(documents))
        ]  # a small corpus repeats
        random.shuffle(documents)
        context = "\n\n".join(f"Document {number}:\n{text}" for number, text in enumerate(documents, 1))
        parts = _INSTRUCTION, "The following are given documents.", context, _INSTRUCTION, f"Question: {question.text}"
        text = "\n\n".join(parts)
        return Sample(setup.wrap(text), " Answer:", question.answers)


GENERATORS: dict[str, Generator] = {
    "niah_single_1": Needles("noise"),
    "niah_single_2": Needles("essay"),
    "niah_single_3": Needles("essay", value="uuids"),
    "niah_multikey_1": Needles("essay", keys=4),
    "niah_multikey_2": Needles("needle"),
    "niah_multikey_3": Needles("needle", key="uuids", value="uuids"),
    "niah_multivalue": Needles("essay", values=4),
    "niah_multiquery": Needles("essay", keys=4, queries=4),
    "vt": VariableTracking(),
    "cwe": CommonWords(),
    "fwe": FrequentWords(),
    "qa_1": QuestionAnswering("squad"),
    "qa_2": QuestionAnswering("hotpot"),
}
