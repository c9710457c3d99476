#include "model_folder.h"

#include "scratch.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_DATA_BYTES = 1 << 20, MOST_FILES = 16 };

typedef struct table_line {
    char name[300], type[16], shape[200];
    uint32_t word;
    int32_t hold;
} table_line;

static bool parse_line(const char *text, table_line *line) {
    char word[16] = "";
    char hold[16] = "";
    const int fields =
        sscanf(text, "%299s %15s %199s %15s %15s", line->name, line->type, line->shape, word, hold);
    line->word = (uint32_t)strtoul(word, NULL, 16);
    line->hold = (int32_t)strtol(hold, NULL, 10);
    return fields >= 3;
}

/* A type's first number is its bits. */
static double bytes_of(const table_line *line) {
    double bytes = (double)strtoul(line->type + strcspn(line->type, "0123456789"), NULL, 10) / 8;
    for (const char *at = line->shape; *at && at[1] != ']'; at += 1 + strcspn(at + 1, ",")) {
        bytes *= strtod(at + 1, NULL);
    }
    return bytes;
}

static void fill(const table_line *line, size_t bytes, char *to) {
    for (size_t i = 0; 4 * i < bytes; i++) {
        const uint32_t word = line->word + (line->hold ? (uint32_t)((int32_t)i / line->hold) : 0);
        memcpy(to + 4 * i, &word, sizeof word);
    }
}

void write_table_as_safetensors(const char *table, size_t size, FILE *to) {
    static char data[MOST_DATA_BYTES + sizeof(uint32_t)];
    char *header = NULL;
    size_t header_bytes = 0;
    FILE *json = open_memstream(&header, &header_bytes);
    char *lines = strndup(table, size);
    REQUIRE(json && lines);
    fputs("{\"__metadata__\":{\"format\":\"pt\"}", json);
    size_t end = 0;
    for (char *rest = lines; rest;) {
        table_line line;
        const double bytes = parse_line(strsep(&rest, "\n"), &line) ? bytes_of(&line) : -1;
        if (bytes >= 0 && bytes <= (double)(MOST_DATA_BYTES - end)) {
            fprintf(json, ",\"%s\":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[%zu,%zu]}",
                    line.name, line.type, line.shape, end, end + (size_t)bytes);
            fill(&line, (size_t)bytes, data + end);
            end += (size_t)bytes;
        }
    }
    fputc('}', json);
    REQUIRE(fclose(json) == 0);
    fwrite(&(uint64_t){header_bytes}, sizeof(uint64_t), 1, to);
    fwrite(header, 1, header_bytes, to);
    fwrite(data, 1, end, to);
    free(header);
    free(lines);
}

/* heading is what follows the mark. The name's letters keep the file in the folder. */
static void unpack_file(const char *heading, const char *end) {
    static const char as_table[] = " table\n";
    char name[64];
    const char *line_end = memchr(heading, '\n', (size_t)(end - heading));
    if (!line_end || sscanf(heading, "%63[a-z0-9._-]", name) != 1 || name[0] == '.') {
        return;
    }
    const size_t size = (size_t)(end - line_end - 1);
    FILE *file = create_in_scratch(name);
    if (strncmp(heading + strlen(name), as_table, sizeof as_table - 1) == 0) {
        write_table_as_safetensors(line_end + 1, size, file);
    } else {
        fwrite(line_end + 1, 1, size, file);
    }
    REQUIRE(fclose(file) == 0);
}

void unpack_model_folder(const char *data, size_t size) {
    static const char mark[] = "\n@@ ";
    enum { MARK_BYTES = sizeof mark - 1 };
    const char *end = data + size;
    const char *at = memmem(data, size, mark, MARK_BYTES);
    for (int i = 0; at && i < MOST_FILES; i++) {
        const char *heading = at + MARK_BYTES;
        at = memmem(heading, (size_t)(end - heading), mark, MARK_BYTES);
        unpack_file(heading, at ? at : end);
    }
}
