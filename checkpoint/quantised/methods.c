#include "methods.h"

#include "checkpoint/folder.h"
#include "util/message.h"
#include "writers.h"

#include <strings.h>

const char *const quantisation_files[] = {"quantize_config.json", "quant_config.json",
                                          "hf_quant_config.json", NULL};

static const struct {
    const char *name;
    method_reader *read;
} methods[] = {{"fp8", read_fp8},           {"gptq", read_gptq},
               {"awq", read_awq},           {"compressed-tensors", read_compressed_tensors},
               {"modelopt", read_modelopt}, {"auto-round", read_auto_round},
               {"mxfp4", read_mxfp4}};

/* The tools' own files need not name their method, and ModelOpt's older configs do not. */
static bool read_method(const settings *from, bool own_file, quantisation *found) {
    const char *key = either_key(from, "quant_method", "method");
    const char *method = json_string_value(find_setting(from, key));
    if (!method && json_object_get(from->keys, "quant_algo")) {
        method = "modelopt";
    } else if (!method && own_file) {
        method = find_setting(from, "w_bit") ? "awq" : "gptq";
    }
    char known[128] = "";
    for (size_t i = 0; i < sizeof methods / sizeof *methods; i++) {
        if (method && strcasecmp(method, methods[i].name) == 0) {
            return methods[i].read(from, found);
        }
        append_text(known, sizeof known, "%s%s", i ? ", " : "one of ", methods[i].name);
    }
    return method
               ? FAIL("%s: %s '%s' is not supported; it must be %s", from->path, key, method, known)
               : bad_value(from, key, known);
}

static bool includes(const quantisation *whole, const quantisation *part) {
    bool all = true;
    for (int i = 0; i < part->count; i++) {
        all &= has_scheme(whole, &part->schemes[i]);
    }
    return all;
}

/* One of them may leave out the exceptions that the other lists. */
static bool agree(const quantisation *one, const quantisation *other) {
    return (includes(one, other) || includes(other, one)) && one->layout == other->layout &&
           one->compressed == other->compressed && one->stacked_blocks == other->stacked_blocks &&
           (!one->wrap || !other->wrap || one->wrap == other->wrap);
}

static bool merge(const settings *from, bool own_file, quantisation *found) {
    quantisation here = {0};
    if (!read_method(from, own_file, &here) ||
        !check_unset(from, "rotation", "GPTQModel then transforms a matrix's input") ||
        !check_unset(from, "adapter", "merge it into the weights")) {
        return false;
    }
    if (here.count == 0) { /* only the attention's cache is quantised */
        return true;
    }
    if (!main_format(&here)) {
        return FAIL("%s: %s is not supported; these are: fp8 by matrix, row or 128 x "
                    "128 block, int4 and symmetric int8 by row or in groups of a multiple of 32, "
                    "MXFP4 and NVFP4",
                    from->path, refused_schemes(&here).text);
    }
    if (found->count > 0 && !agree(found, &here)) {
        return FAIL("%s disagrees with another quantization_config of the model on the method, "
                    "format, group size, symmetry or writer",
                    from->path);
    }
    bool ok = true;
    for (int i = 0; ok && i < found->count; i++) {
        ok = add_scheme(from, found->schemes[i], &here);
    }
    here.wrap = here.wrap ? here.wrap : found->wrap;
    here.power_scales |= found->power_scales;
    *found = here;
    return ok;
}

static bool merge_key(const settings *from, quantisation *found) {
    /* compressed-tensors' older key, and MLX's. */
    static const char *const foreign[] = {"compression_config", "quantization"};
    for (size_t i = 0; i < sizeof foreign / sizeof *foreign; i++) {
        const json_t *entry = find_setting(from, foreign[i]);
        const char *method = json_string_value(json_object_get(entry, "quant_method"));
        if (entry) {
            return FAIL("%s: %s (%s) is not supported", from->path, foreign[i],
                        method ? method : "quantised weights");
        }
    }
    const json_t *entry = find_setting(from, "quantization_config");
    if (entry && !json_is_object(entry)) {
        return bad_value(from, "quantization_config", "an object");
    }
    const json_place place = {from->place, "quantization_config"};
    return !entry || merge(&(settings){from->path, entry, &place}, false, found);
}

static bool merge_file(const char *folder, const char *name, quantisation *found) {
    static const char modelopt_key[] = "quantization";
    char path[PATH_MAX];
    if (!locate_file(folder, name, path)) {
        return false;
    }
    if (!path_exists(path)) {
        return true;
    }
    json_t *root = read_json_file(path);
    const settings whole = {path, root, NULL};
    const settings nested = {path, json_object_get(root, modelopt_key),
                             &(json_place){NULL, modelopt_key}};
    const bool ok = root && merge(json_is_object(nested.keys) ? &nested : &whole, true, found);
    json_decref(root);
    return ok;
}

bool read_quantisation(const char *folder, const settings *whole, const settings *text,
                       quantisation *found) {
    *found = (quantisation){0};
    bool ok = merge_key(whole, found) && merge_key(text, found);
    for (const char *const *name = quantisation_files; ok && *name; name++) {
        ok = merge_file(folder, *name, found);
    }
    return ok;
}
