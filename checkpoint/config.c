#include "config.h"

#include "adapter.h"
#include "checkpoint.h"
#include "family/table.h"
#include "folder.h"
#include "quantised/methods.h"
#include "util/message.h"

#include <string.h>

static bool read_dense_shape(const family_config *from, int64_t hidden, dense_shape *shape) {
    const json_t *defaults = json_object_get(from->family, "dense");
    *shape = (dense_shape){0};
    if (!defaults) {
        return true;
    }
    const bool linear = json_object_get(defaults, "linear_num_value_heads") != NULL;
    const struct {
        const char *key;
        int64_t *value;
        bool applies;
    } sizes[] = {
        {"num_attention_heads", &shape->heads, true},
        {"num_key_value_heads", &shape->kv_heads, true},
        {"head_dim", &shape->head_size, true},
        {"vocab_size", &shape->vocabulary, true},
        {"linear_num_key_heads", &shape->key_heads, linear},
        {"linear_key_head_dim", &shape->key_size, linear},
        {"linear_num_value_heads", &shape->value_heads, linear},
        {"linear_value_head_dim", &shape->value_size, linear},
    };
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        if (!sizes[i].applies || json_is_null(json_object_get(from->keys->keys, sizes[i].key))) {
            continue;
        }
        *sizes[i].value = (int64_t)json_number_value(json_object_get(defaults, sizes[i].key));
        if (!read_count(from->keys, sizes[i].key, 1, MAX_MODEL_SIZE, sizes[i].value)) {
            return false;
        }
    }
    if (shape->heads == 0) {
        return bad_value(from->keys, "num_attention_heads", "a whole number");
    }
    shape->kv_heads = shape->kv_heads ? shape->kv_heads : shape->heads;
    shape->head_size = shape->head_size ? shape->head_size : hidden / shape->heads;
    return true;
}

/* transformers heeds text_config only under a type that wraps a text model. Under another it is
 * read where the keys beside it say nothing of the block. */
static bool prefers_text_config(const settings *whole, const json_t *family) {
    const char *type = json_string_value(json_object_get(whole->keys, "model_type"));
    return wraps_text_model(family, type) || !mentions_block(family, whole);
}

/* Gemma 4's layers differ in their heads. */
static bool overrides_only_heads(const json_t *layers) {
    bool only = json_is_object(layers);
    const char *layer = NULL;
    json_t *keys = NULL;
    json_object_foreach((json_t *)layers, layer, keys) {
        const size_t heads = (json_object_get(keys, "head_dim") != NULL) +
                             (json_object_get(keys, "num_key_value_heads") != NULL);
        only = only && json_is_object(keys) && json_object_size(keys) == heads;
    }
    return only;
}

static bool check_no_overrides(const settings *from) {
    return check_unset(from, "configuration_files", "it puts another file in this one's place") &&
           (overrides_only_heads(find_setting(from, "per_layer_config")) ||
            check_unset(from, "per_layer_config",
                        "every block must have the model's own settings"));
}

static bool has_own_code(const settings *from) {
    static const char prefix[] = "AutoModel";
    bool found = false;
    const char *name = NULL;
    json_t *code = NULL;
    json_object_foreach(json_object_get(from->keys, "auto_map"), name, code) {
        found |= strncmp(name, prefix, sizeof prefix - 1) == 0;
    }
    return found;
}

static bool read_weights_name(const settings *from, block_config *config) {
    static const char key[] = "transformers_weights";
    const json_t *entry = find_setting(from, key);
    const char *name = json_string_value(entry);
    if (entry && !(name && is_weights_name(name) && strlen(name) < sizeof config->weights_name)) {
        return bad_value(from, key, "a safetensors file or index in the model's folder");
    }
    snprintf(config->weights_name, sizeof config->weights_name, "%s", name ? name : "");
    return true;
}

/* With dense, only the shapes are wanted. A preset has no folder. */
static bool interpret(const char *folder, const settings *whole, int64_t layer,
                      block_config *config, dense_shape *dense) {
    const json_t *family = check_no_overrides(whole) ? find_family(whole) : NULL;
    if (!family) {
        return false;
    }
    const json_t *entry = find_setting(whole, "text_config");
    if (entry && !json_is_object(entry)) {
        return bad_value(whole, "text_config", "an object");
    }
    const settings nested = {whole->path, entry, &(json_place){NULL, "text_config"}};
    const settings *text = entry && prefers_text_config(whole, family) ? &nested : whole;
    family_config from = {family, text, FIRST_MOE_LAYER};
    *config = (block_config){.family = json_string_value(json_object_get(family, "name")),
                             .has_own_code = has_own_code(whole)};
    if (!check_no_overrides(text) ||
        (folder && !read_quantisation(folder, whole, &nested, &config->quantised)) ||
        !choose_layer(&from, layer, &config->layers) ||
        !describe_block(&from, &config->shape, &config->storage)) {
        return false;
    }
    config->layer = from.layer;
    return dense ? read_dense_shape(&from, config->shape.hidden, dense)
                 : read_weights_name(whole, config) && read_dtype(whole, &config->dtype) &&
                       read_dtype(text, &config->dtype) &&
                       check_adapter(folder, config->layer, &config->storage);
}

static bool read_config(const char *folder, int64_t layer, block_config *config,
                        dense_shape *dense) {
    char path[PATH_MAX];
    if (!locate_file(folder, "config.json", path) ||
        (!path_exists(path) && !check_no_adapter(folder))) {
        return false;
    }
    json_t *root = read_json_file(path);
    const bool ok = root && interpret(folder, &(settings){path, root, NULL}, layer, config, dense);
    json_decref(root);
    return ok;
}

bool read_block_config(const char *folder, int64_t layer, block_config *config) {
    return read_config(folder, layer, config, NULL);
}

bool read_storage_config(const char *folder, block_config *config) {
    char path[PATH_MAX];
    json_t *root = locate_file(folder, "config.json", path) ? read_json_file(path) : NULL;
    const settings whole = {path, root, NULL};
    const settings nested = {path, json_object_get(root, "text_config"),
                             &(json_place){NULL, "text_config"}};
    *config = (block_config){.family = "linear"};
    const bool ok = root && read_quantisation(folder, &whole, &nested, &config->quantised) &&
                    read_weights_name(&whole, config);
    json_decref(root);
    return ok;
}

bool read_preset(const preset *model, int64_t layer, block_config *config, dense_shape *dense) {
    if (!model->config) {
        *config = (block_config){.layers = model->layers, .shape = model->shape};
        *dense = model->dense;
        return check_layer_range(model->name, layer, model->layers);
    }
    json_t *root = json_loads(model->config, JSON_DECODE_INT_AS_REAL, NULL);
    const bool ok =
        root ? interpret(NULL, &(settings){model->name, root, NULL}, layer, config, dense)
             : FAIL("not enough memory to read the preset %s", model->name);
    json_decref(root);
    config->shape.preset = model->name;
    return ok;
}

bool read_model_shapes(const char *model, block_config *config, dense_shape *dense) {
    path_text folder;
    if (find_model_folder(model, &folder)) {
        return read_config(folder.text, FIRST_MOE_LAYER, config, dense);
    }
    const preset *found = find_preset(model);
    return found ? read_preset(found, FIRST_MOE_LAYER, config, dense)
                 : FAIL("%s is neither a folder nor one of %s, nor a hub id in the local Hugging "
                        "Face cache",
                        model, preset_names());
}
