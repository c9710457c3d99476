/* A model's folder as one input. Each file begins with a line "@@ NAME", and runs to the next.
 *
 * Nearly any change to a safetensors file fails its first checks. So one may also begin with
 * "@@ NAME table", and is then built, with the right offsets, from lines such as
 *
 *     g_idx I32 [128] 0 32
 *
 * After the name, type and shape come the first 32-bit word of the data, in hex, and the number of
 * words after which it goes up by one, or 0 for never. If that is negative, it goes down. */
#ifndef AW_TESTS_FUZZ_MODEL_FOLDER_H
#define AW_TESTS_FUZZ_MODEL_FOLDER_H

#include <stdio.h>

/* Writes the files into the scratch folder. data[size] is 0. */
void unpack_model_folder(const char *data, size_t size);

void write_table_as_safetensors(const char *table, size_t size, FILE *to);

#endif
