#include "stored_block.h"

#include <stdlib.h>

bool open_stored_block(const char *folder, int64_t layer, aw_dtype dtype, stored_block *block) {
    const block_config *config = &block->config;
    return read_block_config(folder, layer, &block->config) &&
           open_checkpoint(folder, config->weights_name, &block->model) &&
           find_block_tensors(&block->model, config, &block->tensors) &&
           choose_dtype(&block->model, config, &block->tensors, dtype, &dtype) &&
           check_and_lay_out(&config->shape, dtype, block->tensors.formats, &block->layout);
}

void close_stored_block(stored_block *block) {
    free(block->tensors.pieces);
    free(block->tensors.set_of);
    close_checkpoint(&block->model);
}
