/* libFuzzer's way into a target. */
#include "scratch.h"
#include "target.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = calloc(size + 1, 1);
    REQUIRE(text);
    memcpy(text, data, size);
    (void)try_input(text, size);
    free(text);
    return 0;
}
