"""Saves any language model of Transformers as a tiny checkpoint, beside its own logits."""

import contextlib
import copy
import json
import re
import warnings

import torch
import transformers
from safetensors.torch import save_file
from torch.nn.modules import module as hooks
from transformers.models.auto import modeling_auto

# The pairs of model type and class, of causal, seq2seq, masked and image-text models.
MODELS = sorted(
    {
        pair
        for task in ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "IMAGE_TEXT_TO_TEXT")
        for pair in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items()
    }
)
# "changed" moves every setting that might reach the logits off its default, and ties the head if
# the default does not, or unties it. "defaults" leaves all those settings out of config.json.
VARIANTS = ("changed", "defaults")

VOCAB, UNPADDED_VOCAB, TOKENS = 211, 200, 4
MAX_ELEMENTS = 20_000_000

# Far wider than what lossd looks for, so that it also finds settings that lossd does not know.
MAY_CHANGE_LOGITS = re.compile(
    r"(?!.*(rope|rotary|to_keep|output_.*logits))"
    r".*(logit|cap(ping)?$|multiplier|scal(e|ing)|mup|model_base|(unpadded|output)_vocab)"
)
LAYERS = re.compile(r"(.*_)?(n_layers?|num_(\w+_)?(layers|blocks))|(en|de)coder_layers|depth")
WIDTHS = re.compile(
    r"(.*_)?(hidden_size|hidden_dim|d_model|n_embd|embed_dim|embedding_dim|embedding_size)"
    r"|dim|emb_dim|d_embed|word_embed_proj_dim|projection_dim|model_dim"
)
HEADS = re.compile(
    r"(\w+_)?(attention_heads|key_value_heads|kv_heads|n_heads?|num_heads)|num_key_value_groups"
)
HEAD_WIDTHS = re.compile(r"head_dim|d_kv|d_head|kv_channels|attention_head_dim")
AT_MOST = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCAB,
    r"\w*(intermediate|ffn|mlp|_ff|inner)(_hidden)?(_size|_dim)?(_mlp)?|dff|\w*lora_rank": 32,
    r"\w*(num|n)_(local_|routed_|zero_)?experts?|zero_expert_num": 4,
    r"\w*(experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|moe_top_k)": 2,
    r"n_group|topk_group|n_groups|mamba_n_groups": 1,
    r"base_channels|num_embeddings|\w*codebook_(size|dim)|d_latents|num_latents": 32,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
}

MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_ssm": 64, "mamba_chunk_size": 4}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
MROPE = {"head_dim": 16, "rope_parameters": MROPE | {"mrope_section": [2, 3, 3]}}
COMPASS = {"rope_parameters": {"full_attention": MROPE["rope_parameters"]}}
BLT = {"hidden_size_global": 32}
INDEXER = {f"indexer_{key}": 16 for key in ("head_dim", "budget")}
INDEXER |= {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_compress_ratio": 2}
# For the types whose defaults are incomplete, or that `_shrunk` leaves inconsistent.
OVERRIDES = {
    "apertus1p5": {"image_token_offset": 100, "audio_token_offset": 132},
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": MAMBA,
    "blip-2": {"image_token_index": 199},
    "blt": {
        "encoder_hash_byte_group_vocab": 50,
        "patch_in_forward": False,
        "encoder_config": BLT,
        "decoder_config": BLT,
    },
    "chameleon": {"vocabulary_map": {"<image>": 198, "IMGIMGAZ": 199}},
    "cohere_compass": {"text_config": COMPASS},
    "cohere_compass_text": COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "tie_word_embeddings": False},
    "deepseek_ocr2": {"text_config": EXPERTS | {"mlp_layer_types": ["dense", "sparse"]}},
    "deepseek_v2": EXPERTS,
    "diffusion_gemma": {
        "canvas_length": TOKENS,
        "text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
    },
    "dots1": EXPERTS,
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 32, "adapter_out_dim": 32},
        "audio_config": {"adapter_input_size": 32, "adapter_out_dim": 32},
    },
    "emu3": {"vocabulary_map": {"<image>": 198, "<|extra_200|>": 199}},
    "esm": {"vocab_size": VOCAB, "pad_token_id": 1},
    "falcon_h1": MAMBA,
    "florence2": {"vision_config": {"embed_dim": [32] * 4}},
    "funnel": {"block_sizes": [1], "block_repeats": [1]},
    "glm46v": {"text_config": MROPE},
    "glm4v": {"text_config": MROPE},
    "glm4v_moe": {"text_config": MROPE},
    "glmga": {"text_config": MROPE},
    "granite4_vision": {"deepstack_layer_map": [], "downsample_rate": "1/2"},
    "granitemoehybrid": MAMBA,
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "hunyuan_vl": {"text_config": MROPE},
    "instructblip": {"image_token_index": 199},
    "kolibri1_1": {
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "index_num_heads": 1,
        "layer_types": ["sliding_attention", "indexed_attention"],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "luke": {"entity_vocab_size": 50},
    "mamba2": {"num_heads": 4, "chunk_size": 4},
    "ministral": {"head_dim": 16},
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 16, "true_hidden_size": 16},
    "muse_spark": {"out_hidden_size": 32, "audio_config": {"hidden_sizes": [8, 8, 8, 8]}},
    "nemotron": {"num_key_value_heads": 2},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 150, "text_config": MROPE},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 150, "text_config": MROPE},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"]},
    "step3p7": {"text_config": {"sliding_window": 8}},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"],
        "hybrid_layer_ids": [1],
        "mamba_headdim": 8,
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
    },
}


class NotBuildableError(Exception):
    pass


def _is_size(value):
    return type(value) is int and value > 0


def _shrunk(settings, *, keep_depth, keep_head_width, keep_heads):
    """A copy of a configuration's dict, and of those nested in it, with small sizes."""

    def first(pattern):
        values = (value for key, value in settings.items() if pattern.fullmatch(key))
        return next(filter(_is_size, values), None)

    depth = settings.get("num_hidden_layers") or first(LAYERS)
    head_width = 16
    if keep_head_width:
        head_width = first(HEAD_WIDTHS) or (first(WIDTHS) or 64) // (first(HEADS) or 1)
    width = head_width * (first(HEADS) or 2) if keep_heads else 2 * min(head_width, 256)
    small = {}
    special_ids = iter(range(UNPADDED_VOCAB - 1, 0, -1))
    for key, value in settings.items():
        if key == "per_layer_config":  # derived from the number of layers
            continue
        if isinstance(value, dict) and all(isinstance(name, str) for name in value):
            value = _shrunk(
                value, keep_depth=keep_depth, keep_head_width=keep_head_width, keep_heads=keep_heads
            )
        elif re.search(r"token_(id|index)s?$|_index$", key) and value:
            ids = value if isinstance(value, list) else [value]
            ids = [next(special_ids) if _is_size(i) and i >= UNPADDED_VOCAB else i for i in ids]
            value = ids if isinstance(value, list) else ids[0]
        elif isinstance(value, list | tuple) and len(value) == depth and not keep_depth:
            value = [value[0], value[-1]][:depth]
        elif _is_size(value):
            limits = [most for pattern, most in AT_MOST.items() if re.fullmatch(pattern, key)]
            if limits:
                value = VOCAB if limits[0] == VOCAB else min(value, limits[0])
            elif LAYERS.fullmatch(key) and not keep_depth:
                value = 0 if "shared" in key else min(value, 2)
            elif WIDTHS.fullmatch(key):
                value = width
            elif HEADS.fullmatch(key) and not keep_heads:
                value = min(value, 2)
            elif HEAD_WIDTHS.fullmatch(key) and not keep_head_width:
                value = head_width
        small[key] = value
    return small


def _overridden(settings, overrides):
    """Merges into nested configurations too."""
    return settings | {
        key: _overridden(settings.get(key) or {}, value) if key.endswith("_config") else value
        for key, value in overrides.items()
    }


def _changed(key, value):
    if key in ("tie_word_embeddings", "scale_decoder_outputs"):
        return not value
    if key == "lm_head_bias":
        return True
    if key.endswith(("unpadded_vocab_size", "output_vocab_size")):
        return UNPADDED_VOCAB
    if not MAY_CHANGE_LOGITS.match(key):
        return value
    if re.search("soft_?cap|logit_scale$", key):
        return 2.5
    return value * 1.5 if isinstance(value, float) else value


def _varied(settings, variant):
    varied = {}
    for key, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            varied[key] = _varied(value, variant)
        elif variant == "changed":
            varied[key] = _changed(key, value)
        elif "vocab" in key or not (key == "tie_word_embeddings" or MAY_CHANGE_LOGITS.match(key)):
            varied[key] = value
    return varied


def _candidates(model_type, variant):
    """Configurations to try, smallest first: some models' other settings depend on these sizes."""
    defaults = transformers.AutoConfig.for_model(model_type).to_dict()
    for depth, head_width, heads in ((0, 0, 0), (0, 1, 0), (1, 0, 0), (1, 1, 0), (0, 0, 1)):
        small = _shrunk(defaults, keep_depth=depth, keep_head_width=head_width, keep_heads=heads)
        yield _overridden(_varied(small, variant), OVERRIDES.get(model_type, {}))


@contextlib.contextmanager
def _size_limit():
    """Stops a model that is still large before its memory is touched."""
    total = 0

    def count(module, name, parameter):
        nonlocal total
        total += parameter.numel()
        if total > MAX_ELEMENTS:
            raise MemoryError(f"too large at {type(module).__name__}.{name}")

    with hooks.register_module_parameter_registration_hook(count):
        yield


def _inputs(config):
    ids = torch.randint(5, 100, (1, TOKENS))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    if config.model_type in ("blip", "blip-2", "instructblip", "idefics"):
        size = config.vision_config.image_size
        inputs["pixel_values"] = torch.randn(1, 3, size, size)
    if config.model_type == "instructblip":
        inputs["qformer_input_ids"] = ids
    if config.model_type == "idefics":
        inputs["pixel_values"] = inputs["pixel_values"][None]
        inputs["image_attention_mask"] = torch.ones(1, TOKENS, 1)
    if config.model_type == "udop":
        inputs["bbox"] = torch.zeros(1, TOKENS, 4)
    return inputs


def _is_multiple(a, b):
    return a.shape == b.shape and torch.allclose(a / a.norm(), b / b.norm(), atol=1e-6)


def _run(model):
    """The model's logits [N, V], and the hidden states [N, H] that its head was given.

    If the head's input is a multiple of an earlier module's output, they are that output, so that
    the factor is left to lossd. They are missing if no `Linear` makes the logits. `transformed`
    says that they are not the backbone's last hidden state.
    """
    calls = []

    def record(module, inputs, output):
        while isinstance(output, tuple | list | transformers.utils.ModelOutput) and output:
            output = output[0]
        if isinstance(output, torch.Tensor):
            calls.append((module, inputs, output.clone()))

    with hooks.register_module_forward_hook(record):
        logits = model(**_inputs(model.config)).logits
    if not logits.isfinite().all():
        raise ArithmeticError("the logits are not finite")
    reference = {"logits": logits.flatten(0, -2).float()}
    backbone = [
        each for module, _, each in calls if isinstance(module, transformers.PreTrainedModel)
    ]
    for index, (module, inputs, output) in reversed(list(enumerate(calls))):
        if isinstance(module, torch.nn.Linear) and output.shape[-1] in (VOCAB, logits.shape[-1]):
            before = [each for *_, each in calls[:index] if _is_multiple(each.float(), inputs[0])]
            hidden = (before or inputs)[-1]
            # ProphetNet's head also predicts later tokens, in further rows.
            reference["hidden"] = hidden.flatten(0, -2)[: len(reference["logits"])].float()
            # FSMT's backbone includes the head, so it never returns its last hidden state.
            direct = any(map(hidden.equal, backbone)) or model.config.model_type == "fsmt"
            reference["transformed"] = torch.tensor(not direct)
            break
    return {name: value.contiguous() for name, value in reference.items()}


@torch.no_grad()
def _save(model_class, settings, variant, folder):
    torch.manual_seed(0)
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(copy.deepcopy(settings))
    if (
        not isinstance(config, model_class.config_class)
        and not model_class.config_class.sub_configs
    ):
        config = config.get_text_config()  # the class is a multimodal model's text part
        settings = settings.get("text_config", settings)
    if model_class.__name__ == "ReformerModelWithLMHead":
        config.is_decoder = True
    with _size_limit():
        model = model_class(config).float().eval()
    for tensor in model.state_dict().values():  # biases start at 0 and scales at 1
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
    reference = _run(model)
    model.save_pretrained(folder)
    if variant == "defaults":
        (folder / "config.json").write_text(json.dumps(settings))
    return reference


def save(model_type, class_name, variant, folder):
    """Writes a checkpoint to `folder`, and the tensors of `_run` to its `reference` file."""
    errors = []
    with warnings.catch_warnings(action="ignore"):
        try:
            model_class = getattr(transformers, class_name)
            candidates = list(_candidates(model_type, variant))
        except Exception as error:  # needs another package, or has no default configuration
            raise NotBuildableError(repr(error)[:200]) from error
        for settings in candidates:
            try:
                return save_file(
                    _save(model_class, settings, variant, folder), folder / "reference"
                )
            except Exception as error:  # models reject sizes and inputs with all kinds of errors
                errors.append(repr(error)[:200])
    raise NotBuildableError("; ".join(dict.fromkeys(errors)))
