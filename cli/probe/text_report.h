/* The probe's report for a person. */
#ifndef CLI_PROBE_TEXT_REPORT_H
#define CLI_PROBE_TEXT_REPORT_H

#include <jansson.h>

void print_sections(const json_t *sections);

#endif
