/* A loop keeps its sums in registers only if its sizes are constants and it is laid out flat. */
#ifndef AW_CPU_LOOPS_FLAT_H
#define AW_CPU_LOOPS_FLAT_H

#define INSTANCE static inline __attribute__((always_inline))
#if defined(AW_SANITIZED) /* which would take minutes to compile */
#define UNROLLED
#elif defined(__clang__) /* which would unroll 32 times before it knew the count */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

#endif
