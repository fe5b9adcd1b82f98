"""hf-kvcompressed: lm-eval's `hf` model, with its requests run by the engine."""

import json
import logging
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from kv_lm_eval.chat import may_reason, reasoning_skip, reply_ends, thinking_switches, turn_end
from kv_lm_eval.engine import Generation, Request, Score
from kv_lm_eval.engine.fingerprint import model_identity
from kv_lm_eval.engine.requests import common_prefix, tokenize
from kv_lm_eval.errors import TooLargeError, UnfitDocumentsError, UsageError
from kv_lm_eval.harness.arguments import checked_prefix_ratio
from kv_lm_eval.harness.loading import LoadedLM
from kv_lm_eval.harness.response_cache import use_own_table
from kv_lm_eval.harness.usage import PADDING, Usage
from kv_lm_eval.reasoning import RULES, Markers, answer_of

logger = logging.getLogger(f"lm_eval.{__name__}")  # lm-eval shows the log of its own tree only
_ADDED_TOKENS = 8  # more than any tokenizer puts around a text


@dataclass(frozen=True)
class Pending:
    request: Request
    origin: tuple[str, int | None]  # the task and the document
    truncated: bool = False


def run_pending(run: Callable[..., Any], pending: Sequence[Pending], settings: Any, **options: Any) -> Any:
    try:
        return run([each.request for each in pending], settings, **options)
    except TooLargeError as error:
        names = ("{}, document {}".format(*pending[index].origin) for index in error.requests)
        raise UnfitDocumentsError(str(error.named(names))) from None


class KVCompressedLM(LoadedLM):
    """Takes `method`, `ratio` or `budget`, the method's parameters, `prefix_ratio`, and all of HFLM's options."""

    chat_template_args: dict[str, Any]

    def __init__(self, pretrained: Any = None, method: object = None, prefix_ratio: float = 0.5, **arguments: Any):
        self.prefix_ratio = checked_prefix_ratio(prefix_ratio)
        self.usage = Usage()
        self._usage_elsewhere: list[Usage] = []  # of the other processes
        self._known_tokens: dict[str, list[int]] = {}
        self._origins: list[tuple[str, int | None]] = []
        super().__init__(pretrained, method, arguments)
        self._markers, self._turn_end = Markers(self.tokenizer), turn_end(self.tokenizer)
        self._thinking_off = self.chat_template_args.get("enable_thinking") is False
        if self._thinking_off:
            self.chat_template_args = thinking_switches(False) | self.chat_template_args

    @property
    def tokenizer_name(self) -> str:
        """lm-eval's cache of prompts goes by this name, and `hf`'s prompts may leave the reasoning open."""
        return super().tokenizer_name + ("__thinking_off" if self._thinking_off else "")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        prompt = super().apply_chat_template(chat_history, add_generation_prompt)
        if self._thinking_off and add_generation_prompt:
            prompt += reasoning_skip(self.tokenizer, self.chat_template_args)
        return prompt

    def _tokenize(self, texts: Sequence[str]) -> dict[str, list[int]]:
        return tokenize(self.tokenizer, texts, add_special_tokens=self.add_bos_token is not False)

    def tok_encode(self, string: str, *args: Any, **kwargs: Any) -> list[int]:
        if not args and not kwargs and string in self._known_tokens:
            return self._known_tokens[string]
        return super().tok_encode(string, *args, **kwargs)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        # HFLM tokenizes a context again for each choice, one string at a time. This does it once, in batches.
        prefix = self.tokenizer.decode(self.prefix_token_id)
        texts = [text for each in requests for text in (each.args[0].rstrip(), each.args[0] + each.args[1])]
        self._known_tokens = self._tokenize([text for text in texts if not text.startswith(prefix)])
        self._origins = _origins(requests)
        try:
            return super().loglikelihood(requests, disable_tqdm)
        finally:
            self._known_tokens, self._origins = {}, []

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """HFLM splits at the context's own length, which leaves no answer if that merges into the context's end."""
        context_tokens, answer_tokens = super()._encode_pair(context, continuation)
        if not answer_tokens:
            whole = self.tok_encode(context + continuation)
            split = common_prefix(context_tokens, whole)
            context_tokens, answer_tokens = whole[:split], whole[split:]
        return context_tokens or [self.prefix_token_id], answer_tokens

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, override_bs: Any = None
    ) -> list[tuple[float, bool]]:
        if self.engine is None:
            return super()._loglikelihood_tokens(requests, disable_tqdm, override_bs)
        pending = []
        for (_, context, continuation), origin in zip(
            requests, self._origins or [("", None)] * len(requests), strict=True
        ):
            room = self.max_length + 1 - len(continuation)
            if room < 1:
                raise UsageError(f"An answer of {len(continuation)} tokens exceeds max_length={self.max_length}.")
            pending.append(Pending(Request(context[-room:], continuation), origin, truncated=len(context) > room))

        def remember(index: int, score: Score) -> None:
            if requests[index][0] is not None:
                self.cache_hook.add_partial("loglikelihood", requests[index][0], (score.logprob, score.is_greedy))

        scores = self._run(self.engine.score, pending, "loglikelihood", disable_tqdm, remember)
        return [(score.logprob, score.is_greedy) for score in scores]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        if self.engine is None:
            return super().loglikelihood_rolling(requests, disable_tqdm)
        pending, documents = [], []
        for document, (request, origin) in enumerate(zip(requests, _origins(requests), strict=True)):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1):
                pending.append(Pending(self._split_window(*make_disjoint_window(window)), origin))
                documents.append(document)
        logprobs: list[dict[int, float]] = [{} for _ in requests]
        windows = Counter(documents)

        def total(document: int) -> float:
            return sum((logprob for _, logprob in sorted(logprobs[document].items())), 0.0)

        def remember(index: int, score: Score) -> None:
            document = documents[index]
            logprobs[document][index] = score.logprob
            if len(logprobs[document]) == windows[document]:
                self.cache_hook.add_partial("loglikelihood_rolling", requests[document].args, total(document))

        self._run(self.engine.score, pending, "loglikelihood_rolling", disable_tqdm, remember)
        return [total(document) for document in range(len(requests))]

    def _split_window(self, context: list[int], continuation: list[int]) -> Request:
        """A full window has a one-token context, so its first part is scored in prefill and then compressed."""
        tokens = context + continuation
        share = 0 if self.setting.online else self.prefix_ratio  # online, every token follows a cut
        split = max(len(context) - 1, int((len(tokens) - 1) * share)) + 1
        own_draws = zlib.crc32(repr(tokens).encode())  # windows can have the same one-token context
        return Request(tokens[:split], tokens[split:], scored_context=split - len(context), repeat=own_draws)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        if self.engine is None:
            return super().generate_until(requests, disable_tqdm)
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True, default=str)].append(index)
        # Every group's options are checked before any group runs.
        options = [self._generation_options(requests[indices[0]].args[1]) for indices in groups.values()]
        answers: dict[int, str] = {}
        for indices, group_options in zip(groups.values(), options, strict=True):
            texts = self._generate([requests[index] for index in indices], group_options, disable_tqdm)
            answers.update(zip(indices, texts, strict=True))
        return [answers[index] for index in range(len(requests))]

    def _generation_options(self, gen_kwargs: dict[str, Any]) -> dict[str, Any]:
        assert self.engine is not None
        options = dict(normalize_gen_kwargs(gen_kwargs, self.max_gen_toks))
        eos = self.tok_decode(self.eot_token_id, skip_special_tokens=False)
        options["stop_strings"] = handle_stop_sequences([stop for stop in options.pop("until") if stop], eos=eos)
        options["max_new_tokens"] = options.pop("max_gen_toks")
        if options["max_new_tokens"] >= self.max_length:
            raise UsageError(
                f"max_gen_toks={options['max_new_tokens']} leaves no room for a prompt in max_length={self.max_length}."
            )
        total_length = options.pop("max_length", None)
        self.engine.resolve_options(**options)
        return options | {"max_length": total_length}

    def _generate(self, requests: list[Instance], options: dict[str, Any], disable_tqdm: bool) -> list[str]:
        assert self.engine is not None
        engine, total_length = self.engine, options.pop("max_length")
        room = self.max_length - options["max_new_tokens"]
        tokens = whole = self._tokenize([request.args[0] for request in requests])
        if self.truncation:
            tokens = {text: self.tok_batch_encode([text], truncation=True)[0][0].tolist() for text in tokens}
        stops = options["stop_strings"]
        if self.think_end_token is not None:  # any text may yet turn out to be reasoning, so it is cut afterwards
            options = options | {"stop_strings": []}
        repeats: Counter[tuple[Any, ...]] = Counter()
        by_allowance: dict[int, dict[int, Pending]] = defaultdict(dict)
        for index, (request, origin) in enumerate(zip(requests, _origins(requests), strict=True)):
            prompt = tokens[request.args[0]] or [self.prefix_token_id]
            identity = request.task_name, request.doc_id, request.args[0]
            # HFLM's max_length option counts the prompt, and replaces max_gen_toks.
            allowance = (
                min(total_length, self.max_length) - len(prompt[-room:]) if total_length else options["max_new_tokens"]
            )
            truncated = len(whole[request.args[0]]) > min(room, len(prompt))
            pending = Pending(Request(prompt[-room:], repeat=repeats[identity]), origin, truncated)
            by_allowance[allowance][index] = pending
            repeats[identity] += 1

        answers: dict[int, str] = {}
        for allowance, group in by_allowance.items():
            indices = list(group)

            def remember(place: int, generation: Generation, indices: list[int] = indices) -> None:
                index = indices[place]
                answer = self._answer(tokens[requests[index].args[0]], generation.tokens)
                answers[index] = postprocess_generated_text(answer, stops, None)
                self.cache_hook.add_partial("generate_until", requests[index].args, answers[index])

            chosen = options | {"max_new_tokens": allowance}
            self._run(engine.generate, list(group.values()), "generate_until", disable_tqdm, remember, **chosen)
        return [answers[index] for index in range(len(requests))]

    def _answer(self, prompt: list[int], reply: list[int]) -> str:
        """The reply's text without its reasoning. It is empty if the reply ends before its reasoning does."""
        if reply and reply[-1] == self._turn_end:  # not every tokenizer marks it as special
            reply = reply[:-1]
        text, own_end = self._markers.decode(reply), self.think_end_token
        if isinstance(own_end, int) and own_end in reply:
            return self.tok_decode(reply[len(reply) - reply[::-1].index(own_end) :]).lstrip()
        if isinstance(own_end, str) and own_end and own_end in text:
            return text.rpartition(own_end)[2].lstrip()
        return answer_of(text, self._markers.opened_by(prompt)) or ""

    def _model_generate(self, context: torch.Tensor, max_length: int, stop: list[str], **options: Any) -> torch.Tensor:
        """HFLM's own generation, for a model that the engine refuses. It gets the same ends and loses its reasoning."""
        options.setdefault("eos_token_id", reply_ends(self.model.generation_config, self.tokenizer) or None)
        if self.backend != "causal" or (self.think_end_token is None and not may_reason(self.tokenizer)):
            return super()._model_generate(context, max_length, stop, **options)
        output = super()._model_generate(context, max_length, [], **options)  # HFLM then cuts the text at `stop`
        rows = []
        for prompt, reply in zip(context.tolist(), output[:, context.shape[1] :].tolist(), strict=True):
            answer = self._answer(prompt, reply)
            if answer != self.tok_decode(reply):
                reply = self.tok_encode(answer, add_special_tokens=False)
            rows.append(torch.tensor(prompt + reply))
        return pad_sequence(rows, batch_first=True, padding_value=self.tokenizer.pad_token_id)

    def _run(
        self,
        run: Callable[..., list[list[Any]]],
        pending: list[Pending],
        kind: str,
        disable_tqdm: bool,
        remember: Callable[[int, Any], None],
        **options: Any,
    ) -> list[Any]:
        options.setdefault("seed", torch.initial_seed())  # lm-eval's --seed
        if truncated := sum(each.truncated for each in pending):
            logger.warning("%d prompts exceed max_length=%d and lose their start.", truncated, self.max_length)
        with tqdm(total=len(pending), desc=f"Running {kind} requests", disable=disable_tqdm or self.rank != 0) as bar:

            def on_result(index: int, _: int, result: Score | Generation) -> None:
                each = pending[index]
                self.usage.add(
                    each.origin[0], result.cache, each.truncated, len(each.request.tail), each.request.scored_context
                )
                remember(index, result)
                bar.update()

            results = run_pending(run, pending, [self.setting], on_result=on_result, **options)
        return [result for (result,) in results]

    def truncated(self, requests: Sequence[Instance]) -> list[Instance]:
        """Those that will lose their start to max_length. A rolling likelihood takes its whole text, in windows."""
        long = []
        for request in requests:
            if request.request_type == "loglikelihood":  # the last token is scored, but not fed
                text, room = request.args[0] + request.args[1], self.max_length + 1
            elif request.request_type == "generate_until":
                new_tokens = normalize_gen_kwargs(request.args[1], self.max_gen_toks)["max_gen_toks"]
                text, room = request.args[0], self.max_length - new_tokens
            else:
                continue
            if len(text.encode(errors="replace")) + _ADDED_TOKENS > room:  # a token holds at least a byte
                long.append((request, text, room))
        tokens = self._tokenize([text for _, text, _ in long])
        return [request for request, text, room in long if len(tokens[text]) > room]

    def gather_object(self, obj: Any, dst: int = 0) -> list[Any] | None:
        """lm-eval calls this in every process once all requests have run, and `get_model_info` only in the first."""
        gathered = super().gather_object((obj, self.usage), dst)
        if gathered is None:
            return None
        self._usage_elsewhere = [usage for rank, (_, usage) in enumerate(gathered) if rank != self.rank]
        return [each for each, _ in gathered]

    def set_cache_hook(self, cache_hook: Any) -> None:
        if cache_hook.dbdict is not None:
            use_own_table(cache_hook.dbdict, self._identity())
        super().set_cache_hook(cache_hook)

    def _identity(self) -> dict[str, Any]:
        """All that decides an answer, beside the request."""
        options = (
            *("prefix_ratio", "max_length", "add_bos_token", "prefix_token_id"),
            *("truncation", "think_end_token", "mixed_precision_dtype", "softmax_dtype"),
        )
        return {
            "setting": self.setting.describe(),
            "seed": torch.initial_seed() if self.setting.method.stochastic else None,
            "model": model_identity(self.model, self.tokenizer, self._source),
            **{name: getattr(self, name) for name in options},
            **RULES,
        }

    def get_model_info(self) -> dict[str, Any]:
        measured = Usage.total([self.usage, *self._usage_elsewhere]).describe()
        if measured["kept_fraction"] is not None:
            logger.info("%s kept %.1f%% of the cache.", self.setting, 100 * measured["kept_fraction"])
        return super().get_model_info() | {
            "kv_compression": {
                "pretrained": self.model.name_or_path,
                "setting": self.setting.describe(),
                "question": "seen",
                "prefix_ratio": self.prefix_ratio,
                "runner": "hf" if self.engine is None else "engine",
                "measured": measured,
            }
        }


def _origins(requests: Sequence[Instance]) -> list[tuple[str, int | None]]:
    """Each request's task and document. lm-eval pads a process's share by giving its last request again."""
    origins, given = [], Counter[int]()
    for request in requests:
        given[id(request)] += 1
        is_padding = given[id(request)] > (request.repeats or 1)
        origins.append((PADDING if is_padding else request.task_name or "", request.doc_id))
    return origins
