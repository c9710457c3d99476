#include "file.h"

#include "message.h"
#include "output_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static bool read_existing(const char *path, aw_tuning_file *file) {
    return aw_tuning_read(path, file) == AW_OK ||
           FAIL("%s is left as it is, because %s. Move it away, or name another file with --tuning",
                path, aw_last_error());
}

/* A failure shows when the file is written. */
static void make_folders(const char *path) {
    char folder[PATH_MAX];
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        mkdir(folder, S_IRWXU);
    }
}

/* The lock is a file of its own, since the tuning file is replaced, and it stays, since another
 * process may be waiting on it. Returns the descriptor that holds it, or -1. */
static int lock(const char *path) {
    char real[PATH_MAX];
    char lock_path[PATH_MAX + sizeof ".lock"];
    snprintf(lock_path, sizeof lock_path, "%s.lock", realpath(path, real) ? real : path);
    const int descriptor = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor >= 0 && flock(descriptor, LOCK_EX) == 0) {
        return descriptor;
    }
    print_diagnostic("cannot lock %s: %s", lock_path, strerror(errno));
    if (descriptor >= 0) {
        close(descriptor);
    }
    return -1;
}

bool tune_file_prepare(const char *option, char path[PATH_MAX]) {
    if (aw_tuning_path(option, path) != AW_OK) {
        return FAIL("there is no tuning file to write, because %s. Name one with --tuning",
                    aw_last_error());
    }
    aw_tuning_file file;
    if (!read_existing(path, &file)) {
        return false;
    }
    aw_tuning_free(&file);
    make_folders(path);
    const int descriptor = check_writable(path) ? lock(path) : -1;
    return descriptor >= 0 && close(descriptor) == 0;
}

static void print_entries(FILE *to, const aw_tuning_entry *entries, int64_t count) {
    fprintf(to, "%s %d\n# device build problem tokens kernels, the fastest first\n",
            AW_TUNING_HEADING, AW_TUNING_VERSION);
    for (const aw_tuning_entry *entry = entries; entry < entries + count; entry++) {
        fprintf(to, "%s %s %s %" PRId64 " %s\n", entry->device, entry->build, entry->problem,
                entry->tokens, entry->kernels);
    }
    fprintf(to, "%s\n", AW_TUNING_END);
}

static bool write_entries(const char *path, const aw_tuning_entry *entries, int64_t count) {
    char *text = NULL;
    size_t bytes = 0;
    FILE *stream = open_memstream(&text, &bytes);
    bool ok = stream != NULL;
    if (ok) {
        print_entries(stream, entries, count);
        ok = !ferror(stream);
        ok = fclose(stream) == 0 && ok;
    }
    ok = (ok || FAIL("too little memory to write %s", path)) &&
         (bytes <= AW_TUNING_MOST_BYTES ||
          FAIL("%s would pass 16 MiB. Delete it, or the entries of old builds in it", path)) &&
         replace_file(path, &(byte_span){text, (int64_t)bytes}, 1);
    free(text);
    return ok;
}

static bool merge(const char *path, const aw_tuning_file *old, const aw_tuning_entry *entries,
                  int64_t count) {
    aw_tuning_entry *all = calloc((size_t)(old->count + count), sizeof *all);
    if (!all) {
        return FAIL("too little memory to write %s", path);
    }
    memcpy(all, entries, (size_t)count * sizeof *all);
    qsort(all, (size_t)count, sizeof *all, aw_tuning_compare);
    int64_t total = count;
    for (int64_t i = 0; i < old->count; i++) {
        if (!bsearch(&old->entries[i], all, (size_t)count, sizeof *all, aw_tuning_compare)) {
            all[total++] = old->entries[i];
        }
    }
    qsort(all, (size_t)total, sizeof *all, aw_tuning_compare);
    const bool written = write_entries(path, all, total);
    free(all);
    return written;
}

bool tune_file_add(const char *path, const aw_tuning_entry *entries, int64_t count) {
    const int descriptor = lock(path);
    if (descriptor < 0) {
        return false;
    }
    aw_tuning_file old;
    const bool added = read_existing(path, &old) && merge(path, &old, entries, count);
    aw_tuning_free(&old);
    close(descriptor);
    return added;
}
