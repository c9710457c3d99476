/* Looks through an SDK's folders, whatever they hold, within fixed bounds. Nothing is printed. */
#ifndef CLI_PROBE_WALK_H
#define CLI_PROBE_WALK_H

#include <limits.h>
#include <stdbool.h>

/* Returns whether to go into it, if it is a folder. */
typedef bool (*walk_visitor)(const char *path, const char *name, bool folder, void *state);

/* Visits what lies up to `depth` levels below root, in the order of the names. Follows links, but
 * not to above root, and enters each folder once. Returns false if there was too much, so that some
 * was left out. */
bool walk_folder(const char *root, int depth, walk_visitor visit, void *state);

/* The text of a regular file of up to 16 MiB, to be freed; or NULL, with the reason in *fault. */
char *read_text(const char *path, const char **fault);

/* folder/name, or an empty string if that is too long. Returns path. */
const char *path_in(const char *folder, const char *name, char path[PATH_MAX]);

#endif
