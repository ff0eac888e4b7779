/* A depthwise causal convolution's step, on a state laid out as in Transformers' cache. */
#pragma once
#include "vectors.h"

INLINE float silu(float x) { return x / (1 + exponential(-x)); }

INLINE void shift_in(int64_t channels, int64_t taps, const float *restrict input, const float *restrict weight,
                     float *restrict history, float *restrict output) {
    for (int64_t c = 0; c < channels; c++) {
        float sum = 0;
        for (int64_t j = 0; j < taps; j++) {
            float value = j + 1 < taps ? history[c * taps + j + 1] : input[c];
            history[c * taps + j] = value;
            sum += value * weight[c * taps + j];
        }
        output[c] = sum;
    }
}

/* `weight` and `history` are [channels][taps]. `bias` may be null. */
static void convolve_token(int64_t channels, int64_t taps, int64_t activates, const float *input, const float *weight,
                           const float *bias, float *history, float *output) {
    if (taps == 4) shift_in(channels, 4, input, weight, history, output); /* a known number of taps vectorises */
    else shift_in(channels, taps, input, weight, history, output);
    for (int64_t c = 0; bias && c < channels; c++) output[c] += bias[c];
    if (!activates) return;
#pragma omp simd
    for (int64_t c = 0; c < channels; c++) output[c] = silu(output[c]);
}
