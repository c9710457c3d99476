/* Takes what could name a person or a machine out of a message. */
#ifndef CLI_SELFTEST_ANONYMOUS_H
#define CLI_SELFTEST_ANONYMOUS_H

#include <stddef.h>

/* A path becomes "<path>", followed by its file if that is a shared library. The names of the user
 * and the host become "<name>", and a byte outside ASCII '?'. */
void anonymous_text(const char *text, char *cleaned, size_t size);

#endif
