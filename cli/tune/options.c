#include "options.h"

#include "checkpoint/block/layout.h"
#include "checkpoint/config.h"
#include "measure/routing.h"
#include "util/message.h"

static bool has_room(const char *option, int count) {
    return count < BENCH_MAX_LIST ||
           FAIL("%s may be given at most %d times", option, BENCH_MAX_LIST);
}

static bool add_block(const char *text, void *user) {
    tune_options *options = user;
    return has_room("--moe", options->block_count) &&
           bench_parse_block("--moe", text, &options->blocks[options->block_count++]);
}

static bool add_layer(const char *text, void *user) {
    tune_options *options = user;
    return has_room("--dense", options->layer_count) &&
           bench_parse_matrix("--dense", text, &options->layers[options->layer_count++].sizes);
}

static bool add_layouts(const char *list, void *user) {
    return bench_parse_layouts(list, &((tune_options *)user)->layouts);
}

static bool check_formats(const tune_options *options) {
    bool suit = check_format_suits(options->format, options->dtype) &&
                bench_check_layouts(options->format, options->layouts);
    for (int i = 0; i < options->layer_count; i++) {
        suit = suit && check_format_rows(options->layers[i].format, options->layers[i].sizes.n);
    }
    for (int i = 0; i < options->block_count; i++) {
        suit = suit && check_block_formats(&options->blocks[i], published_formats(options->format));
    }
    return suit;
}

static bool check_fp8(const tune_options *options) {
    return !options->fp8.asked || aw_is_fp8(options->format) ||
           FAIL("--fp8-activations needs FP8 weights; give --format fp8");
}

/* A ranking serves every scaling. */
static bool asks_for_fp8(const quantisation *method) {
    bool asks = false;
    for (int i = 0; i < method->count; i++) {
        asks |= method->schemes[i].inputs != WIDE_INPUTS;
    }
    return asks;
}

static bool settle(void *user) {
    tune_options *options = user;
    if (!options->model && options->block_count + options->layer_count == 0) {
        options->model = presets[0].name;
    }
    options->layouts = options->layouts ? options->layouts : 1U << LAYOUT_NT;
    for (int i = 0; i < options->layer_count; i++) {
        options->layers[i].format = options->format;
    }
    return check_formats(options) && (options->model || check_fp8(options));
}

int read_tune_options(int argc, char **argv, tune_options *options) {
    *options = (tune_options){.device = AW_INIT(aw_context_options), .dtype = AW_BF16, .batch = 1};
    options->device.batch_invariant = AW_INVARIANCE_OFF; /* a ranking serves both modes */
    const option_spec table[] = {
        {.help = "Checks and times the kernels that can run each problem, and saves their ranking "
                 "in the tuning file, which the library reads when a context is made."},
        {"--model", "DIR|PRESET",
         "A model's MoE block and dense layers. Only config.json is read. Default without shapes: "
         "the first preset",
         .path = &options->model},
        {"--moe", "H,I,E,K[,S]", "A block and its routed experts, as in bench. Repeatable",
         .parse = add_block},
        {"--dense", "[M,]N,K", "A layer y[M,N] = x[M,K] w[N,K]^T. Repeatable", .parse = add_layer},
        {"--tokens", "LIST", "Default: powers of two, to 8192 on a GPU and 16 on the CPU",
         .list = LIST_IN(options->tokens, options->token_count), .range = {1, BENCH_MAX_TOKENS}},
        {"--dtype", "TYPE", "bf16 (default), fp16 or fp32", .dtype = &options->dtype},
        {"--format", "FORMAT", "The weights. Default: as the model's config.json says, or 16bit",
         .format = &options->format, .given = &options->format_given},
        {"--fp8-activations", "128|token|static|none",
         "Rank the calls that let kernels round the inputs of FP8 weights too. Without the option, "
         "as config.json asks; without a value, 128",
         .implied = "128", .fp8 = &options->fp8, .given = &options->fp8_given},
        {"--transpose", "LIST", "The layers' layouts, among nt (default), nn, tn and tt; or all",
         .parse = add_layouts},
        {"--batch", "N", "The layers as strided batches of N", .integer = &options->batch,
         .range = {1, BENCH_MAX_SIZE}},
        {"--constant-weights", NULL, "Time the calls with their weights marked constant",
         .given = &options->constant_weights},
        {"--vendor", NULL, "Let cuBLAS, cuBLASLt and cuinfer take part", .given = &options->vendor},
        {"--replays", "N", "Take the median of N replays. Default: 15, fewer if slow",
         .integer = &options->replays, .range = {1, BENCH_MAX_REPLAYS}},
        {"--device", "DEVICE", "cpu, gpu or gpu:N. Default: a GPU if one is usable",
         .device = &options->device},
        {"--tuning", "FILE", "Default: ANYWARP_TUNING, or ~/.cache/anywarp/tuning.txt",
         .path = &options->device.tuning_file},
        {0},
    };
    const command_spec command = {
        "[OPTIONS]", table, options, settle, "a model is given with --model", .lists_models = true};
    return read_command_line(&command, argc, argv);
}

bool tune_add_model(tune_options *options) {
    enum { SAMPLED_TOKENS = 256 }; /* the output head sees one token of each sequence */
    block_shape *block = &options->blocks[options->block_count];
    dense_shape dense;
    block_config config = {0};
    if (!read_model_shapes(options->model, &config, &dense)) {
        return false;
    }
    *block = config.shape;
    options->format = options->format_given ? options->format : main_format(&config.quantised);
    if (!options->fp8_given) {
        options->fp8.asked = aw_is_fp8(options->format) && asks_for_fp8(&config.quantised);
    }
    options->block_count++;
    weight_size weights[MODEL_MAX_WEIGHTS];
    const int count = list_dense_weights(block->hidden, &dense, weights);
    for (int i = 0; i < count; i++) {
        if (weights[i].n > BENCH_MAX_SIZE || weights[i].k > BENCH_MAX_SIZE) {
            return FAIL("%s has a dense weight with a side above %d", options->model,
                        BENCH_MAX_SIZE);
        }
        const bench_matrix sizes = {0, weights[i].n, weights[i].k};
        options->layers[options->layer_count++] =
            (tune_layer){sizes, .most_tokens = weights[i].is_head ? SAMPLED_TOKENS : 0};
        /* Checkpoints differ in whether they quantise attention, so both are tuned. */
        if (options->format && !weights[i].is_head) {
            options->layers[options->layer_count++] =
                (tune_layer){sizes, .format = options->format};
        }
    }
    if (block->experts > BENCH_MAX_EXPERTS) {
        return FAIL("%s has more than %d experts", options->model, BENCH_MAX_EXPERTS);
    }
    return check_formats(options) && check_fp8(options);
}
