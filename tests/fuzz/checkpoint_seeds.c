/* Tiny models of each kind of block, weight format and arrangement of files. */
#include "model_folder.h"
#include "scratch.h"
#include "target.h"

#include "core/sizes.h"

#include <stdlib.h>
#include <string.h>

typedef enum storage { BF16, F16, F32, FP8, GPTQ, GPTQ_V2, AWQ } storage;
typedef enum family { QWEN3_5, QWEN3, QWEN2, OLMOE, MIXTRAL } family;

enum {
    STACKED = 1,
    SHARDED = 2,
    RAW = 4,         /* safetensors byte for byte */
    OWN_FILE = 8,    /* the quantisation is also in the tool's own file */
    QLLM = 16,       /* its marks are in the quantisation's config */
    PLAIN_DOWN = 32, /* this and the next are left unquantised */
    PLAIN_SHARED = 64,
    GPTQMODEL = 128,    /* as QLLM */
    ADAPTER = 256,      /* on attention, beside the model */
    PLAIN_EXPERT = 512, /* the second is left unquantised */
    REORDERED = 1024    /* up and down are in activation order */
};

typedef struct model {
    family kind;
    storage stored;
    int hidden, width, experts, shared, group;
    int form;
    const char *options;
    const char *input; /* its type and shape */
} model;

static const model models[] = {
    {QWEN3_5, BF16, 8, 4, 2, 4, .form = STACKED, .options = "1 fp32"},
    {QWEN3_5, F32, 3, 2, 2, 0, .form = STACKED | SHARDED, .options = "- fp16"},
    {QWEN3, F16, 4, 2, 2, .form = SHARDED, .options = "1 bf16", .input = "F64 [2,1,4]"},
    {QWEN2, BF16, 2, 1, 1, 2, .form = RAW, .input = "F32 [2]"},
    {OLMOE, F32, 1, 1, 1, .form = STACKED | RAW, .input = "BF16 [0,1]"},
    {OLMOE, BF16, 2, 2, 1, .form = STACKED, .input = "F16 [9007199254740992,512,0,2]"},
    {MIXTRAL, F16, 2, 2, 1, .form = SHARDED | RAW},
    {QWEN3_5, FP8, 8, 4, 2, 4, .options = "- fp16"},
    {QWEN3_5, FP8, 4, 128, 1, 130, .form = STACKED},
    {QWEN3, FP8, 130, 8, 2, .form = STACKED | SHARDED},
    {QWEN3, FP8, 2, 136, 2, .form = STACKED | OWN_FILE},
    {QWEN2, FP8, 4, 4, 2, 2, .form = PLAIN_DOWN},
    {OLMOE, FP8, 2, 64, 1, .form = STACKED | PLAIN_DOWN},
    {MIXTRAL, FP8, 136, 136, 1, .form = SHARDED},
    {QWEN2, GPTQ, 8, 8, 1, 8, 32, .form = OWN_FILE},
    {QWEN3, GPTQ, 136, 8, 1, 0, 128, .form = SHARDED | GPTQMODEL},
    {OLMOE, GPTQ, 8, 8, 1, 0, 64, .form = RAW},
    {OLMOE, GPTQ, 8, 136, 1, 0, 64, .form = QLLM | ADAPTER},
    {QWEN3_5, GPTQ_V2, 72, 16, 1, 8, 64, .options = "- fp16"},
    {MIXTRAL, GPTQ_V2, 8, 128, 2, 0, 32, .form = OWN_FILE},
    {QWEN2, GPTQ_V2, 8, 8, 2, 3, 128, .form = PLAIN_SHARED | PLAIN_DOWN},
    {QWEN3, AWQ, 40, 8, 2, 0, 32, .form = OWN_FILE},
    {QWEN2, AWQ, 16, 136, 1, 8, 128, .form = SHARDED},
    {QWEN2, FP8, 4, 4, 3, 2, .form = PLAIN_EXPERT},
    {QWEN2, GPTQ, 64, 64, 2, 8, 32, .form = REORDERED | PLAIN_EXPERT},
};

/* What the generator below does not make: a block of each other kind, with its config's keys. */
#define BLOCK(type, keys, tensors)                                                                 \
    "- -\n@@ config.json\n{\"model_type\":\"" type "\",\"hidden_size\":2,\"num_experts\":2,"       \
    "\"num_hidden_layers\":1," keys "}\n@@ model.safetensors table\n" tensors
#define TENSOR(name, type_and_shape) "layers.0." name " " type_and_shape " 3c003c00 2\n"

/* clang-format off */
/* And the other containers: one expert of width 8, whose three matrices are alike. */
#define CONTAINER(method, files, matrix)                                                           \
    "- -" files "\n@@ config.json\n{\"model_type\":\"olmoe\",\"hidden_size\":8,"                   \
    "\"intermediate_size\":8,\"num_experts\":1,\"num_experts_per_tok\":1,"                         \
    "\"quantization_config\":{" method "}}\n@@ model.safetensors table\n"                          \
    TENSOR("mlp.gate.weight", "BF16 [1,8]") matrix("mlp.experts.0.gate_proj")                      \
    matrix("mlp.experts.0.up_proj") matrix("mlp.experts.0.down_proj")
#define PACKED(stem)                                                                               \
    TENSOR(stem ".weight_packed", "I32 [8,1]") TENSOR(stem ".weight_scale", "BF16 [8,1]")          \
    TENSOR(stem ".weight_zero_point", "I32 [1,1]") "layers.0." stem ".weight_shape I32 [2] 8 0\n"
#define BY_ROW(stem)                                                                               \
    TENSOR(stem ".weight", "F8_E4M3 [8,8]") TENSOR(stem ".weight_scale", "F32 [8,1]")
#define BY_MATRIX(stem)                                                                            \
    TENSOR(stem ".weight", "F8_E4M3 [8,8]") TENSOR(stem ".weight_scale", "F32 []")                 \
    TENSOR(stem ".input_scale", "F32 []")
#define WORDS(stem)                                                                                \
    TENSOR(stem ".qweight", "I32 [1,8]") TENSOR(stem ".scales", "F16 [1,8]")                       \
    TENSOR(stem ".qzeros", "I32 [1,1]")
#define BYTES(stem)                                                                                \
    TENSOR(stem ".weight", "I8 [8,8]") TENSOR(stem ".weight_scale", "F32 [8,1]")
#define BYTE_WORDS(stem)                                                                           \
    TENSOR(stem ".qweight", "I32 [2,8]") TENSOR(stem ".scales", "F16 [1,8]")                       \
    "layers.0." stem ".qzeros I32 [1,2] 7f7f7f7f 0\n"
#define PACKED_BYTES(stem)                                                                         \
    TENSOR(stem ".weight_packed", "I32 [8,2]") TENSOR(stem ".weight_scale", "BF16 [1]")
#define NVFP4(stem)                                                                                \
    TENSOR(stem ".weight", "U8 [8,4]") TENSOR(stem ".weight_scale", "F8_E4M3 [8,1]")               \
    TENSOR(stem ".weight_scale_2", "F32 []")
#define MXFP4(stem)                                                                                \
    TENSOR(stem ".weight_packed", "U8 [8,4]") TENSOR(stem ".weight_scale", "U8 [8,1]")

static const char *const other_blocks[] = {
    CONTAINER("\"quant_algo\":\"W8A16\"", "", BYTES),
    CONTAINER("\"quant_method\":\"compressed-tensors\",\"format\":\"int-quantized\","
              "\"config_groups\":{\"a\":{\"weights\":{\"group_size\":64}}}", "", BYTES),
    CONTAINER("\"quant_method\":\"compressed-tensors\",\"format\":\"pack-quantized\","
              "\"config_groups\":{\"a\":{\"weights\":{\"strategy\":\"tensor\"}}}", "", PACKED_BYTES),
    CONTAINER("\"quant_method\":\"gptq\",\"bits\":8,\"group_size\":128", "", BYTE_WORDS),
    CONTAINER("\"quant_algo\":\"NVFP4\",\"group_size\":16", "", NVFP4),
    CONTAINER("\"quant_method\":\"compressed-tensors\",\"format\":\"mxfp4-pack-quantized\","
              "\"config_groups\":{\"a\":{\"weights\":{\"type\":\"float\",\"num_bits\":4,"
              "\"group_size\":32}}}", "", MXFP4),
    "- -\n@@ config.json\n{\"model_type\":\"gpt_oss\",\"hidden_size\":32,\"intermediate_size\":32,"
    "\"num_experts\":1,\"num_experts_per_tok\":1,\"num_hidden_layers\":1,"
    "\"quantization_config\":{\"quant_method\":\"mxfp4\"}}\n@@ model.safetensors table\n"
    TENSOR("mlp.router.weight", "BF16 [1,32]") TENSOR("mlp.router.bias", "BF16 [1]")
    TENSOR("mlp.experts.gate_up_proj_blocks", "U8 [1,64,1,16]")
    TENSOR("mlp.experts.gate_up_proj_scales", "U8 [1,64,1]")
    TENSOR("mlp.experts.gate_up_proj_bias", "BF16 [1,64]")
    TENSOR("mlp.experts.down_proj_blocks", "U8 [1,32,1,16]")
    TENSOR("mlp.experts.down_proj_scales", "U8 [1,32,1]")
    TENSOR("mlp.experts.down_proj_bias", "BF16 [1,32]"),
    CONTAINER("\"quant_method\":\"compressed-tensors\",\"format\":\"pack-quantized\","
              "\"config_groups\":{\"a\":{\"weights\":{\"num_bits\":4,\"symmetric\":false,"
              "\"strategy\":\"channel\"}},\"b\":{\"weights\":{\"group_size\":32}}}", "", PACKED),
    CONTAINER("\"quant_method\":\"compressed-tensors\",\"format\":\"float-quantized\","
              "\"config_groups\":{\"a\":{\"weights\":{\"type\":\"float\",\"group_size\":-1}},"
              "\"b\":{\"input_activations\":{},\"weights\":{\"type\":\"float\","
              "\"strategy\":\"block\",\"block_structure\":[128,128]}}}", "", BY_ROW),
    CONTAINER("\"quant_algo\":\"FP8\"",
              "\n@@ hf_quant_config.json\n{\"quantization\":{\"quant_algo\":\"MIXED_PRECISION\","
              "\"quantized_layers\":{\"a\":{\"quant_algo\":\"FP8\"},"
              "\"b\":{\"quant_algo\":\"NVFP4\"}}}}",
              BY_MATRIX),
    CONTAINER("\"quant_method\":\"auto-round\",\"packing_format\":\"auto_round\",\"bits\":4,"
              "\"group_size\":256,\"sym\":false,\"extra_config\":{\"a\":{\"bits\":8}}", "", WORDS),
    CONTAINER("\"quant_method\":\"gptq\",\"bits\":4,\"group_size\":-1,"
              "\"dynamic\":{\"-:a\":{},\"+:b\":{\"group_size\":32,\"sym\":false}}", "", WORDS),
    BLOCK("llama4_text",
          "\"intermediate_size\":3,\"quantization_config\":{\"quant_method\":\"fp8\"}",
          TENSOR("feed_forward.router.weight", "BF16 [2,2]")
          TENSOR("feed_forward.experts.gate_up_proj", "F8_E4M3 [2,2,6]")
          TENSOR("feed_forward.experts.gate_up_proj_weight_scale", "F32 []")
          TENSOR("feed_forward.experts.down_proj", "F8_E4M3 [2,3,2]")
          TENSOR("feed_forward.experts.down_proj_scale_inv", "F32 [2,1,1]")
          TENSOR("feed_forward.shared_expert.gate_proj.weight", "BF16 [3,2]")
          TENSOR("feed_forward.shared_expert.up_proj.weight", "BF16 [3,2]")
          TENSOR("feed_forward.shared_expert.down_proj.weight", "BF16 [2,3]")),
    BLOCK("deepseek_v3",
          "\"moe_intermediate_size\":1,\"num_experts_per_tok\":1,\"first_k_dense_replace\":0,"
          "\"n_group\":1,\"topk_group\":1,\"n_shared_experts\":0,\"routed_scaling_factor\":2.5",
          TENSOR("mlp.gate.weight", "F32 [2,2]")
          TENSOR("mlp.gate.e_score_correction_bias", "F32 [1,2]")
          TENSOR("mlp.experts.gate_up_proj", "BF16 [2,2,2]")
          TENSOR("mlp.experts.down_proj", "BF16 [2,2,1]")),
    BLOCK("gpt_oss", "\"intermediate_size\":67,\"num_experts_per_tok\":2,\"swiglu_limit\":7.0",
          TENSOR("mlp.router.weight", "BF16 [2,2]")
          TENSOR("mlp.router.bias", "BF16 [2]")
          TENSOR("mlp.experts.gate_up_proj", "BF16 [2,2,134]")
          TENSOR("mlp.experts.gate_up_proj_bias", "BF16 [2,134]")
          TENSOR("mlp.experts.down_proj", "BF16 [2,67,2]")
          TENSOR("mlp.experts.down_proj_bias", "BF16 [2,2]")),
    BLOCK("qwen3_vl_moe",
          "\"moe_intermediate_size\":128,\"num_experts_per_tok\":1,\"quantization_config\":"
          "{\"quant_method\":\"fp8\",\"weight_block_size\":[128,128]}",
          TENSOR("mlp.gate.weight", "BF16 [2,2]")
          TENSOR("mlp.experts.gate_up_proj", "F8_E4M3 [2,2,256]")
          TENSOR("mlp.experts.gate_up_proj_scale_inv", "F32 [2,1,2]")
          TENSOR("mlp.experts.down_proj", "F8_E4M3 [2,128,2]")
          TENSOR("mlp.experts.down_proj_scale_inv", "F32 [2,1,1]")),
    BLOCK("nemotron_h",
          "\"moe_intermediate_size\":3,\"moe_shared_expert_intermediate_size\":1,"
          "\"hybrid_override_pattern\":\"EM\"",
          TENSOR("mixer.gate.weight", "F16 [2,2]")
          TENSOR("mixer.gate.e_score_correction_bias", "F32 [2]")
          TENSOR("mixer.experts.up_proj", "F16 [2,3,2]")
          TENSOR("mixer.experts.down_proj", "F16 [2,2,3]")
          TENSOR("mixer.shared_experts.up_proj.weight", "F16 [1,2]")
          TENSOR("mixer.shared_experts.down_proj.weight", "F16 [2,1]")),
    BLOCK("granitemoeshared", "\"intermediate_size\":1,\"shared_intermediate_size\":3",
          TENSOR("block_sparse_moe.router.layer.weight", "F32 [2,2]")
          TENSOR("block_sparse_moe.input_linear.weight", "F32 [2,2,2]")
          TENSOR("block_sparse_moe.output_linear.weight", "F32 [2,2,1]")
          TENSOR("shared_mlp.input_linear.weight", "F32 [6,2]")
          TENSOR("shared_mlp.output_linear.weight", "F32 [2,3]")),
    BLOCK("gemma4_text",
          "\"moe_intermediate_size\":1,\"top_k_experts\":1,\"enable_moe_block\":true,"
          "\"per_layer_config\":{\"0\":{\"head_dim\":2}}",
          TENSOR("router.proj.weight", "BF16 [2,2]")
          TENSOR("router.scale", "BF16 [2]")
          TENSOR("router.per_expert_scale", "BF16 [2]")
          TENSOR("pre_feedforward_layernorm_2.weight", "BF16 [2]")
          TENSOR("experts.gate_up_proj", "BF16 [2,2,2]")
          TENSOR("experts.down_proj", "BF16 [2,2,1]")),
};
/* clang-format on */

typedef struct text {
    FILE *stream;
    char *data;
    size_t size;
} text;

static FILE *begin(text *to) {
    to->stream = open_memstream(&to->data, &to->size);
    REQUIRE(to->stream);
    return to->stream;
}

static void finish(text *done) { REQUIRE(fclose(done->stream) == 0); }

static void print_quantisation(FILE *to, const model *m) {
    if (m->stored == FP8) {
        fputs("{\"quant_method\":\"fp8\",\"fmt\":\"e4m3\",\"activation_scheme\":\"dynamic\","
              "\"weight_block_size\":[128,128]}",
              to);
    } else if (m->stored == AWQ) {
        fprintf(to,
                "{\"quant_method\":\"awq\",\"w_bit\":4,\"q_group_size\":%d,\"version\":\"GEMM\","
                "\"zero_point\":true}",
                m->group);
    } else {
        fprintf(to,
                "{\"quant_method\":\"gptq\",\"bits\":4,\"group_size\":%d,\"desc_act\":false,"
                "\"checkpoint_format\":\"%s\",\"sym\":%s%s%s}",
                m->group, m->stored == GPTQ ? "gptq" : "gptq_v2", m->group == 32 ? "true" : "false",
                m->form & QLLM ? ",\"version\":\"GPTQ\",\"COMPATIBLE_WITH_AUTOGPTQ\":1" : "",
                m->form & GPTQMODEL ? ",\"meta\":{\"quantizer\":[\"gptqmodel:4\"]}" : "");
    }
}

static void print_config(FILE *to, const model *m) {
    static const char *const types[] = {"qwen3_5_moe", "qwen3_moe", "qwen2_moe", "olmoe",
                                        "mixtral"};
    fprintf(to, "{\"model_type\":\"%s\",", types[m->kind]);
    if (m->stored >= FP8) {
        fputs("\"quantization_config\":", to);
        print_quantisation(to, m);
        fputc(',', to);
    }
    fprintf(to,
            "%s\"hidden_size\":%d,\"%sintermediate_size\":%d,\"num_%sexperts\":%d,"
            "\"num_experts_per_tok\":1,\"num_hidden_layers\":2,",
            m->kind == QWEN3_5 ? "\"text_config\":{" : "", m->hidden, m->kind < OLMOE ? "moe_" : "",
            m->width, m->kind == MIXTRAL ? "local_" : "", m->experts);
    if (m->kind == QWEN3_5 || m->kind == QWEN2) {
        fprintf(to, "\"shared_expert_intermediate_size\":%d,", m->shared);
    }
    static const char *const rest[] = {
        "\"linear_num_key_heads\":2,\"head_dim\":null}",
        "\"mlp_only_layers\":[0],\"norm_topk_prob\":true", "\"decoder_sparse_step\":2",
        "\"clip_qkv\":Infinity,\"num_attention_heads\":2", "\"hidden_act\":\"silu\""};
    fprintf(to, "%s}", rest[m->kind]);
}

static void print_int4(FILE *to, const model *m, const char *name, int n, int k) {
    const int groups = (int)aw_ceil_div(k, m->group);
    const bool awq = m->stored == AWQ;
    fprintf(to, "%s.qweight I32 [%d,%d] 9a3c71e5 1\n", name, awq ? k : k / 8, awq ? n / 8 : n);
    fprintf(to, "%s.scales F16 [%d,%d] 2c002800 1\n", name, groups, n);
    fprintf(to, "%s.qzeros I32 [%d,%d] 77777777 %d\n", name, groups, n / 8, m->group != 32);
    if (m->stored == GPTQ) {
        const bool turned = m->form & REORDERED && k > m->group && !strstr(name, "gate_proj");
        fprintf(to, "%s.g_idx I32 [%d] %d %d\n%s.bias F16 [%d] 0 0\n", name, k,
                turned ? groups - 1 : 0, turned ? -m->group : m->group, name, n);
    }
}

static bool is_quantised(const model *m, const char *stem) {
    return m->stored >= FP8 && strchr(stem, '.') &&
           !(m->form & PLAIN_DOWN && strstr(stem, "down")) &&
           !(m->form & PLAIN_EXPERT && strstr(stem, "experts.1")) &&
           !(m->form & PLAIN_SHARED && strstr(stem, "shared"));
}

/* count is that of a stack, or 0. */
static void print_weight(FILE *to, const model *m, const char *stem, int count, int n, int k) {
    static const char *const types[] = {"BF16", "F16", "F32"};
    char name[128];
    char stack[16] = "";
    snprintf(name, sizeof name, "model.%slayers.%d.%s.%s",
             m->kind == QWEN3_5 ? "language_model." : "",
             m->kind == QWEN3 || m->kind == QWEN2 || (m->options && m->options[0] == '1'),
             m->kind == MIXTRAL ? "block_sparse_moe" : "mlp", stem);
    if (count) {
        snprintf(stack, sizeof stack, "%d,", count);
    }
    const char *ending = count ? "" : ".weight";
    if (!is_quantised(m, stem)) {
        fprintf(to, "%s%s %s [%s%d,%d] 3c00b400 1\n", name, ending,
                types[m->stored < FP8 ? m->stored : BF16], stack, n, k);
    } else if (m->stored == FP8) {
        const bool apart = count && n == 2 * m->width && m->width > 128;
        const int rows = (int)(apart ? 2 * aw_ceil_div(m->width, 128) : aw_ceil_div(n, 128));
        fprintf(to, "%s%s F8_E4M3 [%s%d,%d] 38b028a0 0\n", name, ending, stack, n, k);
        fprintf(to, "%s%s_scale_inv F32 [%s%d,%d] 3d000000 1\n", name, ending, stack, rows,
                (int)aw_ceil_div(k, 128));
    } else {
        print_int4(to, m, name, n, k);
    }
}

static void print_expert(FILE *to, const model *m, const char *expert, int width) {
    static const char *const names[2][3] = {{"gate_proj", "up_proj", "down_proj"},
                                            {"w1", "w3", "w2"}};
    for (int i = 0; i < 3; i++) {
        char stem[64];
        snprintf(stem, sizeof stem, "%s.%s", expert, names[m->kind == MIXTRAL][i]);
        print_weight(to, m, stem, 0, i < 2 ? width : m->hidden, i < 2 ? m->hidden : width);
    }
}

static void print_tensors(FILE *to, const model *m) {
    print_weight(to, m, "gate", 0, m->experts, m->hidden);
    if (m->form & STACKED) {
        print_weight(to, m, "experts.gate_up_proj", m->experts, 2 * m->width, m->hidden);
        print_weight(to, m, "experts.down_proj", m->experts, m->hidden, m->width);
    }
    for (int i = 0; !(m->form & STACKED) && i < m->experts; i++) {
        char expert[32];
        snprintf(expert, sizeof expert, "experts.%d", i);
        print_expert(to, m, expert, m->width);
    }
    if (m->kind == QWEN3_5 || m->kind == QWEN2) {
        print_expert(to, m, "shared_expert", m->shared);
        print_weight(to, m, "shared_expert_gate", 0, 1, m->hidden);
    }
}

static void add_safetensors(FILE *to, const model *m, const char *name, const char *table,
                            size_t size) {
    fprintf(to, "\n@@ %s%s\n", name, m->form & RAW ? "" : " table");
    if (m->form & RAW) {
        write_table_as_safetensors(table, size, to);
    } else {
        fwrite(table, 1, size, to);
    }
}

/* The router has a shard of its own. */
static void add_shards(FILE *to, const model *m, const char *table) {
    const char *second = strchr(table, '\n') + 1;
    add_safetensors(to, m, "a", table, (size_t)(second - table));
    add_safetensors(to, m, "b", second, strlen(second));
    fputs("\n@@ model.safetensors.index.json\n{\"weight_map\":{", to);
    for (const char *line = table; *line; line = strchr(line, '\n') + 1) {
        fprintf(to, "\"%.*s\":\"%s\",", (int)strcspn(line, " "), line, line == table ? "a" : "b");
    }
    fputs("\"lm_head.weight\":\"c\"}}", to);
}

static void add_config(FILE *to, const model *m) {
    fputs("\n@@ config.json\n", to);
    print_config(to, m);
    if (m->form & ADAPTER) {
        fputs("\n@@ adapter_config.json\n{\"peft_type\":\"LORA\"}\n@@ adapter_model.safetensors "
              "table\nmodel.layers.0.self_attn.q_proj.lora_A.weight F32 [1,8] 0 0",
              to);
    }
    if (m->form & OWN_FILE) {
        fprintf(to, "\n@@ %s_config.json\n", m->stored == AWQ ? "quant" : "quantize");
        print_quantisation(to, m);
    }
}

static void print_model(FILE *to, const model *m) {
    fputs(m->options ? m->options : "- -", to);
    add_config(to, m);
    text table;
    print_tensors(begin(&table), m);
    finish(&table);
    if (m->form & SHARDED) {
        add_shards(to, m, table.data);
    } else {
        add_safetensors(to, m, "model.safetensors", table.data, table.size);
    }
    free(table.data);
    if (m->input) {
        fprintf(to, "\n@@ input table\nhidden_states %s 3c003c00 1", m->input);
    }
}

void make_seeds(seed_taker *take) {
    for (size_t i = 0; i < sizeof models / sizeof *models; i++) {
        text seed;
        print_model(begin(&seed), &models[i]);
        finish(&seed);
        take(seed.data, seed.size);
        free(seed.data);
    }
    for (size_t i = 0; i < sizeof other_blocks / sizeof *other_blocks; i++) {
        take(other_blocks[i], strlen(other_blocks[i]));
    }
}
