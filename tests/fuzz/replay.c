/* Checks that a target accepts each of its seeds, so that its fuzzer starts deep in the reader.
 * Given a folder, it also writes them there. */
#include "scratch.h"
#include "target.h"

#include <stdlib.h>

static const char *corpus;
static int seeds, refused;

static void write_seed(const char *data, size_t size) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/seed-%d", corpus, seeds);
    FILE *file = fopen(path, "wb");
    REQUIRE(file && fwrite(data, 1, size, file) == size && fclose(file) == 0);
}

static void replay(const char *data, size_t size) {
    if (corpus) {
        write_seed(data, size);
    }
    if (!try_input(data, size)) {
        printf("seed %d was refused:\n%s\n", seeds, data);
        refused++;
    }
    seeds++;
}

int main(int argc, char **argv) {
    corpus = argc > 1 ? argv[1] : NULL;
    make_seeds(replay);
    printf("%d of %d seeds were accepted\n", seeds - refused, seeds);
    return seeds > 0 && refused == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
