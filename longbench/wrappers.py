# ruff: noqa: RUF001
"""The chat formats that LongBench's own script gives models that have no chat template. It knows them by name."""

import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from kv_lm_eval.runs.prompts import Text


@dataclass(frozen=True)
class Wrapper:
    name: str
    models: str  # a pattern for their names
    before: str
    after: str
    stop: str = ""

    def around(self, text: Text) -> Text:
        return Text(self.before + text.text + self.after, len(self.before) + text.question)


def _preamble(person: str) -> str:
    return (
        f"A chat between a curious {person} and an artificial intelligence assistant. "
        f"The assistant gives helpful, detailed, and polite answers to the {person}'s questions."
    )


WRAPPERS = (
    Wrapper("vicuna", "longchat|vicuna", f"{_preamble('user')} USER: ", " ASSISTANT:"),
    Wrapper("llama2", "llama-?2.*chat", "[INST]", "[/INST]"),
    # Officially the prompt ends at ###, and "Assistant:" is deleted from the reply.
    Wrapper("xgen", "xgen.*inst", f"{_preamble('human')}\n\n ### Human: ", "\n### Assistant:"),
    Wrapper("internlm", "internlm-chat", "<|User|>:", "<eoh>\n<|Bot|>:", stop="<eoa>"),
    Wrapper("chatglm2", "chatglm2", "[Round 1]\n\n问：", "\n\n答："),
)


def official_wrapper(model_name: str, tokenizer: Any) -> Wrapper | None:
    """A chat template wins. An adapter is also known by its base's name, if it takes that one's tokenizer."""
    if tokenizer.chat_template:
        return None
    for name in (model_name, tokenizer.name_or_path):
        parts = PurePath(name.lower()).parts
        own_name = parts[-3:-2] if parts[-2:-1] == ("snapshots",) else parts[-1:]  # as in the hub's cache
        for wrapper in WRAPPERS:
            if re.search(wrapper.models, "".join(own_name)):
                return wrapper
    return None
