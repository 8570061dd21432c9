/* The kernel for x86-64 processors with AVX2. kernel_vectors.h says what each macro does. */
#ifdef __x86_64__
#include <immintrin.h>

#define SET avx2
#define SET_NAME "avx2"
#define LANES 8
#define TARGET __attribute__((target("avx2,fma,f16c,bmi,popcnt")))
#define LARGER _mm256_max_ps
#define ROOTS _mm256_sqrt_ps
#define ADD_DOTS(sum, a, b) (sum + (Ints)_mm256_madd_epi16((__m256i)(a), (__m256i)(b)))
/* As a float, a broadcast is a plain load. As an integer it takes an arithmetic unit on AMD's Zen. */
#define SPREAD(pointer) _mm256_broadcast_ss((const float *)(pointer))
#define FROM_HALVES(pointer) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(pointer)))
#include "kernel_loops.h"
#endif
