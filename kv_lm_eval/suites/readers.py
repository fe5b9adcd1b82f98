"""Readers other than the engine: vLLM, and OpenAI-compatible servers, through lm-eval's back ends."""

import argparse
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from kv_lm_eval.engine.examination import position_limit
from kv_lm_eval.engine.fingerprint import checkpoint_identity, tokenizer_identity
from kv_lm_eval.engine.loading import load_config, load_tokenizer
from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.files import digest
from kv_lm_eval.runs.prompts import Keep, Prompt

ATTEMPTS = 3
_FAILURES_TO_GIVE_UP = 8  # in a row: the server is down, or refuses the key
_VLLM_PROMPTS = 256  # per call; results are stored after each
logger = logging.getLogger(__name__)


class Reader(ABC):
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self.options = name, options
        try:
            self.tokenizer = load_tokenizer(options.tokenizer or name)
        except (OSError, UsageError) as error:
            if options.tokenizer:
                raise
            raise UsageError(
                f"No tokenizer was found for {name}. Give --tokenizer, a hub id or a folder, to count and cut prompts "
                "with, and --max_length."
            ) from error
        self.max_length = None if options.tokenizer else position_limit(load_config(name))
        self.eos = [self.tokenizer.eos_token_id]
        self.identity = {"name": name, **tokenizer_identity(self.tokenizer)}

    @abstractmethod
    def answers(self, texts: Sequence[str], **options: Any) -> Iterator[tuple[int, str]]:
        """(place, answer), as they come. A text that got no answer is left out."""

    def work(self, _: object, prompts: Sequence[Prompt], settings: object, keep: Keep, **options: Any) -> None:
        """A task's `work`. These caches cannot be measured, so their size is the prompt's."""
        for place, answer in self.answers([prompt.text for prompt in prompts], **options):
            size = prompts[place].split - 1
            cache = {"seen": size, "kept": size, "bytes": 0, "dense_bytes": 0, "shrunk": False}
            keep(place, 0, {"output": answer, "cache": cache})


class Server(Reader):
    def __init__(self, name: str, options: argparse.Namespace, chat: bool) -> None:
        from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI

        url = urlsplit(options.base_url)
        if url.scheme not in ("http", "https") or not url.hostname or url.username or url.password or url.query:
            raise UsageError(
                "--base_url should look like http://localhost:8000/v1. It is stored, so a key goes in the environment."
            )
        self._key = os.environ.get(options.api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{options.api_key_env} holds characters that no key has.")
        super().__init__(name, options)
        base = options.base_url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        base += "/v1" * (urlsplit(base).path == "")
        self.identity["base_url"], self.chat, self._failures = base, chat, 0
        # lm-eval logs a refusal's body, in which servers repeat the key.
        logging.getLogger("lm_eval.models.api_models").disabled = True
        self._client = (LocalChatCompletion if chat else LocalCompletionsAPI)(
            model=name,
            base_url=f"{base}{'/chat' * chat}/completions",
            tokenizer_backend=None,
            header={"Authorization": f"Bearer {self._key}"} if self._key else {"Accept": "application/json"},
            seed=options.seed,
            timeout=options.timeout,
        )

    def _ask(self, text: str, gen_kwargs: dict[str, Any]) -> str:
        if not self.chat and self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id:  # the server adds it
            text = text.removeprefix(self.tokenizer.bos_token)
        message = self._client.apply_chat_template([{"role": "user", "content": text}]) if self.chat else text
        # lm-eval's own parser turns a null or malformed reply into an empty answer.
        choice = self._client.model_call([message], gen_kwargs=gen_kwargs)["choices"][0]
        answer = choice["message"]["content"] if self.chat else choice["text"]
        if not answer and choice.get("finish_reason") == "length":  # the server keeps reasoning out of the text
            return "<think>"
        if not isinstance(answer, str) or choice.get("finish_reason") in ("content_filter", "abort", "error"):
            raise ValueError(f"the reply holds no answer (finish_reason {choice.get('finish_reason')})")
        return answer

    def _try(self, text: str, gen_kwargs: dict[str, Any]) -> str | None:
        from tenacity import Retrying, stop_after_attempt, wait_exponential

        if self._failures >= _FAILURES_TO_GIVE_UP:
            return None
        try:
            answer = Retrying(stop=stop_after_attempt(ATTEMPTS), wait=wait_exponential(), reraise=True)(
                self._ask, text, gen_kwargs
            )
        except (OSError, ValueError, LookupError, TypeError) as error:
            response = getattr(error, "response", None)
            # A refusal of this one prompt must not keep a rerun from ever reaching the later ones.
            self._failures += isinstance(error, OSError) and getattr(response, "status_code", 0) not in (400, 413, 422)
            said = "" if response is None or response.status_code in (401, 403) else response.text
            reason = f"{type(error).__name__}: {error} {said}"
            logger.warning("A request failed %d times: %r", ATTEMPTS, self._without_key(reason)[:400].strip())
            return None
        self._failures = 0
        return answer

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "<key>") if self._key else text

    def answers(self, texts: Sequence[str], **options: Any) -> Iterator[tuple[int, str]]:
        gen_kwargs = {"max_gen_toks": options["max_new_tokens"], "temperature": options.get("temperature", 0)}
        gen_kwargs["stop"] = None  # lm-eval sends an empty list, which some servers refuse
        pool = ThreadPoolExecutor(self.options.concurrency)
        try:
            asked = {pool.submit(self._try, text, gen_kwargs): place for place, text in enumerate(texts)}
            for done in as_completed(asked):
                if (answer := done.result()) is not None:
                    yield asked[done], answer
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


class VLLM(Reader):
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        from lm_eval.utils import simple_parse_args_string

        if find_spec("vllm") is None:
            raise UsageError("--backend vllm needs vLLM: pip install 'lm_eval[vllm]'.")
        super().__init__(name, options)
        self._arguments = {"dtype": options.dtype or "auto", "tokenizer": options.tokenizer, "seed": options.seed}
        self._arguments |= simple_parse_args_string(options.vllm_args)
        self.max_length = self._arguments.get("max_model_len") or self._arguments.get("max_length") or self.max_length
        # The arguments may hold a token.
        self.identity |= {"weights": checkpoint_identity(name), "vllm": [version("vllm"), digest(self._arguments)]}

    @cached_property
    def _model(self) -> Any:
        from lm_eval.models.vllm_causallms import VLLM

        return VLLM(self.name, **self._arguments)

    def answers(self, texts: Sequence[str], **options: Any) -> Iterator[tuple[int, str]]:
        from lm_eval.api.instance import Instance

        names = {"max_new_tokens": "max_gen_toks", "min_new_tokens": "min_tokens", "eos_token_id": "stop_token_ids"}
        gen_kwargs = {"until": [], "do_sample": False, "temperature": 0.0, "skip_special_tokens": True}
        gen_kwargs |= {names.get(name, name): value for name, value in options.items()}
        for first in range(0, len(texts), _VLLM_PROMPTS):
            requests = [Instance("generate_until", {}, (text, gen_kwargs), 0) for text in texts[first:][:_VLLM_PROMPTS]]
            yield from enumerate(self._model.generate_until(requests, disable_tqdm=True), first)


def open_reader(backend: str, name: str, options: argparse.Namespace) -> Reader:
    return VLLM(name, options) if backend == "vllm" else Server(name, options, chat=backend == "chat")
