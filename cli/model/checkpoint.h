/* The tensors of a model folder: model.safetensors, or the shards that its index names. A shard is
 * opened only when a tensor in it is asked for. A function that fails has printed why. */
#ifndef CLI_MODEL_CHECKPOINT_H
#define CLI_MODEL_CHECKPOINT_H

#include "safetensors.h"

typedef struct shard shard;

/* All zeros is a closed checkpoint. */
typedef struct checkpoint {
    const char *folder;
    json_t *places; /* each tensor's name, and the name of its file */
    shard *open_shards;
} checkpoint;

/* folder must outlive the checkpoint. */
bool open_checkpoint(const char *folder, checkpoint *model);
void close_checkpoint(checkpoint *model);

/* Valid until the checkpoint is closed. NULL if the tensor or its shard is missing or damaged. */
const stored_tensor *require_tensor(checkpoint *model, const char *name);

/* Whether path leads to a file that the model is made of. */
bool is_checkpoint_file(const checkpoint *model, const char *path);

#endif
