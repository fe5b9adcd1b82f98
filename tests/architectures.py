"""Every causal-LM architecture of transformers, tiny and random, with the features of its default config kept on."""

import copy
import dataclasses
from unittest import mock

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

UNBUILDABLE = {
    "gemma3n": "its vision tower needs timm; gemma3n_text is its language model",
    "gemma4_assistant": "a draft model: needs the hidden states and KV of its target",
    "gemma4_unified_assistant": "a draft model: needs the hidden states and KV of its target",
    "musicgen": "reads and predicts several audio codebooks at once",
    "musicgen_melody": "reads and predicts several audio codebooks at once",
}

VOCABULARY = 260
DEPTHS = "num_hidden_layers num_layers n_layer n_layers decoder_layers num_decoder_layers"
PER_LAYER = """layer_types mlp_layer_types layers_block_type indexer_types no_rope_layers layer_rope_theta
    num_attention_heads_per_layer activation_sparsity_pattern expert_swiglu_limit_list share_expert_swiglu_limit_list"""

# A field that the default config has switched on is lowered to its ceiling.
CEILINGS = {
    1: "topk_group first_k_dense_replace num_dense_layers depth num_global_layers",
    2: f"""{DEPTHS} encoder_layers num_encoder_layers num_blocks num_key_value_heads swa_num_key_value_heads
        num_experts_per_tok num_experts_per_token moe_k moe_topk zero_expert_num n_groups o_groups
        n_group num_expert_group linear_num_key_heads index_num_heads index_num_sink_tokens""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads num_kv_heads
        linear_num_heads linear_num_value_heads index_compression
        num_experts num_local_experts n_routed_experts moe_num_experts""",
    8: """qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state state_size ssm_state_size
        time_step_rank mamba_dt_rank d_rel laurel_rank hc_lowrank loop_gate_rank adapter_rank gated_norm_rank
        index_num_local_tokens""",
    16: """head_dim swa_head_dim d_head dim_head kv_channels attention_head_size query_pre_attn_scalar
        qk_nope_head_dim v_head_dim index_head_dim indexer_head_dim index_n_heads
        linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim
        hidden_size_per_layer_input router_hidden_size chunk_size mamba_chunk_size
        sliding_window sliding_window_size window_size attention_window_size local_attention_window_len""",
    32: """attention_chunk_size index_topk indexer_budget keep_window_size block_size local_attention rel_extent
        kv_lora_rank q_lora_rank o_lora_rank moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size
        shared_expert_intermediate_size shared_experts_intermediate_size moe_shared_expert_intermediate_size
        local_attn_chunk_length lsh_attn_chunk_length floor_scale log_scaling_n_floor""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width
        input_embedding_size output_embedding_size attention_hidden_size out_hidden_size ple_embed_dim
        pronunciation_embed_dim shape_embed_dim prompt_mid_dim output_channels hidden_size_global
        adapter_in_dim adapter_out_dim adapter_input_size downsample_hidden_size conv_output_size
        nemo_conv_channels ext_pw_out_channel depthwise_separable_out_channel""",
    128: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff mlp_dim
        feed_forward_size mamba_d_ssm""",
    VOCABULARY: """vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size shape_vocab_size
        pronunciation_vocab_size encoder_hash_byte_group_vocab""",
    1024: "max_position_embeddings n_positions n_ctx max_seq_len original_max_position_embeddings",
}
CEILING = {name: ceiling for ceiling, names in CEILINGS.items() for name in names.split()}

# These are set wherever the config has the field, switched on or not.
SETTINGS = {
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "is_decoder": True,
    "initializer_range": 0.15,
    "init_std": 0.15,
    "embed_init_std": 0.15,
}

FULL, SLIDING, LINEAR, INDEXED = "full_attention", "sliding_attention", "linear_attention", "indexed_attention"
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
INDEXER = {
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}

# By the model type of the config or sub-config, or else by its class name. Some defaults cannot run as they stand.
OVERRIDES = {
    "DbrxAttentionConfig": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"num_hidden_layers": 2},  # its cache asks for a depth that the config lacks
    "cohere_compass_text": {"rope_parameters": {FULL: ROPE}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"compress_rate_hca": 32, "partial_rotary_factor": 0.5, "index_topk": 8},  # 8 groups of 4 tokens
    "dory": {"layer_types": [SLIDING, SLIDING, FULL, FULL], "n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {
        "head_dim": 24,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 32,
        "swa_kv_lora_rank": 48,
        "swa_head_dim": 32,
        "swa_qk_nope_head_dim": 24,
        "swa_v_head_dim": 16,
    },
    "falcon_h1": {"mamba_d_head": 16},
    "flint": {"mlp_only_layers": [0]},
    "gemma3n_text": {
        "layer_types": [SLIDING, FULL] * 2,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
        "num_kv_shared_layers": 2,
        "intermediate_size": 128,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL]},
    "inkling_text": {"logits_mup_width_multiplier": 2.0},
    "inkling2_loop_text": {
        "layer_types": ["hybrid_sliding", "hybrid"] * 2,
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "layer_types": [SLIDING, INDEXED, INDEXED, INDEXED],
        "index_layers": [1, 3],
        "kv_source_layers": [0, 1, 1, 1],
        "index_pool_size": 48,
    },
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"v_head_dim": 8},  # narrower than its keys, as by default
    "minimax_m3_vl_text": {
        "layer_types": [FULL, INDEXED],
        "index_n_heads": 2,
        "index_block_size": 8,
        "index_topk_blocks": 4,
    },
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "nemotron": {"num_key_value_heads": 2},
    "recurrent_gemma": {"num_hidden_layers": 3, "w_init_variance_scale": 1.0},
    "reformer": {"attn_layers": ["local", "lsh"], "axial_pos_embds_dim": [16, 48], "hash_seed": 0},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},  # its key width, half of this, is rounded up to 64
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": [LINEAR, "hybrid"] * 2, "attention_hidden_size": 128},
    "zamba2": {"layers_block_type": [LINEAR, "hybrid"] * 2},
    **{name: {"logit_scale": 0.5} for name in ["cohere", "cohere2", "cohere2_moe"]},
    **{name: {"global_head_dim": 32} for name in ["gemma4_text", "gemma4_unified_text"]},
    **{name: {"head_dim": 16} for name in ["hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"]},
    **{name: {"layer_types": ["conv", FULL]} for name in ["lfm2", "lfm2_moe"]},
    **dict.fromkeys(["qwen4_exp_text", "qwen4_moe_text"], INDEXER),
}


def distinct_layers(fields):
    """The per-layer lists, cut down to the first layer of each kind."""
    lists = {name: fields[name] for name in PER_LAYER.split() if fields.get(name)}
    kinds = list(dict.fromkeys(zip(*lists.values(), strict=True)))
    if not kinds:
        return {}
    kinds *= 2 if len(kinds) == 1 else 1
    return {name: [kind[i] for kind in kinds] for i, name in enumerate(lists)} | {"num_hidden_layers": len(kinds)}


def shrink(default):
    """A new config of the same class; fields that are left out are derived again from the small ones."""
    stored = vars(default)  # getattr refuses fields that differ between layers
    fields = {
        field.name: stored.get(default.attribute_map.get(field.name, field.name))
        for field in dataclasses.fields(default)
    }
    small = {}
    for name, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            small[name] = shrink(value)
        elif name in SETTINGS:
            small[name] = SETTINGS[name]
        elif name in CEILING and isinstance(value, int):
            small[name] = min(value, CEILING[name])
        elif name == "rope_parameters" and "original_max_position_embeddings" in (value or {}):
            small[name] = value | {"original_max_position_embeddings": 32}
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value >= VOCABULARY:
            small[name] = 3
    if "kv_lora_rank" in fields:  # latent attention has no grouped heads
        small["num_key_value_heads"] = small["num_attention_heads"]
    overrides = OVERRIDES.get(default.model_type or type(default).__name__, {})
    chosen = overrides.get("layer_types") or overrides.get("layers_block_type")
    layers = {"num_hidden_layers": len(chosen)} if chosen else distinct_layers(fields)
    return type(default)(**small | layers | copy.deepcopy(overrides))


def tiny_architecture(model_type):
    """The same float32 weights on every call, in eval mode, with eager attention."""
    config = shrink(CONFIG_MAPPING[model_type]())
    torch.manual_seed(0)
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):  # importing gpt_neo asks the Hub for kernels
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    for name, tensor in model.named_parameters():
        if name.endswith("A_log"):  # at the stock rates, a recurrent state is forgotten within a few tokens
            torch.nn.init.uniform_(tensor, -4, -1)
        elif not tensor.any():  # zeros switch off gates, routers and biases
            torch.nn.init.normal_(tensor, std=0.1)
    return model.eval()
