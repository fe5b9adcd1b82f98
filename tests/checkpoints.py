"""Tiny look-alikes of the checkpoints that people use.

Each has the real one's model type, RoPE settings, position counts, markers, EOS lists, tokenizer class and chat
format, in files of the real layout. Widths, depths, vocabularies and Gemma's windows are smaller, and weights are
float32. Real chat formats are followed for system, user and assistant turns of text; tools and images are left out.

    folder = save_checkpoint(CHECKPOINTS["Qwen3-8B"], tmp_path)                  # random weights
    folder = save_checkpoint(CHECKPOINTS["Qwen3-8B"], tmp_path, answer="Paris")  # says a scripted reply

`sources` names the GitHub repositories whose copies of the real files gave the facts; a path may be in a repository's
history only. `unchecked` lists what no copy confirmed.
"""

import json
import string
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import pairwise

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

WRONG_ANSWER = "Rome"
THOUGHT = f"Maybe {WRONG_ANSWER}.\n\nNo, wait.\n"
JUNK = " Can I help with more?"


@dataclass(frozen=True)
class Vocabulary:
    """`settings` go into tokenizer_config.json."""

    kind: str  # "bytes" for byte-level BPE; "pieces" for SentencePiece; "bare pieces" if no space is put first
    settings: dict
    special: tuple[str, ...]
    plain: tuple[str, ...] = ()  # added tokens that survive skip_special_tokens
    swallow_space: tuple[str, ...] = ()  # added tokens with rstrip
    adds_bos: bool = False
    file: str = "tokenizer.json"


@dataclass(frozen=True)
class Reasoning:
    """How a scripted model reasons. It starts wherever in `steps` the prompt ends, and then answers."""

    steps: tuple[str, ...]  # one token each
    # Where a step has two successors the first is taken, unless a token that rules it out is in the text.
    rules_out: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    """In `config` and `generation`, a token's text stands for its id."""

    name: str
    config: dict
    generation: dict | None
    vocabulary: Vocabulary
    template: str | None
    reply_header: str  # what stands between the user's text and the reply, reasoning aside
    end_of_turn: str  # the token that the model really ends its turn with
    positions: int
    sources: tuple[str, ...]
    unchecked: str = ""
    reasoning: Reasoning | None = None
    template_file: str = "tokenizer_config.json"
    weights_file: str = "model.safetensors"


# Chat formats


def _each_turn(expression):
    return "{% for turn in messages %}{{ " + expression + " }}{% endfor %}"


def _if_prompting(expression, otherwise="''"):
    return "{{ (" + expression + ") if add_generation_prompt else " + otherwise + " }}"


# Takes a system turn out of `messages`, and leaves its text, or none, in `system`.
_SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% set messages = messages[1:] if system is not none else messages %}"
)
_BOS_AND_NO_SYSTEM = _SYSTEM + "{{ raise_exception('This format has no system turn.') if system else bos_token }}"
_LLAMA_2_FORMAT = _SYSTEM + _each_turn(
    "bos_token ~ '[INST] ' ~ ('<<SYS>>\n' ~ system ~ '\n<</SYS>>\n\n' if loop.first and system else '')"
    " ~ turn.content | trim ~ ' [/INST]' if turn.role == 'user' else ' ' ~ turn.content | trim ~ ' ' ~ eos_token"
)
_LLAMA_3_TURNS = _each_turn(
    "'<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\n\n' ~ turn.content | trim ~ '<|eot_id|>'"
) + _if_prompting("'<|start_header_id|>assistant<|end_header_id|>\n\n'")
_LLAMA_3_1_FORMAT = (
    _SYSTEM
    + "{{ bos_token }}<|start_header_id|>system<|end_header_id|>\n\n"
    + "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n{{ system or '' }}<|eot_id|>"
    + _LLAMA_3_TURNS
)
_MISTRAL_FORMAT = _BOS_AND_NO_SYSTEM + _each_turn(
    "'[INST] ' ~ turn.content ~ ' [/INST]' if turn.role == 'user' else turn.content ~ eos_token"
)
# The real default system prompt is a paragraph long, and shows the two markers in the same way.
_MINISTRAL_FORMAT = (
    _SYSTEM
    + "{{ bos_token }}[SYSTEM_PROMPT]{{ system or 'Reply like this:[THINK]A draft.[/THINK]The answer.' }}"
    + "[/SYSTEM_PROMPT]"
    + _each_turn("'[INST]' ~ turn.content ~ '[/INST]' if turn.role == 'user' else turn.content ~ eos_token")
)
_QWEN_2_5_FORMAT = (
    _SYSTEM
    + "<|im_start|>system\n{{ system or 'You are Qwen, created by Alibaba Cloud. You are a helpful assistant.' }}"
    + "<|im_end|>\n"
    + _each_turn("'<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>\n'")
    + _if_prompting("'<|im_start|>assistant\n'")
)


def _qwen_3_format(text_filter, when_thinking):
    """A closing assistant turn shows its reasoning, even if empty. Earlier ones lose theirs."""
    return (
        "{% for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\n' }}"
        "{% set text = turn.content" + text_filter + " %}"
        "{% if turn.role == 'assistant' %}"
        "{% set thought, _, answer = text.rpartition('</think>') %}"
        "{% set thought = turn.reasoning_content or thought %}"
        "{% set block = '<think>\n' ~ thought.replace('<think>', '').strip('\n') ~ '\n</think>\n\n' %}"
        "{{ (block if loop.last else '') ~ answer.lstrip('\n') }}"
        "{% else %}{{ text }}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    ) + _if_prompting(
        f"'<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '{when_thinking}')"
    )


_R1_BOS, _R1_EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"  # noqa: RUF001
_R1_USER, _R1_ASSISTANT = "<｜User｜>", "<｜Assistant｜>"  # noqa: RUF001
_R1_FORMAT = (
    _SYSTEM
    + "{{ bos_token }}{{ system or '' }}"
    + _each_turn(
        f"'{_R1_USER}' ~ turn.content if turn.role == 'user'"
        f" else '{_R1_ASSISTANT}' ~ turn.content.rpartition('</think>')[2] ~ eos_token"
    )
    + _if_prompting(f"'{_R1_ASSISTANT}<think>\n'")
)


def _phi_format(gap):
    turns = _each_turn(f"'<|' ~ turn.role ~ '|>{gap}' ~ turn.content ~ '<|end|>{gap}'")
    return turns + _if_prompting(f"'<|assistant|>{gap}'", otherwise="eos_token")


_GEMMA_TURNS = _each_turn(
    "'<start_of_turn>' ~ turn.role.replace('assistant', 'model') ~ '\n'"
    " ~ (system ~ '\n\n' if loop.first and system else '') ~ turn.content | trim ~ '<end_of_turn>\n'"
) + _if_prompting("'<start_of_turn>model\n'")
_GEMMA_2_FORMAT = _BOS_AND_NO_SYSTEM + _GEMMA_TURNS
_GEMMA_3_FORMAT = _SYSTEM + "{{ bos_token }}" + _GEMMA_TURNS
_HARMONY_FORMAT = (
    _SYSTEM
    + "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
    + "Knowledge cutoff: 2024-06\nCurrent date: {{ strftime_now('%Y-%m-%d') }}\n\n"
    + "Reasoning: {{ reasoning_effort | default('medium') }}\n\n"
    + "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>"
    + "{{ '<|start|>developer<|message|># Instructions\n\n' ~ system ~ '\n\n<|end|>' if system else '' }}"
    + "{% for turn in messages %}{% if turn.role == 'user' %}<|start|>user<|message|>{{ turn.content }}<|end|>"
    + "{% else %}{% set closing = loop.last and not add_generation_prompt %}"
    + "{% if closing and turn.thinking is defined %}"
    + "<|start|>assistant<|channel|>analysis<|message|>{{ turn.thinking }}<|end|>{% endif %}"
    + "<|start|>assistant<|channel|>final<|message|>{{ turn.content }}{{ '<|return|>' if closing else '<|end|>' }}"
    + "{% endif %}{% endfor %}"
    + _if_prompting("'<|start|>assistant'")
)

# Ways to reason

_OPENS_THINK = Reasoning(("\n", "<think>", "\n" + THOUGHT, "</think>", "\n\n"))
_INSIDE_THINK = Reasoning(("<think>", "\n", THOUGHT, "</think>", "\n\n"))
_BRACKETS = Reasoning(("[/INST]", "[THINK]", THOUGHT, "[/THINK]"))
_CHANNELS = Reasoning(
    (
        *("assistant", "<|channel|>", "analysis", "<|message|>", THOUGHT, "<|end|>"),
        *("<|start|>", "assistant", "<|channel|>", "final", "<|message|>"),
    ),
    rules_out={"analysis": "analysis", "final": THOUGHT},
)

# Vocabularies


def _settings(tokenizer_class, bos, eos, **others):
    return {"tokenizer_class": tokenizer_class, "bos_token": bos, "eos_token": eos, **others}


_LLAMA_2_VOCABULARY = Vocabulary(
    "pieces",
    _settings("LlamaTokenizer", "<s>", "</s>", unk_token="<unk>", pad_token=None, add_bos_token=True),
    special=("<unk>", "<s>", "</s>"),
    adds_bos=True,
)
_LLAMA_3_MARKERS = "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>"


def _llama_3_vocabulary(eos):
    settings = _settings("PreTrainedTokenizerFast", "<|begin_of_text|>", eos, clean_up_tokenization_spaces=True)
    return Vocabulary("bytes", settings, ("<|begin_of_text|>", "<|end_of_text|>", *_LLAMA_3_MARKERS), adds_bos=True)


_QWEN_2_VOCABULARY = Vocabulary(
    "bytes",
    _settings("Qwen2Tokenizer", None, "<|im_end|>", pad_token="<|endoftext|>", unk_token=None, add_bos_token=False),
    special=("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|video_pad|>"),
    plain=("<tool_call>", "</tool_call>"),
)
_QWEN_3_VOCABULARY = replace(_QWEN_2_VOCABULARY, plain=(*_QWEN_2_VOCABULARY.plain, "<think>", "</think>"))
# Byte-level, although it names a SentencePiece class. Only tokenizer_config.json asks for a BOS.
_R1_VOCABULARY = Vocabulary(
    "bytes",
    _settings("LlamaTokenizerFast", _R1_BOS, _R1_EOS, pad_token=_R1_EOS, unk_token=None)
    | {"add_bos_token": True, "legacy": True, "model_max_length": 16384},
    special=(_R1_BOS, _R1_EOS),
    plain=(_R1_USER, _R1_ASSISTANT, "<think>", "</think>"),
)
_PHI_MARKERS = "<|assistant|>", "<|system|>", "<|end|>", "<|user|>"
_GEMMA_VOCABULARY = Vocabulary(
    "bare pieces",
    _settings("GemmaTokenizer", "<bos>", "<eos>", pad_token="<pad>", unk_token="<unk>", add_bos_token=True),
    special=("<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"),
    adds_bos=True,
)

# Configs

_WIDTH = 64
_SIZES = {
    "hidden_size": _WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,  # large enough that attention is far from uniform
    "vocab_size": 448,  # as in most real ones, more rows than the tokenizer has tokens
}
_UNGROUPED = {"num_key_value_heads": 4}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 28, "patch_size": 14}
_GEMMA_WINDOW = 96  # 4,096 in Gemma 2 and 1,024 in Gemma 3; short prompts should exceed it


def _config(architecture, model_type, positions, **others):
    named = {"architectures": [architecture], "model_type": model_type, "max_position_embeddings": positions}
    return _SIZES | named | others


def _ids(bos, eos, **others):
    return {"bos_token_id": bos, "eos_token_id": eos, **others}


def _sampling(temperature, top_p, **others):
    return {"do_sample": True, "temperature": temperature, "top_p": top_p, **others}


def _phi_config(short_factor, long_factor, **others):
    """The factors run over the real ones' range, with one for each rotated pair."""
    remote = {"AutoConfig": "configuration_phi3.Phi3Config", "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    return _config("Phi3ForCausalLM", "phi3", 131072, **others) | {
        "auto_map": remote,
        "original_max_position_embeddings": 4096,
        "rope_scaling": {"type": "longrope", "short_factor": short_factor, "long_factor": long_factor},
        "rope_theta": 10000.0,
        "sliding_window": 262144,
    }


_LLAMA_2_CONFIG = _config("LlamaForCausalLM", "llama", 4096, rope_scaling=None) | _UNGROUPED | _ids("<s>", "</s>")
_LLAMA_3_1_CONFIG = _config("LlamaForCausalLM", "llama", 131072, rope_theta=500000.0) | {
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
}
_LLAMA_3_1_ENDS = ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]
_LLAMA_3_HEADER = "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
_QWEN_IDS = _ids("<|endoftext|>", "<|im_end|>")
_QWEN_GENERATION = _ids("<|endoftext|>", ["<|im_end|>", "<|endoftext|>"], pad_token_id="<|endoftext|>")
_QWEN_HEADER = "<|im_end|>\n<|im_start|>assistant\n"
_GEMMA_HEADER = "<end_of_turn>\n<start_of_turn>model\n"

_TPU = "sophgo/LLM-TPU: models/"
_ONNX = "microsoft/onnxruntime-extensions: test/data/"
_TRL = "huggingface/trl: trl/chat_templates/"
_MLC = "mlc-ai/mlc-llm: python/mlc_llm/model/model_preset.py"
_XINFERENCE = "xorbitsai/inference: xinference/model/llm/llm_family.json"  # templates and stop tokens
_AIC = "ai-dynamo/aiconfigurator: aic-core/src/aiconfigurator_core/model_configs/"

_TABLE = [
    Checkpoint(
        "Llama-2-7b-chat-hf",
        config=_LLAMA_2_CONFIG,
        generation=_ids("<s>", "</s>", pad_token_id="<unk>") | _sampling(0.6, 0.9, max_length=4096),
        vocabulary=replace(_LLAMA_2_VOCABULARY, file="tokenizer.model"),  # the real one has both files
        template=_LLAMA_2_FORMAT,
        reply_header=" [/INST]",
        end_of_turn="</s>",
        positions=4096,
        sources=(_TPU + "Llama2/compile/files/llama-2-7b-chat-hf", _TPU + "Llama2/support/token_config", _XINFERENCE),
        unchecked="the generation config, apart from its EOS",
    ),
    Checkpoint(
        "Meta-Llama-3-8B-Instruct",  # in this early revision, only the generation config names the end of a turn
        config=_config("LlamaForCausalLM", "llama", 8192, rope_theta=500000.0, rope_scaling=None)
        | _ids("<|begin_of_text|>", "<|end_of_text|>"),
        generation=_ids("<|begin_of_text|>", ["<|end_of_text|>", "<|eot_id|>"]) | _sampling(0.6, 0.9, max_length=4096),
        vocabulary=_llama_3_vocabulary(eos="<|end_of_text|>"),
        template="{{ bos_token }}" + _LLAMA_3_TURNS,
        reply_header=_LLAMA_3_HEADER,
        end_of_turn="<|eot_id|>",
        positions=8192,
        sources=(
            _TPU + "Llama3/compile/files/Meta-Llama-3-8B-Instruct",
            _TPU + "Llama3/token_config",
            _TRL + "llama3.jinja",
            _XINFERENCE,
        ),
        unchecked="the generation config, apart from its EOS; that tokenizer.json adds a BOS",
    ),
    Checkpoint(
        "Llama-3.1-8B-Instruct",
        config=_LLAMA_3_1_CONFIG | _ids("<|begin_of_text|>", _LLAMA_3_1_ENDS),
        generation=_ids("<|begin_of_text|>", _LLAMA_3_1_ENDS) | _sampling(0.6, 0.9),
        vocabulary=_llama_3_vocabulary(eos="<|eot_id|>"),
        template=_LLAMA_3_1_FORMAT,
        reply_header=_LLAMA_3_HEADER,
        end_of_turn="<|eot_id|>",
        positions=131072,
        sources=(
            _TPU + "Llama3_1/compile/files/Meta-Llama-3.1-8B-Instruct",
            _TPU + "Llama3_1/token_config",
            _TRL + "llama3_1.jinja",
            _XINFERENCE,
        ),
        unchecked="the sampling options, which are Llama 3.2's; that tokenizer.json adds a BOS",
    ),
    Checkpoint(
        "Mistral-7B-Instruct-v0.2",
        config=_config("MistralForCausalLM", "mistral", 32768, rope_theta=1e6, sliding_window=None)
        | _ids("<s>", "</s>"),
        generation=_ids("<s>", "</s>"),
        vocabulary=replace(_LLAMA_2_VOCABULARY, settings=_LLAMA_2_VOCABULARY.settings | {"legacy": True}),
        template=_MISTRAL_FORMAT,
        reply_header=" [/INST]",
        end_of_turn="</s>",
        positions=32768,
        weights_file="pytorch_model.bin",  # the real one has both kinds
        sources=(_TPU + "Mistral/compile/files/Mistral-7B-Instruct-v0.2", _TPU + "Mistral/token_config", _XINFERENCE),
        unchecked="the positions, which that copy has changed",
    ),
    Checkpoint(
        "Ministral-3-3B-Reasoning-2512",  # the wrapper of Mistral Small 3, and the markers of Magistral
        config={
            "architectures": ["Mistral3ForConditionalGeneration"],
            "model_type": "mistral3",
            "image_token_index": "[IMG]",
            "text_config": _SIZES
            | {"model_type": "ministral3", "head_dim": 16, "max_position_embeddings": 262144}
            | {"sliding_window": None, "tie_word_embeddings": True}
            | {
                "rope_parameters": {
                    "rope_type": "yarn",
                    "type": "yarn",
                    "factor": 16.0,
                    "original_max_position_embeddings": 16384,
                    "rope_theta": 1e6,
                    "beta_fast": 32.0,
                    "beta_slow": 1.0,
                    "mscale": 1.0,
                    "mscale_all_dim": 1.0,
                    "llama_4_scaling_beta": 0.1,
                }
            },
            "vision_config": _VISION | {"model_type": "pixtral", "head_dim": 8},
        },
        generation=_ids("<s>", "</s>", pad_token_id="<pad>"),
        vocabulary=Vocabulary(
            "bytes",
            _settings("TokenizersBackend", "<s>", "</s>", unk_token="<unk>", pad_token="<pad>"),
            special=(
                *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[IMG]", "<pad>"),
                *("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[THINK]", "[/THINK]"),
            ),
            adds_bos=True,
        ),
        template=_MINISTRAL_FORMAT,
        template_file="chat_template.jinja",
        reply_header="[/INST]",
        end_of_turn="</s>",
        reasoning=_BRACKETS,
        positions=262144,  # YaRN's factor is already counted
        sources=(
            _MLC,
            "ggml-org/llama.cpp: models/templates/mistralai-Ministral-3-14B-Reasoning-2512.jinja",
            _ONNX + "nvidia-mistral",
        ),
        unchecked="the generation config; the tokenizer's class; that the system and thinking markers are special",
    ),
    Checkpoint(
        "Qwen2.5-7B-Instruct",  # with YaRN added, as its card says
        config=_config("Qwen2ForCausalLM", "qwen2", 32768, rope_theta=1e6)
        | _QWEN_IDS
        | {"sliding_window": 131072, "use_sliding_window": False, "max_window_layers": 2}
        | {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}},
        generation=_QWEN_GENERATION | _sampling(0.7, 0.8, top_k=20, repetition_penalty=1.05),
        vocabulary=_QWEN_2_VOCABULARY,
        template=_QWEN_2_5_FORMAT,
        reply_header=_QWEN_HEADER,
        end_of_turn="<|im_end|>",
        positions=131072,
        sources=(_TPU + "Qwen2_5/config",),
    ),
    Checkpoint(
        "Qwen3-8B",
        config=_config("Qwen3ForCausalLM", "qwen3", 40960, head_dim=16, rope_theta=1000000, rope_scaling=None)
        | _QWEN_IDS,
        generation=_QWEN_GENERATION | _sampling(0.6, 0.95, top_k=20),
        vocabulary=_QWEN_3_VOCABULARY,
        template=_qwen_3_format(text_filter="", when_thinking=""),
        reply_header=_QWEN_HEADER,
        end_of_turn="<|im_end|>",
        reasoning=_OPENS_THINK,
        positions=40960,
        sources=(_AIC + "Qwen--Qwen3-8B_config.json", _TPU + "Qwen3/config", _TRL + "qwen3.jinja"),
    ),
    Checkpoint(
        "Qwen3.5-4B",  # only the tokenizer names the end of a turn
        config={
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "model_type": "qwen3_5",
            "image_token_id": "<|image_pad|>",
            "video_token_id": "<|video_pad|>",
            "tie_word_embeddings": True,
            "text_config": _SIZES
            | {"model_type": "qwen3_5_text", "head_dim": 32, "max_position_embeddings": 262144}
            | {"eos_token_id": "<|endoftext|>", "tie_word_embeddings": True}
            | {"layer_types": ["linear_attention", "full_attention"], "linear_conv_kernel_dim": 4}
            | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
            | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
            | {
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 10000000,
                    "partial_rotary_factor": 0.25,
                    "mrope_interleaved": True,
                    "mrope_section": [2, 1, 1],
                }
            },
            "vision_config": {"model_type": "qwen3_5", "depth": 1, "num_heads": 2, "num_position_embeddings": 4}
            | {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": _WIDTH},
        },
        generation=None,
        vocabulary=_QWEN_3_VOCABULARY,
        template=_qwen_3_format(text_filter=" | trim", when_thinking="<think>\n"),
        template_file="chat_template.jinja",
        reply_header=_QWEN_HEADER,
        end_of_turn="<|im_end|>",
        reasoning=_INSIDE_THINK,
        positions=262144,
        sources=(_TPU + "Qwen3_5/config", _TRL + "qwen3_5_think.jinja"),
        unchecked="that the configs equal the 0.8B model's, sizes aside",
    ),
    Checkpoint(
        "DeepSeek-R1-Distill-Llama-8B",
        config=_LLAMA_3_1_CONFIG | _ids(_R1_BOS, _R1_EOS),
        generation=_ids(_R1_BOS, _R1_EOS) | _sampling(0.6, 0.95),
        vocabulary=replace(_R1_VOCABULARY, special=(*_R1_VOCABULARY.special, *_LLAMA_3_MARKERS)),
        template=_R1_FORMAT,
        reply_header=_R1_ASSISTANT,
        end_of_turn=_R1_EOS,
        reasoning=_INSIDE_THINK,
        positions=131072,
        sources=(_XINFERENCE, "huggingface/transformers: issue 45488", _TPU + "DeepSeek/token_config"),
        unchecked="both configs, which follow Llama 3.1's; the tokenizer's settings, which are DeepSeek Coder's",
    ),
    Checkpoint(
        "DeepSeek-R1-Distill-Qwen-7B",
        config=_config("Qwen2ForCausalLM", "qwen2", 131072, rope_theta=10000)
        | _ids(_R1_EOS, _R1_EOS)
        | {"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 2},
        generation=_ids(_R1_BOS, _R1_EOS) | _sampling(0.6, 0.95),
        vocabulary=_R1_VOCABULARY,
        template=_R1_FORMAT,
        reply_header=_R1_ASSISTANT,
        end_of_turn=_R1_EOS,
        reasoning=_INSIDE_THINK,
        positions=131072,
        sources=(_XINFERENCE, _TPU + "DeepSeek/token_config"),
        unchecked="config.json, apart from its positions and EOS; the tokenizer, which follows the Llama distil's",
    ),
    Checkpoint(
        "Phi-3.5-mini-instruct",
        config=_phi_config([1.0, 1.0, 1.1, 1.2, 1.6, 2.0, 2.0, 2.8], [1.1, 1.6, 4.8, 28.6, 50.3, 62.6, 64.0, 64.8])
        | _UNGROUPED
        | _ids("<s>", "<|endoftext|>", pad_token_id="<|endoftext|>"),
        generation=_ids("<s>", ["<|end|>", "<|assistant|>", "<|endoftext|>"], pad_token_id="<|endoftext|>"),
        vocabulary=Vocabulary(
            "pieces",
            _settings("LlamaTokenizer", "<s>", "<|endoftext|>", pad_token="<|endoftext|>", unk_token="<unk>")
            | {"add_bos_token": False, "legacy": False, "padding_side": "left"},
            special=("<unk>", "<s>", "<|endoftext|>", *_PHI_MARKERS),
            plain=("</s>",),
            swallow_space=("</s>", *_PHI_MARKERS),
        ),
        template=_phi_format(gap="\n"),
        reply_header="<|end|>\n<|assistant|>\n",
        end_of_turn="<|end|>",
        positions=131072,
        sources=(_MLC, _ONNX + "phi-3-mini", _TRL + "phi3_5.jinja", _XINFERENCE),
        unchecked="that the tokenizer and the EOS list equal Phi-3-mini's",
    ),
    Checkpoint(
        "Phi-4-mini-instruct",
        config=_phi_config([1.0] * 6, [1.0, 2.4, 6.0, 14.6, 32.2, 47.8], partial_rotary_factor=0.75)
        | _ids("<|endoftext|>", "<|endoftext|>", pad_token_id="<|endoftext|>", tie_word_embeddings=True),
        generation=_ids("<|endoftext|>", ["<|end|>", "<|endoftext|>"], pad_token_id="<|endoftext|>"),
        vocabulary=Vocabulary(
            "bytes",
            _settings("GPT2Tokenizer", "<|endoftext|>", "<|endoftext|>", add_bos_token=False)
            | {"pad_token": "<|endoftext|>", "unk_token": "<|endoftext|>"},
            special=("<|endoftext|>", *_PHI_MARKERS),
            swallow_space=_PHI_MARKERS,
        ),
        template=_phi_format(gap=""),
        reply_header="<|end|><|assistant|>",
        end_of_turn="<|end|>",
        positions=131072,
        sources=(_MLC, _ONNX + "phi-4-mini"),
        unchecked="the generation config",
    ),
    Checkpoint(
        "gemma-2-9b-it",  # only the template names the end of a turn
        config=_config("Gemma2ForCausalLM", "gemma2", 8192, head_dim=16, query_pre_attn_scalar=16, rope_theta=10000.0)
        | _ids("<bos>", "<eos>", pad_token_id="<pad>", cache_implementation="hybrid")
        | {"sliding_window": _GEMMA_WINDOW, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        generation=_ids("<bos>", "<eos>", pad_token_id="<pad>", cache_implementation="hybrid"),
        vocabulary=_GEMMA_VOCABULARY,
        template=_GEMMA_2_FORMAT,
        reply_header=_GEMMA_HEADER,
        end_of_turn="<end_of_turn>",
        positions=8192,
        sources=(_MLC, _TRL + "gemma.jinja", _ONNX + "gemma"),
        unchecked="the generation config, which here repeats config.json; the tokenizer, which is Gemma 1's",
    ),
    Checkpoint(
        "gemma-3-4b-it",
        config={
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            "eos_token_id": ["<eos>", "<end_of_turn>"],
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<image_soft_token>",
            "mm_tokens_per_image": 4,
            "text_config": _SIZES  # as in the real one, the positions are left to transformers' default
            | {"model_type": "gemma3_text", "head_dim": 16, "query_pre_attn_scalar": 16}
            | {"sliding_window": _GEMMA_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            "vision_config": _VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        },
        generation=_ids("<bos>", ["<eos>", "<end_of_turn>"], pad_token_id="<pad>", cache_implementation="hybrid")
        | {"do_sample": True, "top_k": 64, "top_p": 0.95},
        vocabulary=replace(
            _GEMMA_VOCABULARY,
            special=(*_GEMMA_VOCABULARY.special, "<start_of_image>", "<end_of_image>", "<image_soft_token>"),
        ),
        template=_GEMMA_3_FORMAT,
        reply_header=_GEMMA_HEADER,
        end_of_turn="<end_of_turn>",
        positions=131072,  # the linear factor is already counted
        sources=(_TPU + "Gemma3/config",),
    ),
    Checkpoint(
        "gpt-oss-20b",  # without the MXFP4 packing of its experts
        config=_config("GptOssForCausalLM", "gpt_oss", 131072, head_dim=16, rope_theta=150000)
        | {"eos_token_id": "<|return|>", "pad_token_id": "<|endoftext|>"}
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "attention_bias": True}
        | {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
        | {
            "initial_context_length": 4096,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 32.0,
                "original_max_position_embeddings": 4096,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "truncate": False,
            },
        },
        generation=_ids("<|startoftext|>", ["<|return|>", "<|endoftext|>", "<|call|>"])
        | {"pad_token_id": "<|endoftext|>", "do_sample": True},
        vocabulary=Vocabulary(
            "bytes",
            _settings("PreTrainedTokenizerFast", "<|startoftext|>", "<|return|>", pad_token="<|endoftext|>"),
            special=(
                *("<|startoftext|>", "<|endoftext|>", "<|return|>", "<|constrain|>", "<|channel|>"),
                *("<|start|>", "<|end|>", "<|message|>", "<|call|>"),
            ),
        ),
        template=_HARMONY_FORMAT,
        template_file="chat_template.jinja",
        reply_header="<|end|><|start|>assistant",
        end_of_turn="<|return|>",
        reasoning=_CHANNELS,
        positions=131072,  # YaRN's factor is already counted
        sources=(_AIC + "openai--gpt-oss-20b_config.json", _ONNX + "gpt-oss", _TRL + "gptoss.jinja"),
        unchecked="the generation config, known only from quotations; that tokenizer.json adds no BOS",
    ),
    Checkpoint(
        "longchat-v1.5-7b-32k",
        config=_LLAMA_2_CONFIG
        | {"pad_token_id": "<unk>", "max_sequence_length": 32768, "rope_scaling": {"type": "linear", "factor": 8.0}},
        generation=_ids("<s>", "</s>", pad_token_id="<unk>"),
        vocabulary=replace(
            _LLAMA_2_VOCABULARY,
            settings=_LLAMA_2_VOCABULARY.settings | {"pad_token": "<unk>", "legacy": False},
            file="tokenizer.model",
        ),
        template=None,
        reply_header=" ASSISTANT:",  # LongBench wraps its prompts in Vicuna's format
        end_of_turn="</s>",
        positions=32768,
        weights_file="pytorch_model.bin",
        sources=(),
        unchecked="all of it: no copy of its files was found",
    ),
]
CHECKPOINTS = {checkpoint.name: checkpoint for checkpoint in _TABLE}


def save_checkpoint(checkpoint, parent, answer=None):
    """Saves a look-alike into a folder of its name under `parent`, and returns that folder.

    With an `answer`, greedy decoding gives: its reasoning (which holds THOUGHT), if it has any and the prompt leaves
    it to think; the answer, as one token; its end of turn; and then JUNK for ever. Such a model's head is never tied,
    and it ignores all but the end of a prompt, so compare likelihoods on random weights.
    """
    folder = parent / checkpoint.name
    folder.mkdir(parents=True)
    words = [*checkpoint.reasoning.steps] if checkpoint.reasoning else []
    words += [answer, JUNK] if answer else []
    ids = _save_tokenizer(checkpoint, words, folder)

    config = _with_ids(checkpoint.config, ids)
    if answer:
        config["tie_word_embeddings"] = False
        config.get("text_config", {})["tie_word_embeddings"] = False
    torch.manual_seed(0)
    architecture = getattr(transformers, config["architectures"][0])
    model = architecture(architecture.config_class.from_dict(deepcopy(config)))
    if answer:
        _script(model, checkpoint, answer, ids)
    if checkpoint.weights_file == "pytorch_model.bin":
        torch.save(model.state_dict(), folder / checkpoint.weights_file)
    else:
        model.generation_config = transformers.GenerationConfig()
        model.save_pretrained(folder)
        (folder / "generation_config.json").unlink()

    # Written as published: transformers would save them in today's spelling.
    _write_json(folder / "config.json", config)
    if checkpoint.generation:
        _write_json(folder / "generation_config.json", _with_ids(checkpoint.generation, ids))
    return folder


def _write_json(path, content):
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding="utf-8")


def _with_ids(config, ids):
    resolved = {}
    for key, value in config.items():
        if isinstance(value, dict):
            value = _with_ids(value, ids)
        elif key.endswith(("_token_id", "_token_index")):
            value = [ids[token] for token in value] if isinstance(value, list) else ids[value]
        resolved[key] = value
    return resolved


def _save_tokenizer(checkpoint, words, folder):
    """About one token per character, and one for each of `words`. Returns the ids of the words and the markers."""
    vocabulary = checkpoint.vocabulary
    markers = [*vocabulary.special, *vocabulary.plain]
    words = [word for word in words if word not in markers]
    build = _byte_level_tokenizer if vocabulary.kind == "bytes" else _piece_tokenizer
    tokenizer, spellings = build(vocabulary, words)

    added = {}
    for marker in markers:
        flags = {"special": marker in vocabulary.special, "rstrip": marker in vocabulary.swallow_space}
        flags |= {"normalized": False, "lstrip": False, "single_word": False}
        tokenizer.add_tokens([AddedToken(marker, **flags)])
        added[tokenizer.token_to_id(marker)] = {"content": marker, **flags}
    if vocabulary.adds_bos:
        bos = vocabulary.settings["bos_token"]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    if vocabulary.file == "tokenizer.model":
        _save_sentencepiece(tokenizer, vocabulary, folder / vocabulary.file)
    else:
        tokenizer.save(str(folder / vocabulary.file))

    settings = {"added_tokens_decoder": added, "clean_up_tokenization_spaces": False} | vocabulary.settings
    if checkpoint.template_file == "chat_template.jinja":
        (folder / checkpoint.template_file).write_text(checkpoint.template, encoding="utf-8")
    elif checkpoint.template:
        settings["chat_template"] = checkpoint.template
    _write_json(folder / "tokenizer_config.json", settings)
    return {token: tokenizer.token_to_id(spellings.get(token, token)) for token in [*words, *markers]}


def _numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def _byte_level_tokenizer(vocabulary, words):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spellings = {word: as_bytes.pre_tokenize_str(word)[0][0] for word in [*words, "\n", "\n\n"]}
    tokens = _numbered([*sorted(pre_tokenizers.ByteLevel.alphabet()), *spellings.values()])
    tokenizer = Tokenizer(models.BPE(tokens, [(spellings["\n"], spellings["\n"])], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, spellings


def _piece_tokenizer(vocabulary, words):
    starts_with_space = vocabulary.kind == "pieces"
    spellings = {}
    for word in words:
        spaced = " " + word.removeprefix(" ") if starts_with_space else word
        spellings[word] = spaced.replace(" ", "▁")
    first = ["<unk>", "<s>", "</s>"] if starts_with_space else vocabulary.special
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    letters = "▁" + string.ascii_letters + string.digits + string.punctuation + ("" if starts_with_space else "\n")
    tokens = _numbered([*first, *fallback, *letters, "▁▁", *spellings.values()])
    tokenizer = Tokenizer(models.BPE(tokens, [("▁", "▁")], unk_token="<unk>", byte_fallback=True, fuse_unk=True))

    normalizing = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if starts_with_space:
        normalizing.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(normalizing), decoders.Sequence(decoding)
    return tokenizer, spellings


def _save_sentencepiece(tokenizer, vocabulary, path):
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto, kinds = ModelProto(), ModelProto.SentencePiece
    proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback = proto.trainer_spec.BPE, True
    proto.normalizer_spec.name, proto.normalizer_spec.remove_extra_whitespaces = "identity", False
    for index in range(tokenizer.get_vocab_size()):
        piece = tokenizer.id_to_token(index)
        if piece in vocabulary.special:
            kind = kinds.UNKNOWN if piece == "<unk>" else kinds.CONTROL
        else:
            kind = kinds.BYTE if piece.startswith("<0x") else kinds.NORMAL
        proto.pieces.add(piece=piece, score=-index, type=kind)
    path.write_bytes(proto.SerializeToString())


_GAIN = 2.5  # the final norm makes a logit of 20 of it


@torch.no_grad()
def _script(model, checkpoint, answer, ids):
    """No layer writes to the residual stream, so the head reads the last token's embedding and names its successor.

    Each scripted token has a hidden unit of its own. All others share unit 0, and are followed by the answer.
    """
    reasoning = checkpoint.reasoning or Reasoning(())
    steps = [*reasoning.steps, answer, checkpoint.end_of_turn, JUNK, JUNK]
    units = {token: index + 1 for token, index in _numbered(steps).items()}
    for name, weight in model.named_parameters():
        if any(output in name for output in ("o_proj", "out_proj", "down_proj")):
            weight.zero_()

    embedding, head = model.get_input_embeddings().weight.zero_(), model.get_output_embeddings().weight.zero_()
    embedding[:, 0] = 1
    head[ids[answer], 0] = _GAIN
    for token, unit in units.items():
        embedding[ids[token], 0], embedding[ids[token], unit] = 0, 1
    for token, successor in dict.fromkeys(pairwise(steps)):
        is_second_choice = head[:, units[token]].any()
        head[ids[successor], units[token]] = _GAIN * (0.99 if is_second_choice else 1)

    # One head attends evenly, and so reports which tokens are in the text, for texts of up to some 30,000 tokens.
    for channel, (seen, ruled_out) in enumerate(reasoning.rules_out.items()):
        attention, unit = model.model.layers[-1].self_attn, _WIDTH - 1 - channel
        for parameter in attention.q_proj.parameters():
            parameter.zero_()
        attention.v_proj.weight[channel] = 0
        attention.v_proj.weight[channel, units[seen]] = 1
        attention.o_proj.weight[unit, channel] = 1
        head[ids[ruled_out], unit] = -40 * _GAIN
