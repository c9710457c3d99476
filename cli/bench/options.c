#include "options.h"

#include "checkpoint/block/layout.h"
#include "checkpoint/config.h"
#include "checkpoint/folder.h"
#include "measure/routing.h"
#include "util/message.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

enum { UNSET = -1 };

#define CLASS_NAME(constant, name, words) name,
#define CLASS_WORDS(constant, name, words) words,
const char *const gemm_class_names[GEMM_CLASS_COUNT] = {GEMM_CLASSES(CLASS_NAME)};
const char *const gemm_class_words[GEMM_CLASS_COUNT] = {GEMM_CLASSES(CLASS_WORDS)};

static const integer_range size_range = {1, BENCH_MAX_SIZE};

/* ---- Values ---- */

bool bench_parse_block(const char *option, const char *text, block_shape *shape) {
    if (!isdigit((unsigned char)text[0]) || strchr(text, '/')) {
        path_text folder;
        const preset *found = find_preset(text);
        if (!found && !find_model_folder(text, &folder)) {
            return FAIL("%s takes H,I,E,K[,S], a model's folder or one of %s, not '%s'", option,
                        preset_names(), text);
        }
        block_config config = {0};
        dense_shape dense;
        const bool ok = found ? read_preset(found, FIRST_MOE_LAYER, &config, &dense)
                              : read_model_shapes(text, &config, &dense);
        *shape = config.shape;
        return ok;
    }
    int64_t sizes[5] = {0};
    int count = 0;
    if (!parse_integer_list(option, text, size_range, sizes, 5, &count)) {
        return false;
    }
    *shape = (block_shape){sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], .renormalize = true};
    if (count < 4 || shape->top_k > shape->experts || shape->experts > BENCH_MAX_EXPERTS) {
        return FAIL("%s takes H,I,E,K[,S] with K <= E <= %d, not '%s'", option, BENCH_MAX_EXPERTS,
                    text);
    }
    return true;
}

bool bench_parse_matrix(const char *option, const char *text, bench_matrix *matrix) {
    int64_t sizes[3] = {0};
    int count = 0;
    if (!parse_integer_list(option, text, size_range, sizes, 3, &count)) {
        return false;
    }
    if (count < 2) {
        return FAIL("%s takes N,K or M,N,K, not '%s'", option, text);
    }
    *matrix = (bench_matrix){count == 3 ? sizes[0] : 0, sizes[count - 2], sizes[count - 1]};
    return true;
}

static bool add_shape(const char *text, void *user) {
    bench_options *options = user;
    if (options->shape_count + options->matrix_count == BENCH_MAX_LIST) {
        return FAIL("--shape may be given at most %d times", BENCH_MAX_LIST);
    }
    return options->suite == SUITE_GEMM
               ? bench_parse_matrix("--shape", text, &options->matrices[options->matrix_count++])
               : bench_parse_block("--shape", text, &options->shapes[options->shape_count++].block);
}

/* Takes the word before the next comma from the list, which becomes NULL after its last. */
static bench_label next_word(const char **list) {
    const int length = (int)strcspn(*list, ",");
    bench_label word;
    snprintf(word.text, sizeof word.text, "%.*s", length, *list);
    *list = (*list)[length] ? *list + length + 1 : NULL;
    return word;
}

static bool parse_set(const char *option, const char *list, const char *const *names, int count,
                      unsigned *set) {
    while (list) {
        const bench_label word = next_word(&list);
        unsigned bits = strcmp(word.text, "all") == 0 ? (1U << count) - 1 : 0;
        for (int i = 0; i < count; i++) {
            bits |= (unsigned)(strcmp(word.text, names[i]) == 0) << i;
        }
        if (!bits) {
            return FAIL("%s has no '%s'; see --help", option, word.text);
        }
        *set |= bits;
    }
    return true;
}

bool bench_parse_layouts(const char *list, unsigned *layouts) {
    return parse_set("--transpose", list, product_layout_names, LAYOUT_NAMES, layouts);
}

bool bench_check_layouts(aw_dtype format, unsigned layouts) {
    return !format || !(layouts & (1U << LAYOUT_NN | 1U << LAYOUT_TN)) ||
           FAIL("quantised weights are stored by rows, so --transpose cannot be nn or tn");
}

static bool add_kernel(const aw_kernel *kernel, bool matched, bench_options *options) {
    if (options->kernel_count == BENCH_MAX_LIST) {
        return FAIL("--kernel takes at most %d kernels", BENCH_MAX_LIST);
    }
    options->matched[options->kernel_count] = matched;
    options->kernels[options->kernel_count++] = kernel;
    return true;
}

static bool add_kernels_named(const char *word, bench_options *options) {
    if (strcmp(word, "auto") == 0) {
        return add_kernel(NULL, false, options);
    }
    for (int i = 0; i < aw_kernel_count(); i++) {
        if (strcmp(aw_kernel_at(i)->name, word) == 0) {
            return add_kernel(aw_kernel_at(i), false, options);
        }
    }
    const int before = options->kernel_count;
    for (int i = 0; i < aw_kernel_count() && word[0]; i++) {
        const bool matches = strcmp(word, "all") == 0 || strstr(aw_kernel_at(i)->name, word);
        if (matches && !add_kernel(aw_kernel_at(i), true, options)) {
            return false;
        }
    }
    return options->kernel_count > before ||
           FAIL("there is no kernel '%s'; --kernel all tries every one", word);
}

static bool add_kernels(const char *list, void *options) {
    while (list) {
        if (!add_kernels_named(next_word(&list).text, options)) {
            return false;
        }
    }
    return true;
}

static bool add_op(const char *text, void *user) {
    bool block = false;
    const bool known = parse_either("--op", text, "experts", "block", &block);
    ((bench_options *)user)->ops |= block ? AW_OP_MOE : AW_OP_EXPERTS;
    return known;
}

static bool add_launch(const char *text, void *user) {
    bool graph = false;
    const bool known = parse_either("--launch", text, "eager", "graph", &graph);
    ((bench_options *)user)->step.launches[graph] = true;
    return known;
}

static bool add_formats(const char *list, void *user) {
    return parse_formats(list, &((bench_options *)user)->formats);
}

static bool add_layouts(const char *list, void *user) {
    return bench_parse_layouts(list, &((bench_options *)user)->layouts);
}

static bool add_classes(const char *list, void *user) {
    return parse_set("--class", list, gemm_class_names, GEMM_CLASS_COUNT,
                     &((bench_options *)user)->classes);
}

/* The spelling of AW_F16 and AW_F32 works too. */
static bool set_dtype(const char *text, void *user) {
    const char *usual = strcmp(text, "f16") == 0   ? "fp16"
                        : strcmp(text, "f32") == 0 ? "fp32"
                                                   : text;
    return parse_dtype(usual, &((bench_options *)user)->dtype);
}

/* ---- The options together ---- */

static void settle_shapes(bench_options *options) {
    unsigned ops = options->ops;
    if (options->shape_count > 0) {
        for (int i = 0; i < options->shape_count; i++) {
            options->shapes[i].ops = ops ? ops : AW_OP_EXPERTS;
        }
        return;
    }
    enum { TENSOR_PARALLEL_SHARDS = 4 };
    if (!ops) {
        ops = options->zipf ? AW_OP_EXPERTS : AW_OP_EXPERTS | AW_OP_MOE;
    }
    options->shapes[options->shape_count++] = (bench_shape){presets[0].shape, ops};
    if (ops & AW_OP_EXPERTS) {
        bench_shape quarter = {presets[0].shape, AW_OP_EXPERTS};
        quarter.block.width /= TENSOR_PARALLEL_SHARDS;
        options->shapes[options->shape_count++] = quarter;
    }
}

static bool check_format(const bench_options *options, aw_dtype format) {
    bool suits =
        check_format_suits(format, options->dtype) && bench_check_layouts(format, options->layouts);
    for (int i = 0; i < options->matrix_count; i++) {
        suits = suits && check_format_rows(format, options->matrices[i].n);
    }
    for (int i = 0; i < options->shape_count; i++) {
        suits = suits && check_block_formats(&options->shapes[i].block, published_formats(format));
    }
    return suits;
}

static bool settle_formats(bench_options *options) {
    format_list *list = &options->formats;
    if (list->count == 0) {
        list->formats[list->count++] = AW_DTYPE_NONE;
    }
    if (options->suite == SUITE_STEP && !options->format_given && options->dtype != AW_F32) {
        *list = (format_list){{AW_DTYPE_NONE, AW_F8_E4M3, AW_INT4_G128}, 3};
    }
    bool suit = options->suite != SUITE_GEMM || list->count == 1 ||
                FAIL("the gemm suite takes one --format");
    bool has_fp8 = false;
    for (int i = 0; i < list->count; i++) {
        suit = suit && check_format(options, list->formats[i]);
        has_fp8 |= aw_is_fp8(list->formats[i]);
    }
    return suit && (has_fp8 || !options->fp8.asked ||
                    FAIL("--fp8-activations needs FP8 weights; give --format fp8"));
}

static bool settle(void *user) {
    bench_options *options = user;
    if (options->zipf && (options->ops & AW_OP_MOE)) {
        return FAIL("--routing zipf does not go with --op block, whose router picks the experts");
    }
    settle_shapes(options);
    return settle_formats(options);
}

int read_bench_options(int argc, char **argv, bench_options *options) {
    enum { MOE = 1 << SUITE_MOE, GEMM = 1 << SUITE_GEMM, STEP = 1 << SUITE_STEP };
    static const char *const suite_names[SUITE_COUNT + 1] = {"moe", "gemm", "step"};
    *options =
        (bench_options){.device = AW_INIT(aw_context_options),
                        .dtype = AW_BF16,
                        .checked_tokens = UNSET,
                        .batch = 1,
                        .step = {.model = presets[0].name, .shards = {1, 4}, .shard_count = 2}};
    step_options *step = &options->step;
    const option_spec table[] = {
        {.help = "Checks calls and times them beside their floor: the longer of reading the bytes "
                 "that a call must move, and doing its arithmetic at cuBLAS's best rate."},
        {"--tokens", "LIST", "Counts of tokens, which are M in a dense product", MOE | GEMM,
         .list = LIST_IN(options->tokens, options->token_count), .range = {1, BENCH_MAX_TOKENS}},
        {"--dtype", "TYPE", "bf16 (default), fp16 or fp32", .parse = set_dtype,
         .given = &options->dtype_given},
        {"--format", "LIST|all",
         "The weights. Default: 16bit. int4 has groups of 128. gemm takes one",
         .parse = add_formats, .given = &options->format_given},
        {"--fp8-activations", "128|token|static",
         "Let kernels round the inputs of FP8 weights too, with such scales. Default: 128",
         .implied = "128", .fp8 = &options->fp8},
        {"--kernel", "LIST|all",
         "Time these kernels side by side. A part of a name stands for all that have it, and auto "
         "for the library's choice",
         MOE | GEMM, .parse = add_kernels, .given = &options->kernels_given},
        {"--constant-weights", NULL, "Mark the weights constant, which lets calls overlap more",
         .given = &options->constant_weights},
        {"--replays", "N", "Take the median of N replays. Default: 15, fewer if slow",
         .integer = &options->replays, .range = {1, BENCH_MAX_REPLAYS}},
        {"--check-tokens", "N", "Tokens compared with the reference; 0 for no check",
         .integer = &options->checked_tokens, .range = {0, BENCH_MAX_TOKENS}},
        {"--device", "DEVICE", "cpu, gpu or gpu:N. Default: a GPU if one is usable",
         .device = &options->device},
        {"--tuning", "FILE|none", "The tuning file. Default: the one that the library finds",
         .path = &options->device.tuning_file},
        {"--json", NULL, "Print JSON instead of a table", .given = &options->json},
        {.help = "moe, the default: the first preset's routed experts, its whole block, and a "
                 "quarter-width shard, at 1,4,16,...,16384 tokens on a GPU and 1,4,16 on the CPU."},
        {"--shape", "H,I,E,K[,S]",
         "Hidden size, expert width, experts, routes a token and the shared expert's width; or a "
         "preset or a model's folder, with its router and experts. Repeatable",
         MOE, .parse = add_shape},
        {"--op", "experts|block",
         "The routed experts given ids (the default with --shape), or the whole block. Repeatable",
         MOE, .parse = add_op},
        {"--routing", "LAW", "uniform (default), or zipf, for the routed experts only", MOE,
         .either = {"uniform", "zipf", &options->zipf}},
        {"--reads", NULL, "Time only the read kernel, over a range of sizes", MOE,
         .given = &options->reads},
        {.help = "gemm: that model's dense layers, and on a GPU squares, transposes and batches "
                 "too, beside cuBLAS. --tokens and the next three leave only the layers."},
        {"--shape", "[M,]N,K", "Other layers, y[M,N] = x[M,K] w[N,K]^T. Repeatable", GEMM,
         .parse = add_shape},
        {"--transpose", "LIST", "Among nt (default), nn, tn and tt; or all", GEMM,
         .parse = add_layouts},
        {"--batch", "N", "Strided batches of N products", GEMM, .integer = &options->batch,
         .range = size_range},
        {"--class", "LIST",
         "Only these: decode, medium, large, unaligned, transposed, fp32, fp32-rest, batched", GEMM,
         .parse = add_classes},
        {"--no-vendor", NULL, "Leave cuBLAS out. step takes it too, for its floor", GEMM | STEP,
         .given = &options->no_vendor},
        {.help = "step: one pass through a model as a chain, with its norms but without attention "
                 "and the delta rule, beside one unbroken read. By default in 16bit, fp8 and int4, "
                 "with and without constant weights. It takes no --tokens or --kernel."},
        {"--model", "DIR|PRESET", "Only config.json is read. Default: the first preset", STEP,
         .path = &step->model},
        {"--layers", "N", "So many layers, as where memory is short", STEP,
         .integer = &step->layers, .range = {1, STEP_MAX_LAYERS}},
        {"--sequences", "LIST", "Decode a token for each. Default: 1,4,16,64; on the CPU, 1", STEP,
         .list = LIST_IN(step->sequences, step->sequence_count), .range = {1, BENCH_MAX_TOKENS}},
        {"--prefill", "LIST", "Prompts of so many tokens. Default: 4096, on a GPU", STEP,
         .list = LIST_IN(step->prefills, step->prefill_count), .range = {1, BENCH_MAX_TOKENS}},
        {"--shards", "LIST", "One of so many tensor-parallel shards. Default: 1,4", STEP,
         .list = LIST_IN(step->shards, step->shard_count), .range = size_range,
         .given = &step->shards_given},
        {"--launch", "graph|eager", "Only this way. Default: both, where graphs are used", STEP,
         .parse = add_launch},
        {"--unmarked-weights", NULL, "Only without constant weights", STEP,
         .given = &step->unmarked_weights},
        {"--quantise", "WHAT",
         "published (default), where int4 and FP4 take the routed experts alone, or all: "
         "everything but the routers and the head",
         STEP, .either = {"published", "all", &step->quantise_all}},
        {"--breakdown", NULL, "Also time each kind of call as a chain of its own", STEP,
         .given = &step->breakdown},
        {0},
    };
    const command_spec command = {"[moe|gemm|step] [OPTIONS]",
                                  table,
                                  options,
                                  settle,
                                  .lists_models = true,
                                  .suite_names = suite_names,
                                  .suite = &options->suite};
    return read_command_line(&command, argc, argv);
}

/* ---- Once the device is open ---- */

static bool settle_kernels(const aw_device_props *props, bench_options *options) {
    const int given = options->kernel_count;
    options->kernel_count = 0;
    for (int i = 0; i < given; i++) {
        const aw_kernel *kernel = options->kernels[i];
        if (!kernel || kernel->device == props->kind) {
            add_kernel(kernel, options->matched[i], options);
        } else if (!options->matched[i]) {
            return FAIL("the kernel %s does not run on %s", kernel->name, props->name);
        }
    }
    return given > 0 || add_kernel(NULL, false, options);
}

bool bench_fit_options(const aw_device_props *props, bench_options *options) {
    const bool gpu = props->kind == AW_DEVICE_GPU;
    if (options->token_count == 0 && options->suite == SUITE_MOE) {
        for (int64_t tokens = 1; tokens <= (gpu ? 16384 : 16); tokens *= 4) {
            options->tokens[options->token_count++] = tokens;
        }
    }
    if (options->checked_tokens == UNSET) {
        const int64_t usual[SUITE_COUNT] = {gpu ? 8 : 2, 32, 1};
        options->checked_tokens = usual[options->suite];
    }
    return settle_kernels(props, options);
}

bench_contest bench_contest_of(const bench_options *options) {
    bench_contest contest = {.replays = options->replays,
                             .checked_tokens = options->checked_tokens,
                             .count = options->kernel_count};
    for (int i = 0; i < contest.count; i++) {
        contest.entrants[i] =
            (bench_entrant){.forced = options->kernels[i], .quiet = options->matched[i]};
    }
    return contest;
}
