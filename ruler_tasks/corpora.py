"""The texts and word lists that RULER's tasks draw on. Each is loaded when a task first needs it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import cycle, islice
from pathlib import Path

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.downloads import download_dataset_file, download_url
from kv_lm_eval.runs.essays import Prose, load_essays
from kv_lm_eval.runs.files import COMPRESSIONS, Row, checked_row, find_data, read_json
from kv_lm_eval.runs.rows import find_rows, read_rows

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


def _squad_articles(path: Path) -> Iterator[Row]:
    """From the official file, its articles as rows, or the hub's layout of a row per question."""
    by_title: dict[str, list[Row]] = {}
    for where, row in read_rows(path, {}):
        if "data" in row:
            yield from row["data"]
        elif "paragraphs" in row:
            yield checked_row(row, {"paragraphs": list[dict]}, where)
        else:
            row = checked_row(row, {"title": str, "context": str, "question": str, "answers": dict}, where)
            answers = [{"text": text} for text in row["answers"]["text"]]
            question = {"question": row["question"], "answers": answers, "is_impossible": not answers}
            by_title.setdefault(row["title"], []).append({"context": row["context"], "qas": [question]})
    yield from ({"paragraphs": paragraphs} for paragraphs in by_title.values())


def _squad(path: Path) -> QuestionSet:
    questions, documents = [], set()
    for article in _squad_articles(path):
        paragraphs = list(dict.fromkeys(paragraph["context"] for paragraph in article["paragraphs"]))
        documents.update(paragraphs)
        for paragraph in article["paragraphs"]:
            for each in (each for each in paragraph["qas"] if not each["is_impossible"]):
                answers = [answer["text"] for answer in each["answers"]]
                questions.append(Question(each["question"], answers, [paragraph["context"]], paragraphs))
    return QuestionSet(questions, sorted(documents), len(questions) == 5928)


def _hotpot(path: Path) -> QuestionSet:
    questions = []
    for _, row in read_rows(path, {"question": str, "answer": str, "context": list | dict}):
        context = row["context"]
        if isinstance(context, dict):  # the hub's layout; the official one has pairs
            context = zip(context["title"], context["sentences"], strict=True)
        documents = [f"{title}\n{''.join(sentences)}" for title, sentences in context]
        questions.append(Question(row["question"], [row["answer"]], documents))
    return QuestionSet(
        questions, sorted({text for each in questions for text in each.documents}), len(questions) == 7405
    )


@contextmanager
def _official_layout(path: Path, title: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"Could not read {title}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{path} is not in the official layout of {title} ({error!r}).") from None


class Corpora:
    def __init__(self, data_dir: Path | None = None, splitter: str = "punkt") -> None:
        if data_dir is not None and not data_dir.is_dir():
            raise UsageError(f"--data_dir {data_dir} is not a folder.")
        self.data_dir, self.splitter = data_dir, splitter
        self.sentences = cache(self._sentences)

    def _questions(
        self, title: str, names: Sequence[str], download: Callable[[], Path], read: Callable[[Path], QuestionSet]
    ) -> QuestionSet:
        path = download() if self.data_dir is None else find_rows(self.data_dir, names, title)
        with _official_layout(path, title):
            return read(path)

    @cached_property
    def squad(self) -> QuestionSet:
        names = "squad.json", "*dev-v2.0.json"
        return self._questions("SQuAD v2.0 dev", names, lambda: download_url(SQUAD_URL), _squad)

    @cached_property
    def hotpot(self) -> QuestionSet:
        names = "hotpotqa.json", HOTPOT_COPY[1]
        return self._questions("HotpotQA dev distractor", names, lambda: download_dataset_file(*HOTPOT_COPY), _hotpot)

    @cached_property
    def many_words(self) -> list[str]:
        title, names = "RULER's long word list", [f"english_words.json{suffix}" for suffix in ("", *COMPRESSIONS)]
        path = download_url(WORDS_URL) if self.data_dir is None else find_data(self.data_dir, names, title)
        with _official_layout(path, title):
            return sorted(set(read_json(path).values()))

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
