#include "json_file.h"

#include "message.h"

#include <iconv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct json_text {
    const char *path;
    const char *part; /* words that come before the path in a message */
    char *data;
    size_t bytes;
} json_text;

static bool out_of_memory(const json_text *text) {
    return FAIL("not enough memory to read %s%s", text->part, text->path);
}

static bool read_text(const input_file *file, int64_t offset, int64_t bytes, json_text *text) {
    if (bytes > MAX_JSON_BYTES) {
        return FAIL("%s%s has %" PRId64 " bytes, over the limit of %d", text->part, text->path,
                    bytes, MAX_JSON_BYTES);
    }
    text->bytes = (size_t)bytes;
    text->data = malloc(text->bytes + 1);
    return text->data ? read_file_at(file, offset, bytes, text->data) : out_of_memory(text);
}

static bool has_at(const json_text *text, size_t at, const char *word) {
    return text->bytes - at >= strlen(word) && memcmp(text->data + at, word, strlen(word)) == 0;
}

static bool convert_from_utf16(json_text *text) {
    const size_t capacity = text->bytes * 2;
    char *utf8 = malloc(capacity);
    if (!utf8) {
        return out_of_memory(text);
    }
    char *from = text->data;
    char *to = utf8;
    size_t unread = text->bytes;
    size_t room = capacity;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (converter != (iconv_t)-1) {
        (void)iconv(converter, &from, &unread, &to, &room);
        iconv_close(converter);
    }
    free(text->data);
    text->data = utf8;
    text->bytes = capacity - room;
    return unread == 0 || FAIL("cannot read %s as UTF-16; save it as UTF-8", text->path);
}

/* Windows editors add a byte order mark, and PowerShell's > writes UTF-16. */
static bool make_plain_utf8(json_text *text) {
    static const char mark[] = "\xEF\xBB\xBF";
    if (has_at(text, 0, "\xFF\xFE") || has_at(text, 0, "\xFE\xFF")) {
        return convert_from_utf16(text);
    }
    if (has_at(text, 0, mark)) {
        memset(text->data, ' ', sizeof mark - 1);
    }
    return true;
}

/* Python writes these words, which JSON lacks. A string of the same length takes their place, so
 * that a key that we ignore may hold one and a key that we read is refused. */
static void quote_non_finite(json_text *text, size_t at) {
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
        if (has_at(text, at, words[i])) {
            text->data[at] = text->data[at + strlen(words[i]) - 1] = '"';
        }
    }
}

/* One pass over what lies outside strings, before the parser builds anything. */
static bool screen(json_text *text) {
    int64_t depth = 0;
    bool in_string = false;
    for (size_t at = 0; at < text->bytes; at++) {
        if (!in_string) {
            quote_non_finite(text, at);
        }
        const char c = text->data[at];
        if (c == '"') {
            in_string = !in_string;
        } else if (in_string) {
            at += c == '\\';
        } else {
            depth += (c == '[' || c == '{') - (c == ']' || c == '}');
        }
        if (depth > MAX_JSON_DEPTH) {
            return FAIL("%s%s nests JSON deeper than the limit of %d levels", text->part,
                        text->path, MAX_JSON_DEPTH);
        }
    }
    return true;
}

static json_t *parse_object(json_text *text, size_t flags) {
    if (!screen(text)) {
        return NULL;
    }
    /* As reals, since Python's integers may pass 64 bits. */
    flags |= JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL;
    json_error_t error;
    json_t *root = json_loadb(text->data, text->bytes, flags, &error);
    if (json_is_object(root)) {
        return root;
    }
    if (root) {
        json_decref(root);
        print_diagnostic("%s%s is not a JSON object", text->part, text->path);
    } else if (!error.text[0] || json_error_code(&error) == json_error_out_of_memory) {
        (void)out_of_memory(text);
    } else {
        print_diagnostic("%s%s is not valid JSON: %s at line %d, column %d", text->part, text->path,
                         error.text, error.line, error.column);
    }
    return NULL;
}

json_t *read_json_file(const char *path) {
    json_text text = {.path = path, .part = ""};
    input_file file;
    const bool read =
        open_file(path, &file) && read_text(&file, 0, file.bytes, &text) && make_plain_utf8(&text);
    json_t *root = read ? parse_object(&text, 0) : NULL;
    close_file(&file);
    free(text.data);
    return root;
}

json_t *read_json_header(const input_file *file, int64_t offset, int64_t bytes) {
    json_text text = {.path = file->path, .part = "the header of "};
    json_t *root =
        read_text(file, offset, bytes, &text) ? parse_object(&text, JSON_REJECT_DUPLICATES) : NULL;
    free(text.data);
    return root;
}

bool json_to_count(const json_t *value, int64_t *count) {
    const double number = json_number_value(value);
    if (!json_is_number(value) || number < 0 || number > 0x1p53) {
        return false;
    }
    *count = (int64_t)number;
    return (double)*count == number;
}
