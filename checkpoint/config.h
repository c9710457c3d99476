/* What a Hugging Face config.json says about one MoE block, read as transformers reads it. */
#ifndef AW_CHECKPOINT_CONFIG_H
#define AW_CHECKPOINT_CONFIG_H

#include "family/description.h"
#include "family/layers.h"
#include "presets.h"
#include "quantised/schemes.h"

typedef struct block_config {
    const char *family; /* such as "Qwen3-MoE" */
    int64_t layer;
    int64_t layers;
    block_shape shape;
    block_storage storage;
    quantisation quantised;
    /* The rest is read only for a block whose weights will be loaded. */
    aw_dtype dtype;                  /* that transformers would load it in, if the config says */
    char weights_name[NAME_MAX + 1]; /* the file that transformers_weights names, or empty */
    bool has_own_code;               /* auto_map names a model class, which we do not run */
} block_config;

/* layer counts from 0, or is FIRST_MOE_LAYER. On failure these print why. */
bool read_block_config(const char *folder, int64_t layer, block_config *config);
bool read_preset(const preset *model, int64_t layer, block_config *config, dense_shape *dense);

/* Only what says how the weights are stored, for a model of any family. On failure prints why. */
bool read_storage_config(const char *folder, block_config *config);

/* The first MoE block, and the sizes of the dense layers, of a folder, a cached hub id or a preset.
 * On failure prints why. */
bool read_model_shapes(const char *model, block_config *config, dense_shape *dense);

#endif
