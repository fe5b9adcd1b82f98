"""LongBench's metrics, quirks included. Each scores a prediction against one answer, from 0 to 1."""

import difflib
import logging
import re
import string
import sys
from collections import Counter
from collections.abc import Sequence

# The official set lacks the opening double angle bracket.
_CHINESE_MARKS = "！？｡。＂＃＄％＆＇（）＊＋，－／：；＜＝＞＠［＼］＾＿｀｛｜｝～｟｠｢｣､、〃》「」『』【】〔〕〖〗〘〙〚〛〜〝〞〟〰〾〿–—‘’‛“”„‟…‧﹏"  # noqa: E501, RUF001
_NO_MARKS = str.maketrans("", "", string.punctuation)
_NO_CHINESE_MARKS = str.maketrans("", "", string.punctuation + _CHINESE_MARKS)
CODE_BACKENDS = ("difflib", "levenshtein")


def overlap_f1(predicted: Sequence[str], gold: Sequence[str]) -> float:
    common = (Counter(predicted) & Counter(gold)).total()
    return 2 * common / (len(predicted) + len(gold)) if common else 0.0


def _english_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_MARKS)).split()


def bare_chinese(text: str) -> str:
    return "".join(text.lower().translate(_NO_CHINESE_MARKS).split())


def _segments(text: str) -> list[str]:
    import jieba

    jieba.setLogLevel(logging.WARNING)
    return jieba.lcut(text, cut_all=False)


def f1(prediction: str, answer: str) -> float:
    return overlap_f1(_english_words(prediction), _english_words(answer))


def f1_zh(prediction: str, answer: str) -> float:
    predicted, gold = ([word for word in map(bare_chinese, _segments(text)) if word] for text in (prediction, answer))
    return overlap_f1(predicted, gold)


def rouge_l(prediction: str, answer: str) -> float:
    from rouge import Rouge

    # The package recurses once per word. The official scorer gives 0 when that passes Python's limit; we do not.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + len(prediction) + len(answer))
    try:
        return Rouge(metrics=["rouge-l"]).get_scores([prediction], [answer], avg=True)["rouge-l"]["f"]
    except ValueError:  # one side has no sentence
        return 0.0
    finally:
        sys.setrecursionlimit(limit)


def rouge_l_zh(prediction: str, answer: str) -> float:
    return rouge_l(" ".join(_segments(prediction)), " ".join(_segments(answer)))


def classification(prediction: str, answer: str, classes: Sequence[str]) -> float:
    named, skip = [], False
    for name in (name for name in classes if name in prediction):
        # The official scorer drops parts of the gold label while it iterates, and so never examines the next name.
        skip = not skip and name != answer and name in answer
        if not skip:
            named.append(name)
    return 1 / len(named) if answer in named else 0.0


def count(prediction: str, answer: str) -> float:
    numbers = re.findall(r"\d+", prediction)
    return numbers.count(answer) / len(numbers) if numbers else 0.0


def paragraph_number(answer: str) -> str | None:
    found = re.search(r"(?:Paragraph |段落)(\d+)", answer)
    return found[1] if found else None


def retrieval(prediction: str, answer: str) -> float:
    return count(prediction, paragraph_number(answer) or "")


def code_similarity(prediction: str, answer: str, backend: str = "difflib") -> float:
    """fuzzywuzzy's `ratio` of the first line of code. `fuzz.ratio` itself picks its matcher by what is installed."""
    from fuzzywuzzy import utils

    @utils.check_for_equivalence
    @utils.check_empty_string
    def ratio(first: str, second: str) -> int:
        if backend == "difflib":
            return utils.intr(100 * difflib.SequenceMatcher(None, first, second).ratio())
        from rapidfuzz.distance import Indel  # what python-Levenshtein's ratio calls

        return utils.intr(100 * Indel.normalized_similarity(first, second))

    lines = prediction.lstrip("\n").split("\n")
    return ratio(next((line for line in lines if not re.search("`|#|//", line)), ""), answer) / 100
