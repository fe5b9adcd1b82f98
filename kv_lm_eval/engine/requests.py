"""Requests, and their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kv_lm_eval.errors import UsageError

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Request:
    """A context, which is compressed, and a tail that is fed afterwards: an answer to score, or a question.

    Both are text or both token ids. The context's last token is fed with the tail, so that even a one-token answer
    is predicted from the compressed cache. Requests with the same context share its prefill.
    """

    context: str | Sequence[int]
    tail: str | Sequence[int] = ()
    scored_context: int = 0  # when scoring: also score this many of the context's last tokens, uncompressed
    repeat: int = 0  # when sampling: requests that differ only in this get independent draws


@dataclass(frozen=True)
class Encoded:
    """A request as the engine runs it."""

    prefilled: Tokens  # the context less its last token
    fed: Tokens  # that token, then the tail
    scored_context: int
    repeat: int

    def __len__(self) -> int:
        return len(self.prefilled) + len(self.fed)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def tokenize(tokenizer: Any, texts: Sequence[str], add_special_tokens: bool = True) -> dict[str, list[int]]:
    """Each distinct text's tokens. A text that starts with BOS, as chat templates write it, gets no second one."""
    tokens: dict[str, list[int]] = {}
    for has_bos in (False, True):
        bos = tokenizer.bos_token
        batch = [text for text in dict.fromkeys(texts) if bool(bos and text.startswith(bos)) == has_bos]
        for first in range(0, len(batch), 256):  # the tokenizer's own records are far larger than the ids
            chunk = batch[first : first + 256]
            encoded = tokenizer(
                chunk, add_special_tokens=add_special_tokens and not has_bos, return_attention_mask=False, verbose=False
            )
            tokens.update(zip(chunk, encoded["input_ids"], strict=True))
    return tokens


def encode(requests: Sequence[Request | str], tokenizer: Any, vocabulary: int) -> list[Encoded]:
    if isinstance(requests, str | Request):
        raise UsageError("Give a list of requests, even for one.")
    listed = [Request(request) if isinstance(request, str) else request for request in requests]
    texts = []
    for index, request in enumerate(listed):
        if not isinstance(request, Request):
            raise UsageError(f"Request {index} is a {type(request).__name__}. Give text, or Request(context, tail).")
        if len(request.tail) and isinstance(request.tail, str) != isinstance(request.context, str):
            raise UsageError(f"Request {index} mixes text and token ids.")
        if isinstance(request.context, str):
            texts += [request.context, request.context + str(request.tail or "")]
    if texts and tokenizer is None:
        raise UsageError("Text needs a tokenizer: Engine(model, tokenizer).")
    tokens = tokenize(tokenizer, texts) if texts else {}

    encoded, contexts = [], dict[Tokens, Tokens]()
    for index, request in enumerate(listed):
        if isinstance(request.context, str):
            # The text is tokenized whole. A token that spans the seam goes to the tail.
            whole = tuple(tokens[request.context + str(request.tail or "")])
            split = common_prefix(tokens[request.context], whole)
            start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
            if split == 0 and whole and start is not None:
                whole, split = (start, *whole), 1
        else:
            whole, split = (*map(int, request.context), *map(int, request.tail)), len(request.context)
        if split == 0:
            raise UsageError(f"Request {index} has an empty context.")
        if min(whole) < 0 or max(whole) >= vocabulary:
            raise UsageError(f"Request {index} has a token id outside the model's vocabulary of {vocabulary}.")
        if not 0 <= request.scored_context < split:
            raise UsageError(f"Request {index}: scored_context should be from 0 to {split - 1}.")
        prefilled = contexts.setdefault(whole[: split - 1], whole[: split - 1])
        encoded.append(Encoded(prefilled, whole[split - 1 :], request.scored_context, request.repeat))
    return encoded
