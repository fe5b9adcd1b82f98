"""Tiny random models, and references that share no code with the engine."""

import random
import string
from contextlib import contextmanager

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 260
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
ARCHITECTURES = {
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


def byte_tokenizer():
    """One token per byte. It adds BOS, and so does its chat template."""
    names = ["<pad>", "<s>", "</s>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    return wrapped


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


def tokens(count, seed=0):
    return random.Random(f"{count}-{seed}").choices(range(4, VOCABULARY), k=count)


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), atol=tolerance, rtol=0)


@torch.no_grad()
def stock_logprobs(model, context, tail):
    ids = torch.tensor([[*context, *tail]], device=model.device)
    logprobs = model(ids[:, :-1]).logits[0, len(context) - 1 :].log_softmax(-1)
    return logprobs.gather(1, ids[0, len(context) :, None])[:, 0].tolist()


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


@contextmanager
def hiding_evicted(model, kept, length):
    """A dense run in which tokens from `length` on see, of those before it, only kept[layer][KV head]."""

    def attention(module, q, k, v, mask, scaling, softcap=None, sliding_window=None, **_):
        group, total = q.shape[1] // k.shape[1], q.shape[2]
        distance = torch.arange(total)[:, None] - torch.arange(total)
        visible = ((distance >= 0) & (distance < (sliding_window or total))).repeat(k.shape[1], 1, 1)
        for head, positions in enumerate(kept[module.layer_idx]):
            visible[head, length:, sorted(set(range(length)) - set(positions))] = False
        k, v, visible = (
            k.repeat_interleave(group, 1),
            v.repeat_interleave(group, 1),
            visible.repeat_interleave(group, 0),
        )
        logits = q @ k.mT * scaling
        if softcap:
            logits = softcap * (logits / softcap).tanh()
        return (logits.masked_fill(~visible.to(q.device), -torch.inf).softmax(-1) @ v).transpose(
            1, 2
        ).contiguous(), None

    AttentionInterface.register("hiding", attention)
    model.set_attn_implementation("hiding")
    try:
        yield
    finally:
        model.set_attn_implementation("eager")


def masked_logprobs(model, kept, context, tail):
    with hiding_evicted(model, kept, len(context) - 1):
        return stock_logprobs(model, context, tail)


@torch.no_grad()
def masked_generation(model, kept, context, question, count):
    text = [*context, *question]
    with hiding_evicted(model, kept, len(context) - 1):
        for _ in range(count):
            text.append(int(model(torch.tensor([text], device=model.device), use_cache=False).logits[0, -1].argmax()))
    return text[-count:]
