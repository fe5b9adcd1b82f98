"""Chat turns, from a tokenizer's template: how one is written, how thinking is turned off, and what ends a reply."""

from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError

from kv_lm_eval.reasoning import FORMATS, Markers, has_marker, left_open, opened_by, token_names

# Some chat templates print today's date, which would change every prompt, and every result, daily.
_FIXED_DATE = (
    "{% macro strftime_now(form) %}{{ form | replace('%Y', '2024') | replace('%B', 'July') | replace('%b', 'Jul')"
    " | replace('%m', '07') | replace('%-d', '26') | replace('%d', '26')"
    " | replace('%A', 'Friday') }}{% endmacro %}{{ '' }}"
)
_QUESTION, _ANSWER = "@question@", "@answer@"  # stand-ins, which show what a template writes around a message


def thinking_switches(thinking: bool) -> dict[str, Any]:
    """The template variables that turn thinking on or off. A template ignores those that it does not know."""
    switches: dict[str, Any] = {"enable_thinking": thinking, "thinking": thinking}
    if not thinking:
        switches["thinking_budget"] = 0
    return switches


def _render(tokenizer: Any, question: str, variables: Mapping[str, Any], answer: str | None = None) -> str:
    """A user's turn, and then the answer's turn or only its header."""
    messages = [{"role": "user", "content": question}]
    if answer is not None:
        messages.append({"role": "assistant", "content": answer})
    template = tokenizer.get_chat_template()
    if "strftime_now" in template:
        template = _FIXED_DATE + template
    return tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=answer is None, **{"chat_template": template, **variables}
    )


def user_turn(tokenizer: Any, text: str, thinking: bool = False) -> str:
    """One user turn and the header of the reply. With thinking off, the answer is what comes next."""
    turn = _render(tokenizer, text, thinking_switches(thinking))
    return turn if thinking else turn + reasoning_skip(tokenizer)


def reply_header(tokenizer: Any) -> str:
    """All that stands between a user's text and the answer, with thinking off."""
    return user_turn(tokenizer, _QUESTION).rpartition(_QUESTION)[2]


def _around_question(tokenizer: Any, variables: Mapping[str, Any]) -> tuple[str, str]:
    """What the template writes before a user's text, and the header that it gives the reply."""
    instructions, _, header = _render(tokenizer, _QUESTION, variables).rpartition(_QUESTION)
    for each in FORMATS:
        header = header.removeprefix(each.reopening)  # here it only ends the user's turn
    return instructions, header


def reasoning_skip(tokenizer: Any, variables: Mapping[str, Any] | None = None) -> str:
    """What must follow the template's own header for thinking to be off. `variables` are the user's, for it."""
    instructions, header = _around_question(tokenizer, {**thinking_switches(False), **(variables or {})})
    if has_marker(header):
        opened = left_open(header)
        return opened.ending if opened else ""
    template = tokenizer.get_chat_template()
    for each in FORMATS:
        if each.channel and all(name in template for name in (each.opening, *token_names(each.closing))):
            return each.empty
        # The template's own system prompt asks for reasoning, and no switch takes it away.
        if not each.channel and each.opening in instructions and each.closing in instructions:
            return each.empty
    return ""


def without_reasoning(tokenizer: Any, prompt: str) -> str:
    """Turns thinking off in a prompt that was wrapped elsewhere."""
    if opened := opened_by(prompt):
        return prompt + opened.ending
    if tokenizer.chat_template and (skip := reasoning_skip(tokenizer)):
        own_header = reply_header(tokenizer).removesuffix(skip)
        if prompt.endswith(own_header):
            return prompt + skip
    return prompt


def template_opens_reasoning(tokenizer: Any, thinking: bool) -> bool:
    """Whether a reply starts inside its reasoning where the template runs as it is, as on a server."""
    if not tokenizer.chat_template:
        return False
    _, header = _around_question(tokenizer, thinking_switches(thinking))
    return left_open(header) is not None


def may_reason(tokenizer: Any) -> bool:
    """Whether the vocabulary or the template knows a format of reasoning."""
    return bool(Markers(tokenizer).formats) or has_marker(str(tokenizer.chat_template))


def turn_end(tokenizer: Any) -> int | None:
    """The added token with which the template closes the assistant's turn."""
    if not tokenizer.chat_template:
        return None
    try:
        conversation = _render(tokenizer, _QUESTION, {}, _ANSWER)
    except (TemplateError, TypeError, ValueError):  # it takes no plain conversation; text can still be continued
        return None
    _, written, after = conversation.rpartition(_ANSWER)
    after = after.lstrip()
    for each in Markers(tokenizer).formats:
        if each.channel:  # what ends one message of several does not end the turn
            after = after.removeprefix(token_names(each.reopening)[0])
    added = tokenizer.get_added_vocab()
    names = [name for name in added if written and after.startswith(name)]
    return added[max(names, key=len)] if names else None


def reply_ends(generation_config: Any, tokenizer: Any) -> list[int]:
    """Every token that ends a reply. Checkpoints often name one in only one of these three places."""
    configured = getattr(generation_config, "eos_token_id", None)
    if configured is None:
        configured = []
    ends = list(configured) if isinstance(configured, list | tuple) else [configured]
    if tokenizer is not None:
        for token in (tokenizer.eos_token_id, turn_end(tokenizer)):
            if token is not None and token not in ends:
                ends.append(token)
    return ends
