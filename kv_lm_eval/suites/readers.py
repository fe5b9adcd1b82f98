"""Readers other than the engine: OpenAI-compatible servers, and vLLM through lm-eval."""

import argparse
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kv_lm_eval import chat, reasoning
from kv_lm_eval.engine.fingerprint import checkpoint_identity, folder_hash, tokenizer_identity, weights_identity
from kv_lm_eval.engine.loading import load_config, load_tokenizer
from kv_lm_eval.engine.positions import position_limit
from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.files import digest
from kv_lm_eval.runs.prompts import Keep, Prompt
from kv_lm_eval.suites.endpoint import REFUSED_REQUEST, Endpoint
from kv_lm_eval.suites.options import model_source

ATTEMPTS = 3
_FAILURES_TO_GIVE_UP = 8  # in a row: the server is down, or refuses the key
_UNFINISHED = reasoning.FORMATS[0].opening  # marks a reply as reasoning, where the server shows no opening
_VLLM_PROMPTS = 256  # per call; results are stored after each
logger = logging.getLogger(__name__)


class Reader(ABC):
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self.options = name, options
        self.source = source = model_source(options, name)
        try:
            self.tokenizer = load_tokenizer(
                replace(source, name=options.tokenizer, revision=None, config={}) if options.tokenizer else source
            )
        except (OSError, UsageError) as error:
            if options.tokenizer:
                raise
            raise UsageError(
                f"No tokenizer was found for {name}. Give --tokenizer, a hub id or a folder, to count and cut prompts "
                "with, and --max_length."
            ) from error
        self.max_length = source.position_limit if options.tokenizer else position_limit(load_config(source))
        self.markers, self.turn_end = reasoning.Markers(self.tokenizer), chat.turn_end(self.tokenizer)
        self.identity = tokenizer_identity(self.tokenizer)

    @abstractmethod
    def replies(self, prompts: Sequence[Prompt], options: Mapping[str, Any]) -> Iterator[tuple[int, str]]:
        """(place, reply), as they come. A prompt that got no reply is left out."""

    def _without_special_tokens(self, reply: str) -> str:
        """A reply that was asked for with its special tokens keeps only those that mark reasoning."""
        if not self.markers.special:
            return reply
        return self.markers.decode(self.tokenizer.encode(reply, add_special_tokens=False, verbose=False))

    def work(self, _: object, prompts: Sequence[Prompt], settings: object, keep: Keep, **options: Any) -> None:
        """A task's `work`. These caches cannot be measured, so their size is the prompt's."""
        stops = options.pop("stop_strings", [])  # a back end would apply them to the reasoning too
        for place, reply in self.replies(prompts, options):
            output = reasoning.cut_at_stop(reply, prompts[place].thinking, stops)
            size = prompts[place].split - 1
            cache = {"seen": size, "kept": size, "bytes": 0, "dense_bytes": 0, "shrunk": False}
            keep(place, 0, {"output": output, "cache": cache})


class Server(Reader):
    def __init__(self, name: str, options: argparse.Namespace, is_chat: bool) -> None:
        url = urlsplit(options.base_url)
        if url.scheme not in ("http", "https") or not url.hostname or url.username or url.password or url.query:
            raise UsageError(
                "--base_url should look like http://localhost:8000/v1. It is stored, so a key goes in the environment."
            )
        if is_chat and options.chat_template:
            raise UsageError("A chat server applies its own template. --chat_template needs --backend completions.")
        self._key = os.environ.get(options.api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{options.api_key_env} holds characters that no key has.")
        super().__init__(name, options)
        base = options.base_url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        base += "/v1" * (urlsplit(base).path == "")
        self.identity |= {"name": name, "base_url": base}  # all that is known of its weights
        self.is_chat, self._failures = is_chat, 0
        path = "chat/completions" if is_chat else "completions"
        self._endpoint = Endpoint(f"{base}/{path}", self._key, options.timeout)
        # A chat server's model may be counted with another's tokenizer, whose ids would mean nothing to it.
        self._own_tokenizer = not (is_chat and options.tokenizer)
        self._adds_bos = self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
        always_thinks = self.tokenizer.chat_template and chat.reasoning_skip(self.tokenizer)
        if is_chat and always_thinks and not options.thinking_tokens:
            logger.warning(
                "%s thinks whatever a chat server is told. --backend completions turns that off, and "
                "--thinking_tokens gives it room.",
                name,
            )

    def _fields(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """All of a request but its prompt."""
        fields = {
            "model": self.name,
            "max_tokens": options["max_new_tokens"],
            "temperature": options.get("temperature", 0),
            "seed": options["seed"],
        }
        if self.is_chat:
            fields["chat_template_kwargs"] = chat.thinking_switches(options["thinking"])
        if self._own_tokenizer and self.turn_end not in (None, self.tokenizer.eos_token_id):
            fields["stop_token_ids"] = [self.turn_end]
        if self._own_tokenizer and self.markers.special:
            fields["skip_special_tokens"] = False
        return fields

    def _ask(self, text: str, fields: Mapping[str, Any], template_opens: bool) -> str:
        """`template_opens`: a chat server's template begins the reasoning, so the reply shows no opening."""
        if self.is_chat:
            prompt: dict[str, Any] = {"messages": [{"role": "user", "content": text}]}
        else:  # the server adds BOS
            prompt = {"prompt": text.removeprefix(self.tokenizer.bos_token) if self._adds_bos else text}
        choice = self._endpoint.post({**fields, **prompt})["choices"][0]
        reply, reasoned_apart = _content(choice["message"]) if self.is_chat else (choice["text"], False)
        finish_reason = choice.get("finish_reason")
        if not reply and finish_reason == "length":  # the server keeps reasoning out of the text
            return _UNFINISHED
        if not isinstance(reply, str) or finish_reason in ("content_filter", "abort", "error"):
            raise ValueError(f"the reply holds no answer (finish_reason {finish_reason})")
        if template_opens and finish_reason == "length" and not reasoned_apart:
            reply = _UNFINISHED + reply
        return self._without_special_tokens(reply) if self._own_tokenizer else reply

    def _try(self, text: str, fields: Mapping[str, Any], template_opens: bool) -> str | None:
        from tenacity import Retrying, stop_after_attempt, wait_exponential

        if self._failures >= _FAILURES_TO_GIVE_UP:
            return None
        try:
            answer = Retrying(stop=stop_after_attempt(ATTEMPTS), wait=wait_exponential(), reraise=True)(
                self._ask, text, fields, template_opens
            )
        except (OSError, ValueError, LookupError, TypeError) as error:
            response = getattr(error, "response", None)
            # A refusal of this one prompt must not keep a rerun from ever reaching the later ones.
            self._failures += isinstance(error, OSError) and getattr(response, "status_code", 0) not in REFUSED_REQUEST
            said = "" if response is None or response.status_code in (401, 403) else response.text
            reason = f"{type(error).__name__}: {error} {said}"
            logger.warning("A request failed %d times: %r", ATTEMPTS, self._without_key(reason)[:400].strip())
            return None
        self._failures = 0
        return answer

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "<key>") if self._key else text

    def replies(self, prompts: Sequence[Prompt], options: Mapping[str, Any]) -> Iterator[tuple[int, str]]:
        fields = self._fields(options)
        template_opens = self.is_chat and chat.template_opens_reasoning(self.tokenizer, options["thinking"])
        self._endpoint.interrupted.clear()
        pool = ThreadPoolExecutor(self.options.concurrency)
        try:
            asked = {
                pool.submit(self._try, prompt.text, fields, template_opens): place
                for place, prompt in enumerate(prompts)
            }
            for done in as_completed(asked):
                if (reply := done.result()) is not None:
                    yield asked[done], reply
        finally:
            self._endpoint.interrupted.set()
            pool.shutdown(wait=False, cancel_futures=True)


def _content(message: Mapping[str, Any]) -> tuple[Any, bool]:
    """A chat message's text, and whether the server has taken the reasoning out of it."""
    content = message["content"]
    if isinstance(content, list):  # parts, of which some are reasoning
        return "".join(part["text"] for part in content if part["type"] == "text"), True
    return content, bool(message.get("reasoning_content") or message.get("reasoning"))


class VLLM(Reader):
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        from lm_eval.utils import simple_parse_args_string

        if find_spec("vllm") is None:
            raise UsageError("--backend vllm needs vLLM: pip install 'lm_eval[vllm]'.")
        super().__init__(name, options)
        self._arguments = {"dtype": options.dtype or "auto", "tokenizer": options.tokenizer, "seed": options.seed}
        if self.source.config:
            raise UsageError("vLLM reads the config itself. Give it overrides with --vllm_args hf_overrides=...")
        names = {"revision": "revision", "trust_remote_code": "trust_remote_code", "position_limit": "max_model_len"}
        self._arguments |= {names[own]: value for own, value in self.source.departures.items() if own in names}
        self._arguments |= simple_parse_args_string(options.vllm_args)
        self.max_length = self._arguments.get("max_model_len") or self._arguments.get("max_length") or self.max_length
        self.identity |= self._model_identity()

    def _model_identity(self) -> dict[str, Any]:
        """Folders that the arguments name count by what they hold."""
        arguments = dict(self._arguments)
        if arguments["tokenizer"]:
            arguments["tokenizer"] = tokenizer_identity(load_tokenizer(arguments["tokenizer"]))
        if arguments.get("lora_local_path"):
            arguments["lora_local_path"] = folder_hash(Path(arguments["lora_local_path"]))
        return {
            "weights": weights_identity(self.source) if Path(self.name).is_dir() else None,
            "checkpoint": checkpoint_identity(self.source),
            "generation_config": weights_identity(self.source, "generation_config.json"),
            "vllm": [version("vllm"), digest(arguments)],  # they may hold a token
        }

    @cached_property
    def _model(self) -> Any:
        from lm_eval.models.vllm_causallms import VLLM

        return VLLM(self.name, **self._arguments)

    def _generate(self, prompts: Sequence[Prompt], options: Mapping[str, Any], stop_tokens: list[int]) -> list[str]:
        from lm_eval.api.instance import Instance

        names = {"max_new_tokens": "max_gen_toks", "min_new_tokens": "min_tokens"}
        gen_kwargs: dict[str, Any] = {"until": [], "do_sample": False, "temperature": 0.0}
        gen_kwargs |= {names.get(name, name): value for name, value in options.items()}
        gen_kwargs["skip_special_tokens"] = not self.markers.special
        gen_kwargs["stop_token_ids"] = chat.reply_ends(None, self.tokenizer) + stop_tokens  # vLLM adds the config's
        requests = [Instance("generate_until", {}, (prompt.text, gen_kwargs), 0) for prompt in prompts]
        replies = self._model.generate_until(requests, disable_tqdm=True)
        return [self._without_special_tokens(reply) for reply in replies]

    def replies(self, prompts: Sequence[Prompt], options: Mapping[str, Any]) -> Iterator[tuple[int, str]]:
        stop_tokens = list(options.get("stop_token_ids", []))
        for first in range(0, len(prompts), _VLLM_PROMPTS):
            batch = prompts[first : first + _VLLM_PROMPTS]
            replies = dict(enumerate(self._generate(batch, options, stop_tokens)))
            # vLLM stops inside reasoning too. Such replies run again without the stop tokens, and are cut as text.
            again = [at for at, reply in replies.items() if stop_tokens and _only_reasons(batch[at], reply)]
            if again:
                stops = [self.tokenizer.decode([token]) for token in stop_tokens]
                for at, reply in zip(again, self._generate([batch[at] for at in again], options, []), strict=True):
                    replies[at] = reasoning.cut_at_stop(reply, batch[at].thinking, stops)
            yield from enumerate(replies.values(), first)


def _only_reasons(prompt: Prompt, reply: str) -> bool:
    answer = reasoning.answer_of(reply, prompt.thinking)
    return answer != reply and not answer


def open_reader(backend: str, name: str, options: argparse.Namespace) -> Reader:
    return VLLM(name, options) if backend == "vllm" else Server(name, options, is_chat=backend == "chat")
