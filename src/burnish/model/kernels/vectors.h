/* What the CPU kernels share. The compiler maps these vectors to the processor's own. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define BLOCK 6 /* rows of a product at a time: 6 x 2 sums, 2 inputs and a weight fill AVX2's registers */

typedef float Vector __attribute__((vector_size(32), aligned(4)));

/* To within a rounding. Unlike libm's, it vectorises. */
INLINE float exponential(float x) {
    x = x < -87.f ? -87.f : x > 88.f ? 88.f : x;
    float power = rintf(x * 1.44269504f), r = x - power * 0.693359375f + power * 2.12194440e-4f, scale;
    int32_t bits = ((int32_t)power + 127) << 23;
    memcpy(&scale, &bits, sizeof scale);
    float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    return scale * (1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * tail))));
}
