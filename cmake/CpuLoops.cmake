# Each file of src/cpu/loops is compiled for its own instruction set, and called only where the
# processor has it. One whose flags the compiler lacks comes out empty, and its rows refuse.

include(CheckCCompilerFlag)

function(anywarp_loops name)
    list(GET ARGN -1 newest_flag)
    check_c_compiler_flag(${newest_flag} COMPILER_HAS_${name})
    if(COMPILER_HAS_${name})
        set_source_files_properties(src/cpu/loops/${name}.c PROPERTIES COMPILE_OPTIONS "${ARGN}")
    else()
        message(STATUS "anywarp: left out the ${name} loops, because the compiler lacks them")
    endif()
endfunction()

# The fuzzers are for the readers of files, and make do with the plain loops.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$" AND NOT ANYWARP_FUZZ)
    set(avx2 -mfma -mf16c -mavx2)
    set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw)
    anywarp_loops(avx2 ${avx2})
    anywarp_loops(avx512 -mtune=icelake-server ${avx512}) # gcc otherwise spills in `dots`
    anywarp_loops(avx512_bf16 ${avx512} -mavx512bf16)
endif()

# ThreadSanitizer would add minutes to the tests in these loops. It still sees the pool, the tasks
# and the tokens' sums, but not the rows that the loops read and store, or that the formats decode.
if(ANYWARP_SANITIZE MATCHES thread)
    file(GLOB loops src/cpu/loops/*.c src/core/formats.c)
    set_property(SOURCE ${loops} APPEND PROPERTY COMPILE_OPTIONS
                 -fno-sanitize=thread -UAW_SANITIZED -O2)
endif()

# A sanitized build is tested where it is made, so loops that cannot run there need only compile.
if(ANYWARP_SANITIZE AND avx512)
    include(CheckCSourceRuns)
    check_c_source_runs("int main(void) { return !__builtin_cpu_supports(\"avx512f\"); }"
                        HOST_HAS_AVX512)
    if(NOT HOST_HAS_AVX512)
        set_property(SOURCE src/cpu/loops/avx512.c src/cpu/loops/avx512_bf16.c APPEND PROPERTY
                     COMPILE_OPTIONS -fno-sanitize=all -O0)
    endif()
endif()
