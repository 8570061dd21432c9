/* The kernel for every x86-64 or AArch64 processor. kernel_vectors.h says what each macro does. */
#if defined(__x86_64__)
#include <immintrin.h>
#define SET_NAME "sse2"
#define LARGER _mm_max_ps
#define ROOTS _mm_sqrt_ps
#define ADD_DOTS(sum, a, b) (sum + (Ints)_mm_madd_epi16((__m128i)(a), (__m128i)(b)))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define SET_NAME "neon"
#define LARGER(a, b) (Floats) vmaxnmq_f32((float32x4_t)(a), (float32x4_t)(b))
#define ROOTS(a) (Floats) vsqrtq_f32((float32x4_t)(a))
#define ADD_DOTS(sum, a, b)                                                                        \
    (sum + (Ints)vpaddq_s32(vmull_s16(vget_low_s16((int16x8_t)(a)), vget_low_s16((int16x8_t)(b))), \
                            vmull_high_s16((int16x8_t)(a), (int16x8_t)(b))))
#else
#error "the kernel is for x86-64 and AArch64; elsewhere the numpy backend does the work"
#endif

#define SET baseline
#define LANES 4
#define TARGET
#include "kernel_loops.h"
