#!/bin/sh
# Builds and installs anywarp as a BI-V100's owner would, against a stand-in for the CoreX SDK, and
# runs it on the simulated card. It uses the `cmake` on the PATH, and CC.
# Usage: build.sh SOURCE SIMULATED_SDK CXX
set -eu
export SIM_SOURCE="$1" SIM_SDK="$2" SIM_CXX="$3"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() {
    echo "$*" >&2
    exit 1
}

mkdir -p sdk/bin sdk/lib64 sdk/include
cp "$SIM_SOURCE/tests/sim/corex_sdk/clang++" sdk/bin
printf '#!/bin/sh\necho "Cuda compilation tools, release 10.2, V10.2.89"\n' >sdk/bin/nvcc
chmod +x sdk/bin/nvcc
cp "$SIM_SOURCE/tests/sim/cudart/cuda_runtime.h" sdk/include
ln -s "$SIM_SDK"/libcuda* sdk/lib64
unset LD_LIBRARY_PATH # where a real SDK may be
export ANYWARP_SDK="$work/sdk" ANYWARP_SIM_LANES=64 ANYWARP_TUNING=none PATH="$work/sdk/bin:$PATH"

# configure FLAW FLAGS: with a compiler that has this flaw, the kernels get these optional flags.
configure() {
    export SIM_CLANG_FLAW="$1"
    # shellcheck disable=SC2086 # a list of options
    cmake -S "$SIM_SOURCE" -B build -DANYWARP_TESTS=OFF -DANYWARP_WERROR=ON \
        -DANYWARP_REQUIRE_GPU=ON ${CMAKE_FLAGS:-} 2>log || fail "cmake failed: $(cat log)"
    grep -rqF -e "sdk/include $2-I" build --include=build.make --include=build.ninja ||
        fail "with the flaw '$1', the flags are not '$2': $(cat log)"
    [ -z "$1" ] || grep -q "may be slower" log || fail "the flaw '$1' is not reported"
}
configure "" "-mllvm -inline-threshold=100000 "
configure bf16 "-mllvm -inline-threshold=100000 -DAW_NO_BF16_MAD "
configure matrix "-mllvm -inline-threshold=100000 -DAW_NO_MATRIX_MAD "
configure inlining ""
cmake --build build --parallel "$(getconf _NPROCESSORS_ONLN)" >/dev/null
cmake --install build --prefix first >/dev/null
mv first prefix

# runs LAUNCHER COMMAND...: the command succeeds on the card, through that launcher.
runs() {
    launcher=$1
    shift
    ANYWARP_LOG=1 "$@" >output 2>log || fail "$1 failed: $(cat output log)"
    grep -q "Iluvatar BI-V100" output || fail "$1 ran on another device: $(cat output)"
    grep -q "launching through .*/$launcher/libanywarp_corex.so" log ||
        fail "$1 took another launcher: $(cat log)"
}
product="bench gemm --device gpu --no-vendor --shape 1,16,1024 --replays 1"
libdir=$(echo prefix/lib*)
# shellcheck disable=SC2086 # a list of words
runs build build/anywarp $product
# shellcheck disable=SC2086
runs "prefix/bin/../lib.*" prefix/bin/anywarp $product
runs build build/anywarp probe --no-compile --no-python
grep -q "absent *kernel.double *the compiler" output || fail "double is not left out: $(cat output)"
grep -q "failed *kernel.syncwarp" output || fail "__syncwarp is not tried: $(cat output)"
"${CC:-cc}" -Iprefix/include "$SIM_SOURCE/examples/moe.c" -L"$libdir" -lanywarp -o moe
runs "$libdir" env LD_LIBRARY_PATH="$libdir" ./moe
grep -qxF "y[1] = -0.474 3.705" output || fail "the example is wrong: $(cat output)"

mv "$libdir"/libanywarp_corex.so .
if LD_LIBRARY_PATH=. prefix/bin/anywarp bench --device gpu 2>log; then
    fail "the launcher was taken from the working directory"
fi
grep -q "has no GPU kernels" log || fail "a missing launcher is not explained: $(cat log)"
