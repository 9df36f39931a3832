#include "server/store/checkpoint/model_types.h"

#include <set>
#include <string_view>

namespace lossd::checkpoint {
namespace {

using Types = std::set<std::string_view>;

// As of Transformers 5.27. To add a type, list it here and run the sweep (docs/heads.md), which
// fails until these lists are exactly the types that it finds right.
// clang-format off
const Types kUntiedByDefault = {
    "afmoe", "apertus", "apertus1p5", "apertus1p5_text", "arcee", "aria", "aria_text",
    "audioflamingo3", "axk1", "axk2", "bailing_hybrid", "bamba", "beam", "bitnet", "blt",
    "codegen", "cohere_compass", "cosmos3_edge", "cosmos3_omni", "cpmant", "cwm", "dbrx",
    "deepseek_ocr2", "deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "diffllama",
    "doge", "dots1", "dots3_note", "dots3_note_text", "emu3", "emu3_text_model", "ergo", "esmc",
    "eurobert", "evolla", "exaone", "exaone4", "exaone4_5", "exaone_moe", "falcon_h1",
    "flex_olmo", "flint", "fsmt", "fuyu", "git", "glm", "glm4", "glm46v", "glm4_moe",
    "glm4_moe_lite", "glm4v", "glm4v_moe", "glm5_next", "glm_moe_dsa", "glm_ocr", "glmga",
    "gpt_neox", "gpt_oss", "gptj", "granite", "granite4_vision", "granitemoe", "granitemoe_swa",
    "granitemoehybrid", "granitemoeshared", "helium", "hrm_text", "hunyuan_v1_dense",
    "hunyuan_v1_moe", "hy_v3", "hy_v4", "hy_v4_vl", "hyperclovax", "idefics", "idefics2",
    "idefics3", "inkling2", "inkling2_loop", "inkling2_loop_text", "inkling2_text",
    "inkling_mm_model", "inkling_text", "internlm3", "iquestcoder", "jais2", "jamba",
    "kimi_linear", "kolibri1", "kolibri1_1", "laguna", "llama", "llama4", "llama4_text", "llava",
    "llava_next", "llava_next_video", "llava_onevision", "llava_onevision1_5", "longcat_flash",
    "luke", "mamba2", "mellum", "mimo_v2_flash", "minicpm5_moe", "minicpmv4_6", "minicpmv4_7",
    "minimax", "minimax_m2", "minimax_m3_vl", "minimax_m3_vl_text", "ministral", "ministral3",
    "mistral", "mistral4", "mistral_large4", "mixtral", "mllama", "mllama_text_model",
    "modernvbert", "molmo2", "molmo3", "moshi", "muse_glimmer", "muse_spark", "musicflamingo",
    "nanochat", "nemo_speechlm", "nemotron", "nemotron_h", "nemotron_h_omni", "olmo", "olmo2",
    "olmo3", "olmo_hybrid", "olmoe", "omniasr", "ovis2_5", "persimmon", "phi", "phi3",
    "phi4_multimodal", "phimoe", "qianfan_ocr", "qwen2", "qwen2_5_omni_thinker", "qwen2_5_vl",
    "qwen2_audio", "qwen2_moe", "qwen2_vl", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text",
    "qwen3_5_text", "qwen3_moe", "qwen3_next", "qwen3_omni_moe_thinker", "qwen3_vl",
    "qwen3_vl_moe", "qwen4", "qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text",
    "qwen4_text", "reformer", "rembert", "rwkv", "sarvam_mla", "sarvam_moe", "seed_oss",
    "smolvlm", "solar_open", "stablelm", "step3p7", "ultrabert", "ultravbert", "unlimited_ocr",
    "video_llama_3", "video_llava", "vipllava", "voxtral", "xlstm"};

const Types kTiedByDefault = {
    "albert", "aya_vision", "bart", "bert", "bert-generation", "big_bird", "bigbird_pegasus",
    "biogpt", "blenderbot", "blenderbot-small", "blip", "blip-2", "bloom", "camembert", "cohere",
    "cohere2", "cohere2_moe", "cohere2_vision", "cohere_compass_text", "convbert", "ctrl",
    "data2vec-text", "deberta", "deberta-v2", "deepseek_vl", "deepseek_vl_hybrid",
    "diffusion_gemma", "distilbert", "electra", "encoder-decoder", "ernie", "ernie4_5",
    "ernie4_5_moe", "ernie4_5_vl_moe", "esm", "falcon", "falcon_mamba", "flaubert", "florence2",
    "fnet", "funnel", "gemma", "gemma2", "gemma3", "gemma3_text", "gemma3n_text", "gemma4",
    "gemma4_text", "gemma4_unified", "gemma4_unified_text", "glmasr", "got_ocr2", "gpt2",
    "gpt_bigcode", "gpt_neo", "gpt_neox_japanese", "granite_docling", "granite_speech",
    "granite_speech_plus", "granite_swa", "gte", "hunyuan_vl", "hyperclovax_vision_v2", "ibert",
    "instructblip", "internvl", "janus", "jetmoe", "jina_embeddings_v3", "kimi_k25", "kosmos-2.5",
    "lara_mini", "layoutlm", "led", "lfm2", "lfm2_moe", "lfm2_vl", "lfm3", "lfm3_vl",
    "lighton_ocr", "longformer", "longt5", "m2m_100", "mamba", "marian", "mbart", "megatron-bert",
    "minicpm3", "minicpm_ocr", "mistral3", "modernbert", "modernbert-decoder",
    "moss_transcribe_diarize", "mpnet", "mpt", "mra", "mt5", "mvp", "neomme", "nllb-moe",
    "nomic_bert", "nystromformer", "openai-gpt", "opt", "ovis2", "paddleocr_vl", "paligemma",
    "param2moe", "pegasus", "pegasus_x", "plbart", "pp_chart2table", "prophetnet", "qwen3_asr",
    "recurrent_gemma", "roberta", "roberta-prelayernorm", "roc_bert", "roformer", "seamless_m4t",
    "seamless_m4t_v2", "shieldgemma2", "smollm3", "squeezebert", "starcoder2",
    "switch_transformers", "t5", "t5gemma", "t5gemma2", "tapas", "trocr", "udop", "umt5",
    "vaultgemma", "whisper", "xglm", "xlm", "xlm-roberta", "xlm-roberta-xl", "xlnet", "xmod",
    "yoso", "youtu", "zamba", "zamba2", "zaya"};

const Types kWithHeadTransform = {
    "albert", "bert", "big_bird", "blip", "camembert", "convbert", "data2vec-text", "deberta",
    "deberta-v2", "distilbert", "electra", "encoder-decoder", "ernie", "esm", "esmc", "fnet",
    "gte", "ibert", "jina_embeddings_v3", "layoutlm", "longformer", "luke", "megatron-bert",
    "modernbert", "modernbert-decoder", "modernvbert", "mpnet", "mra", "neomme", "nomic_bert",
    "nystromformer", "prophetnet", "rembert", "roberta", "roberta-prelayernorm", "roc_bert",
    "roformer", "squeezebert", "tapas", "ultrabert", "ultravbert", "xlm-roberta",
    "xlm-roberta-xl", "xmod", "yoso"};
// clang-format on

}  // namespace

std::optional<VerifiedType> FindVerifiedType(const std::string& model_type) {
  const bool tied = kTiedByDefault.contains(model_type);
  if (!tied && !kUntiedByDefault.contains(model_type)) return std::nullopt;
  return VerifiedType{tied, kWithHeadTransform.contains(model_type)};
}

}  // namespace lossd::checkpoint
