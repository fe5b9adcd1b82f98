"""Loads a tokenizer that gives offsets, returns text as it got it, and has the checkpoint's chat template."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer, LlamaTokenizer, TokenizersBackend
from transformers.integrations.mistral import convert_tekken_tokenizer

from kv_lm_eval.engine.loading.files import home_of, naming_failures, optional_file
from kv_lm_eval.errors import UsageError
from kv_lm_eval.source import Source, SourceLike, template_text

_SAMPLE_TEXT = "the cat sat down"
_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"


def load_tokenizer(source: SourceLike) -> Any:
    source = Source.of(source)
    with naming_failures(source.name):
        home = home_of(source, "tokenizer_config.json")
        return read_tokenizer(home, revision=home.revision)


def read_tokenizer(source: Source, add_bos_token: bool | None = None, **hub_options: Any) -> Any:
    name = source.name
    options = hub_options if add_bos_token is None else hub_options | {"add_bos_token": add_bos_token}
    # mistral_common's own class has no offsets and takes no chat template.
    tokenizer = AutoTokenizer.from_pretrained(
        name, trust_remote_code=source.trust_remote_code, mistral_format=False, **options
    )
    template = source.chat_template or tokenizer.chat_template
    if template is None and (file := optional_file(name, "chat_template.json", **hub_options)):
        template = template_text(file)  # where a multimodal model's processor keeps it

    vocabulary_file = Path(str(getattr(tokenizer, "vocab_file", None)))
    if optional_file(name, "tokenizer.json", **hub_options):
        if not _is_faithful(tokenizer):  # the class that the checkpoint names has replaced the rules in that file
            as_saved = TokenizersBackend.from_pretrained(name, **options)
            tokenizer = as_saved if _is_faithful(as_saved) else tokenizer
    elif vocabulary_file.name == "tekken.json":
        tokenizer = _from_tekken(name, str(vocabulary_file), template, add_bos_token)
    elif vocabulary_file.name == "tokenizer.model" and _lost_leading_space(tokenizer, vocabulary_file):
        with_space = LlamaTokenizer.from_pretrained(name, **options)
        tokenizer = tokenizer if _lost_leading_space(with_space, vocabulary_file) else with_space

    tokenizer.chat_template = template or tokenizer.chat_template
    if source.chat_template is not None:
        _check_chat_template(tokenizer)
    return tokenizer


def with_chat_template(tokenizer: Any, template: str | None) -> Any:
    """The given tokenizer is left as it was."""
    if template is None or template == tokenizer.chat_template:
        return tokenizer
    tokenizer = deepcopy(tokenizer)
    tokenizer.chat_template = template
    _check_chat_template(tokenizer)
    return tokenizer


def _check_chat_template(tokenizer: Any) -> None:
    try:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": _SAMPLE_TEXT}], tokenize=False, add_generation_prompt=True
        )
    except (TemplateError, TypeError) as error:
        raise UsageError(f"The chat template fails on a user's message: {error}") from error
    if _SAMPLE_TEXT not in prompt:
        raise UsageError("The chat template leaves the user's message out of the prompt.")


def _is_faithful(tokenizer: Any) -> bool:
    tokens = tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False)
    return tokenizer.is_fast and tokenizer.decode(tokens).strip() == _SAMPLE_TEXT


def _lost_leading_space(tokenizer: Any, file: Path) -> bool:
    """SentencePiece may put a space before a text. transformers 5.17 forgets it for some model types."""
    from sentencepiece import SentencePieceProcessor

    try:
        first, *_ = SentencePieceProcessor(str(file)).encode(_SAMPLE_TEXT, out_type=str)
    except RuntimeError:  # tiktoken's files have the same name
        return False
    return first.startswith(_SPACE_MARK) and not tokenizer.tokenize(_SAMPLE_TEXT)[0].startswith(_SPACE_MARK)


def _from_tekken(name: str, file: str, template: str | None, add_bos_token: bool | None) -> Any:
    """Mistral's own format leaves BOS and the chat template to mistral_common."""
    tokenizer = convert_tekken_tokenizer(file, template)
    if tokenizer.chat_template is None:
        raise UsageError(
            f"{name} has only tekken.json, whose chat template comes from a package: "
            "pip install --upgrade mistral-common. Or give a chat template."
        )
    tokenizer.name_or_path = name
    tokenizer.add_bos_token = add_bos_token is not False
    return tokenizer
