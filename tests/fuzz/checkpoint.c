/* `anywarp run` on a model's folder, on the CPU and without the timing. The input's first line may
 * give --layer and --dtype, as "1 fp16"; a "-" leaves one out. Loading must write every byte of
 * the weights and no other, and the output file must be readable. */
#include "model_folder.h"
#include "scratch.h"
#include "target.h"

#include "block/load.h"
#include "block/timing.h"
#include "commands.h"

#include <getopt.h>
#include <stdlib.h>
#include <string.h>

/* The linker's --wrap sends run's calls to the first two, and leaves the loader as the third. */
bool skip_timing(const device_block *block, int32_t *ids,
                 block_timing *timing) __asm__("__wrap_time_block");
bool load_and_inspect(block_tensors *tensors,
                      const device_block *block) __asm__("__wrap_load_weights");
bool really_load(block_tensors *tensors, const device_block *block) __asm__("__real_load_weights");

/* NOLINTNEXTLINE(readability-non-const-parameter): time_block's type */
bool skip_timing(const device_block *block, int32_t *ids, block_timing *timing) {
    (void)block;
    (void)ids;
    *timing = (block_timing){.microseconds = 1};
    return true;
}

/* The parts share one buffer, inside which no sanitizer sees. Two loads over different bytes show
 * that every byte of a part is written, and none between the parts. */
bool load_and_inspect(block_tensors *tensors, const device_block *block) {
    const block_layout *layout = &block->layout;
    const size_t bytes = (size_t)layout->bytes;
    char *weights = block->buffers.weights;
    memset(weights, 0, bytes);
    if (!really_load(tensors, block)) {
        return false;
    }
    char *expected = malloc(bytes);
    REQUIRE(expected);
    memset(expected, -1, bytes);
    for (const set_layout *set = layout->sets; set < layout->sets + layout->set_count; set++) {
        for (int part = 0; part < PART_COUNT; part++) {
            const int64_t offset = set->offsets[part];
            memcpy(expected + offset, weights + offset, (size_t)set->parts[part].bytes);
        }
    }
    memset(weights, -1, bytes);
    REQUIRE(really_load(tensors, block) && memcmp(weights, expected, bytes) == 0);
    free(expected);
    return true;
}

typedef struct command_line {
    char *words[16];
    int count;
} command_line;

static void add_option(command_line *line, char *name, char *value) {
    if (strcmp(value, "-") != 0) {
        line->words[line->count++] = name;
        line->words[line->count++] = value;
    }
}

bool try_input(const char *data, size_t size) {
    setenv("ANYWARP_TUNING", "none", 1);
    setenv("OMP_NUM_THREADS", "1", 1);
    unpack_model_folder(data, size);
    char layer[24] = "-";
    char dtype[8] = "-";
    (void)sscanf(data, "%23[0-9-] %7[a-z0-9]", layer, dtype);
    scratch_path folder = in_scratch("");
    scratch_path input = in_scratch("input");
    scratch_path output = in_scratch("output");
    const bool has_input = path_exists(input.text);
    command_line line = {{"run", "--device", "cpu"}, 3};
    add_option(&line, "--model", folder.text);
    add_option(&line, "--layer", layer);
    add_option(&line, "--dtype", dtype);
    add_option(&line, has_input ? "--input" : "--tokens", has_input ? input.text : "1");
    add_option(&line, "--output", output.text);

    optind = 0;
    capture_output();
    const bool accepted = run_command(line.count, line.words) == EXIT_SUCCESS;
    check_output(accepted);
    if (accepted) {
        safetensors written;
        REQUIRE(open_safetensors(output.text, &written));
        close_safetensors(&written);
    }

    /* `bench` and `tune` read more of config.json. */
    block_config config;
    dense_shape dense;
    capture_output();
    check_output(read_model_shapes(folder.text, &config, &dense));
    empty_scratch();
    return accepted;
}
