"""The texts and word lists that RULER's tasks draw on. Each is loaded when a task first needs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.downloads import download_dataset_file, download_url
from kv_lm_eval.runs.essays import Prose, load_essays
from kv_lm_eval.runs.files import find_data, read_json

# The addresses in NVIDIA's download scripts.
SQUAD_URL = "https://rajpurkar.github.io/SQuAD-explorer/dataset/dev-v2.0.json"
HOTPOT_COPY = "namlh2004/hotpotqa", "hotpot_dev_distractor_v1.json", "7e54db4656209750ff487f6fdf8e39a66dba136b"
WORDS_URL = "https://github.com/NVIDIA/RULER/raw/main/scripts/data/synthetic/json/english_words.json"


@cache
def word_list(*kinds: str) -> list[str]:
    from wonderwords import RandomWord

    return sorted(set(RandomWord().filter(include_categories=list(kinds))))


@dataclass(frozen=True)
class Question:
    text: str
    answers: list[str]
    documents: list[str]
    related: Sequence[str] = ()  # the first choice of distractors


@dataclass(frozen=True)
class QuestionSet:
    questions: list[Question]
    documents: list[str]
    official_size: bool


def _squad(content: Any) -> QuestionSet:
    questions, documents = [], set()
    for article in content["data"]:
        paragraphs = list(dict.fromkeys(paragraph["context"] for paragraph in article["paragraphs"]))
        documents.update(paragraphs)
        for paragraph in article["paragraphs"]:
            for each in (each for each in paragraph["qas"] if not each["is_impossible"]):
                answers = [answer["text"] for answer in each["answers"]]
                questions.append(Question(each["question"], answers, [paragraph["context"]], paragraphs))
    return QuestionSet(questions, sorted(documents), len(questions) == 5928)


def _hotpot(content: Any) -> QuestionSet:
    questions = [
        Question(row["question"], [row["answer"]], [f"{title}\n{''.join(lines)}" for title, lines in row["context"]])
        for row in content
    ]
    return QuestionSet(
        questions, sorted({text for each in questions for text in each.documents}), len(questions) == 7405
    )


class Corpora:
    def __init__(self, data_dir: Path | None = None, splitter: str = "punkt") -> None:
        if data_dir is not None and not data_dir.is_dir():
            raise UsageError(f"--data_dir {data_dir} is not a folder.")
        self.data_dir, self.splitter = data_dir, splitter
        self.sentences = cache(self._sentences)

    def _load(self, title: str, names: Sequence[str], download: Callable[[], Path], parse: Callable[[Any], Any]) -> Any:
        path = download() if self.data_dir is None else find_data(self.data_dir, names, title)
        content = read_json(path)
        try:
            return parse(content)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UsageError(f"{path} is not in the official layout of {title} ({error!r}).") from None

    @cached_property
    def squad(self) -> QuestionSet:
        names = "squad.json", "*dev-v2.0.json"
        return self._load("SQuAD v2.0 dev", names, lambda: download_url(SQUAD_URL), _squad)

    @cached_property
    def hotpot(self) -> QuestionSet:
        names = "hotpotqa.json", HOTPOT_COPY[1]
        return self._load("HotpotQA dev distractor", names, lambda: download_dataset_file(*HOTPOT_COPY), _hotpot)

    @cached_property
    def many_words(self) -> list[str]:
        title, names = "RULER's long word list", ["english_words.json"]
        return self._load(title, names, lambda: download_url(WORDS_URL), lambda words: sorted(set(words.values())))

    @cached_property
    def essays(self) -> Prose:
        return load_essays(self.data_dir)

    @cached_property
    def _essay_words(self) -> list[str]:
        return self.essays.text.split()

    @cached_property
    def _split(self) -> Callable[[str], list[str]]:
        import nltk

        if self.splitter == "untrained":
            return nltk.tokenize.PunktSentenceTokenizer().tokenize
        try:
            nltk.data.find("tokenizers/punkt_tab/english/")
        except LookupError:
            if not nltk.download("punkt_tab", quiet=True):
                raise UsageError(
                    "Could not get NLTK's sentence model. Run `python -m nltk.downloader punkt_tab` where there is a "
                    "network, or ask for the unofficial --sentence_splitter untrained."
                ) from None
        return nltk.sent_tokenize

    def _sentences(self, words: int) -> list[str]:
        """The essays' first words, repeated if there are too few."""
        text = " ".join(islice(cycle(self._essay_words), words))
        return self._split(text)
