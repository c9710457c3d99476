#!/bin/sh
# Takes the command's place in a wheel that was built without it.
echo "anywarp: this package was built without its command, which needs Jansson. Install" \
    "libjansson-dev (or jansson-devel), then install anywarp again with pip's" \
    "--force-reinstall --no-deps --no-cache-dir" >&2
exit 1
