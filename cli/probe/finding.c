#include "finding.h"

#include "child.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

const char *answer_name(answer which) {
    static const char *const names[] = {"ok", "absent", "failed", "not tried"};
    return names[which];
}

/* The bytes of the character that starts here, or 0 if it is not well formed. */
static size_t character_length(const unsigned char *c) {
    if (c[0] < 0x80) {
        return 1;
    }
    const size_t length = c[0] < 0xC2 ? 0 : c[0] < 0xE0 ? 2 : c[0] < 0xF0 ? 3 : c[0] < 0xF5 ? 4 : 0;
    /* The second byte rules out overlong forms, surrogates and what is beyond U+10FFFF. */
    const int lowest = c[0] == 0xE0 ? 0xA0 : c[0] == 0xF0 ? 0x90 : 0x80;
    const int highest = c[0] == 0xED ? 0x9F : c[0] == 0xF4 ? 0x8F : 0xBF;
    for (size_t i = 1; i < length; i++) {
        if (c[i] < (i == 1 ? lowest : 0x80) || c[i] > (i == 1 ? highest : 0xBF)) {
            return 0;
        }
    }
    return length;
}

json_t *json_text(const char *bytes) {
    static const char replacement[] = {'\xEF', '\xBF', '\xBD'};
    char *clean = bytes ? malloc(sizeof replacement * strlen(bytes) + 1) : NULL;
    if (!clean) {
        return json_null();
    }
    size_t used = 0;
    while (*bytes) {
        const size_t length = character_length((const unsigned char *)bytes);
        memcpy(clean + used, length ? bytes : replacement, length ? length : sizeof replacement);
        used += length ? length : sizeof replacement;
        bytes += length ? length : 1;
    }
    json_t *string = json_stringn(clean, used);
    free(clean);
    return string;
}

__attribute__((format(printf, 1, 0))) static json_t *format_text(const char *format,
                                                                 va_list arguments) {
    char *text = NULL;
    if (vasprintf(&text, format, arguments) < 0) {
        return json_string("");
    }
    json_t *string = json_text(text);
    free(text);
    return string;
}

json_t *json_textf(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    json_t *string = format_text(format, arguments);
    va_end(arguments);
    return string;
}

json_t *make_finding(const char *id, answer which, json_t *details, const char *text) {
    json_t *finding = json_pack("{so ss so}", "id", json_text(id), "answer", answer_name(which),
                                "text", json_text(text));
    if (details) {
        json_object_set_new(finding, "details", details);
    }
    return finding;
}

void report_finding(const char *id, answer which, json_t *details, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    json_t *text = format_text(format, arguments);
    va_end(arguments);
    child_send(make_finding(id, which, details, json_string_value(text)));
    json_decref(text);
}

const char *string_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

void print_plainly(FILE *to, const char *text, size_t length) {
    const unsigned char *c = (const unsigned char *)text;
    for (size_t i = 0; i < length; i++) {
        const int wide_control = c[i] == 0xC2 && i + 1 < length && c[i + 1] < 0xA0;
        (void)fputc(wide_control || c[i] < ' ' || c[i] == 0x7F ? '?' : c[i], to);
        i += (size_t)wide_control;
    }
}
