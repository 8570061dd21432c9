/* The kernel for x86-64 processors with AVX-512 and VNNI. kernel_vectors.h says what each macro does. */
#ifdef __x86_64__
#include <immintrin.h>

#define SET avx512vnni
#define SET_NAME "avx512vnni"
#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,bmi,popcnt")))
#define LARGER _mm512_max_ps
#define ROOTS _mm512_sqrt_ps
#define ADD_DOTS(sum, a, b) _mm512_dpwssd_epi32((__m512i)(sum), (__m512i)(a), (__m512i)(b))
#define FROM_HALVES(pointer) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(pointer)))
#include "kernel_loops.h"
#endif
