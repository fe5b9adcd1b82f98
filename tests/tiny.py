"""Tiny random models, and references that share no code with the engine."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from kv_lm_eval.suites.contract import VOCABULARY
from kv_lm_eval.suites.reference import hiding_evicted

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,  # large enough that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96}
_MIXED = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "sliding_window": 8}
_GEMMA = _GROUPED | _MIXED | {"head_dim": 16, "query_pre_attn_scalar": 24}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
_DELTA = _GROUPED | {f"linear_{name}_head_dim": 8 for name in ("key", "value")} | {"head_dim": 16}
_DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
HYBRIDS = {
    "lfm2": ("lfm2", _GROUPED | {"layer_types": ["conv", "full_attention", "conv"]}),
    "qwen3_next": ("qwen3_next", _DELTA | _EXPERTS | {"num_experts": 4}),
    "falcon_h1": ("falcon_h1", _GROUPED | _MAMBA),
}
ARCHITECTURES = {
    **HYBRIDS,
    "gpt_oss": ("gpt_oss", _GROUPED | _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}),
    "llama": ("llama", _GROUPED),
    "mistral": ("mistral", _GROUPED | {"sliding_window": None}),
    "mistral-sliding": ("mistral", _GROUPED | {"sliding_window": 24}),
    "mixtral": ("mixtral", _GROUPED | {"num_local_experts": 4}),
    "qwen2": ("qwen2", _GROUPED),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 16}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA),
    "phi3": ("phi3", _GROUPED),
    "olmo2": ("olmo2", _GROUPED),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 96}),
    "gpt2": ("gpt2", {}),
    "opt": ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 32, "init_std": 0.15}),
}


def tiny_model(name, **overrides):
    kind, sizes = ARCHITECTURES.get(name, (name, {}))
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **(_SIZES | sizes | overrides))
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def trained_tokenizer(kind, text):
    """A small byte-level BPE, or a SentencePiece-style one, whose lone full stop differs from one in running text."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "bpe":
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=kind == "sentencepiece")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "bpe" else list(string.printable)
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=["<unk>", "<s>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([*text.splitlines(), *[" ."] * 9], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", unk_token="<unk>")


def stock_generation(model, prompt, **options):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **({"do_sample": False} | options))
    return output[0, len(prompt) :].tolist()


@torch.no_grad()
def eager_attention(model, context):
    """Per layer, (KV heads, queries, keys), averaged over each group of query heads."""
    layers = model(torch.tensor([context]), output_attentions=True).attentions
    kv_heads = getattr(model.config, "num_key_value_heads", model.config.num_attention_heads)
    return [layer[0].unflatten(0, (kv_heads, -1)).mean(1) for layer in layers]


@torch.no_grad()
def masked_generation(model, kept, context, question, count):
    text = [*context, *question]
    with hiding_evicted(model, kept, len(context) - 1):
        for _ in range(count):
            text.append(int(model(torch.tensor([text], device=model.device), use_cache=False).logits[0, -1].argmax()))
    return text[-count:]
