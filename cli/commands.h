/* The commands. Each gets the arguments from its own name on, and returns the exit status. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

/* Beside stdlib.h's EXIT_SUCCESS and EXIT_FAILURE. */
enum { EXIT_USAGE = 2 };

int run_command(int argc, char **argv);
int bench_command(int argc, char **argv);
int tune_command(int argc, char **argv);
int selftest_command(int argc, char **argv);
int probe_command(int argc, char **argv);

#endif
