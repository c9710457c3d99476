# Turns the preprocessed header into a C program that prints one line for each fact of its ABI.
# A declaration of a kind that it does not know is an error.

function trimmed(text) {
    gsub(/[ \t\n]+/, " ", text)
    gsub(/^ | $/, "", text)
    return text
}

function fact(format, values) { print "printf(\"" format "\\n\"" values ");" }

function not_understood(text) {
    print "facts.awk does not understand: " text >"/dev/stderr"
    exit 1
}

function describe_function(text, opening, count, parameters, i, types) {
    opening = index(text, "(")
    count = split(substr(text, opening + 1, length(text) - opening - 1), parameters, /, /)
    for (i = 1; i <= count; i++) {
        if (parameters[i] != "void") sub(/ ?[a-z0-9_]+$/, "", parameters[i])
        types = types (i > 1 ? ", " : "") parameters[i]
    }
    fact("function " substr(text, 1, opening) types ")")
}

function describe_enum(text, words, count, values, i, name) {
    split(text, words, / /)
    fact("enum " words[3] " has %zu bytes", ", sizeof(" words[3] ")")
    gsub(/^[^{]*\{|\}.*/, "", text)
    count = split(text, values, /,/)
    for (i = 1; i <= count; i++) {
        if (match(values[i], /[A-Za-z0-9_]+/)) {
            name = substr(values[i], RSTART, RLENGTH)
            fact("enum " words[3] " has " name " = %d", ", " name)
        }
    }
}

# Such as "const float *alpha, *beta".
function describe_fields(text, type, count, fields, i, name, member) {
    if (text ~ /[(){:]/ || !match(text, /^(const )?[a-z0-9_]+ /)) not_understood(text)
    type = substr(text, 1, RLENGTH - 1)
    count = split(substr(text, RLENGTH + 1), fields, /, /)
    for (i = 1; i <= count; i++) {
        if (fields[i] !~ /^\**[a-z0-9_]+(\[[0-9]+\])*$/) not_understood(text)
        match(fields[i], /[a-z0-9_]+/)
        name = substr(fields[i], RSTART, RLENGTH)
        member = "sizeof(((" struct " *)0)->" name ")"
        fact("struct " struct " has " type " " fields[i] " at %zu",
             ", offsetof(" struct ", " name ")")
        if (!sum) grows = name == "struct_size"
        sum = sum " + " member
    }
}

# Without padding, a new field must move an old one or lie beyond the old size.
function close_struct() {
    print "_Static_assert(sizeof(" struct ") == 0" sum ", \"" struct " has padding\");"
    if (!grows) fact("struct " struct " has %zu bytes", ", sizeof(" struct ")")
    struct = sum = ""
}

BEGIN {
    RS = ";"
    print "#include <anywarp.h>\n#include <stdio.h>\nint main(void) {"
}

{ text = trimmed($0) }

text == "" { next }
text ~ /^typedef struct [a-z0-9_]+ \{/ {
    struct = $3
    sub(/^[^{]*\{ /, "", text)
}
struct && text == "} " struct { close_struct(); next }
struct { describe_fields(text); next }
text ~ /^typedef enum [a-z0-9_]+ \{/ { describe_enum(text); next }
text ~ /^typedef [^{]*$/ { fact(text); next }
sub(/^__attribute__\(\(visibility\("default"\)\)\) /, "", text) && text ~ /^[^()]*\([^()]*\)$/ {
    describe_function(text)
    next
}
{ not_understood(text) }

END { print "return 0;\n}" }
