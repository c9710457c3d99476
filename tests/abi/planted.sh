#!/bin/sh
# check.sh refuses each kind of break, even when told to refresh, and lets the header grow.
set -eu
here=$(dirname "$0")
header=$here/../../include/anywarp.h
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fail() {
    echo "$*" >&2
    cat "$work/log" >&2
    exit 1
}

refresh_after() {
    sed "$1" "$header" >"$work/anywarp.h"
    cp "$here/baseline.txt" "$work"
    "$here/check.sh" --refresh "$work" "$work/baseline.txt" >"$work/log" 2>&1
}

# breaks EDIT WORDS: the complaint has these words.
breaks() {
    ! refresh_after "$1" || fail "passed: $1"
    grep -qF "$2" "$work/log" || fail "the complaint about $1 lacks '$2'"
    cmp "$here/baseline.txt" "$work/baseline.txt"
}

# grows EDIT WORDS: the new baseline has these words.
grows() {
    refresh_after "$1" || fail "refused: $1"
    grep -qF "$2" "$work/baseline.txt" || fail "after $1 the baseline lacks '$2'"
}

breaks '/^AW_API.* aw_free(/d' 'aw_free('
breaks '/ aw_malloc(/s/int64_t bytes/int32_t bytes/' 'aw_malloc('
breaks 's/^AW_API int64_t aw_int4_bytes/AW_API int aw_int4_bytes/' 'aw_int4_bytes('
breaks 's/aw_array a, b, c;/aw_array b, a, c;/' 'aw_gemm_desc has aw_array a at'
breaks 's/int64_t top_k;/double top_k;/' 'int64_t top_k'
breaks 's/^} aw_array;/int64_t more; &/' 'aw_array has 40 bytes'
breaks 's/^} aw_tensor;/int64_t more; &/' 'aw_tensor has 72 bytes'
breaks 's/^} aw_route_desc;/int32_t more; &/' 'aw_route_desc has padding'
breaks 's/AW_BF16 = 3/AW_BF16 = 30/' 'AW_BF16 = 3'
breaks 's/^typedef void \*aw_stream;/typedef int aw_stream;/' 'aw_stream'
breaks 's/^} aw_route_desc;/& extern int aw_count;/' 'does not understand'

grows 's/^} aw_route_desc;/int64_t more; &/' 'aw_route_desc has int64_t more at'
grows 's/AW_RELU = 1,/& AW_MORE = 99,/' 'AW_MORE = 99'
grows 's/^} aw_route_desc;/& AW_API void aw_more(int64_t count);/' 'void aw_more(int64_t)'
grows '/ aw_malloc(/s/bytes/size/' 'aw_malloc(aw_context *, int64_t, void **)'
