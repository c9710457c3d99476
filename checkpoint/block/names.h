/* Finds a block's tensors by name, and keeps count of those that were asked for. A function that
 * returns false has printed why. */
#ifndef AW_CHECKPOINT_BLOCK_NAMES_H
#define AW_CHECKPOINT_BLOCK_NAMES_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"

enum { MAX_PREFIX = 160, MAX_NAME = 320 };

typedef struct tensor_name {
    char text[MAX_NAME];
} tensor_name;

typedef struct block_names {
    checkpoint *model;
    const block_config *config;
    char prefix[MAX_PREFIX];   /* such as "model.layers.3.mlp." */
    size_t layer_length;       /* of its part that names the layer */
    json_t *wanted;            /* the set of names asked for so far */
    tensor_name first_missing; /* reported last: a foreign tensor in its place says more */
} block_names;

/* Finds the block of the config's layer. Close the names whatever the result. */
bool open_block_names(checkpoint *model, const block_config *config, block_names *names);
void close_block_names(block_names *names);

/* The name under which the checkpoint has, or should have, the tensor at a path of block_storage.
 */
tensor_name stored_name(const block_names *names, const char *path);

/* A tensor beside a matrix: with this in place of its name's "weight", or else after a "_". */
tensor_name companion(tensor_name name, const char *ending);

bool is_stored(const block_names *names, tensor_name name);

/* Whether the matrix is there, as it is or packed. */
bool has_matrix(const block_names *names, tensor_name name);

/* *tensor is NULL if it is absent. */
bool look_up(block_names *names, tensor_name name, bool required, const stored_tensor **tensor);

/* Whether the block has all that was required, and nothing that was not looked up. */
bool check_exactly_those(const block_names *names);

#endif
