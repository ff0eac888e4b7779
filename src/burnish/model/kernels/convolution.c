/* A depthwise causal convolution over a tree. windows[token][tap] is the row of `input` that each tap reads. */
#include "convolution.h"

#define SPAN 256 /* channels at a time */

/* Before the activation. `weight` is [taps][channels]. */
INLINE void add_taps(int64_t channels, int64_t taps, int64_t count, const int64_t *window, const float *input,
                     const float *weight, const float *bias, float *sums) {
    memcpy(sums, bias, count * sizeof(float));
    for (int64_t j = 0; j < taps; j++)
#pragma omp simd
        for (int64_t c = 0; c < count; c++) sums[c] += weight[j * channels + c] * input[window[j] * channels + c];
}

void convolve(int64_t threads, int64_t tokens, int64_t channels, int64_t taps, int64_t activates,
              const int64_t *windows, const float *input, const float *weight, const float *bias, float *output) {
#pragma omp parallel for num_threads(threads)
    for (int64_t t = 0; t < tokens; t++) {
        float *sums = output + t * channels;
        add_taps(channels, taps, channels, windows + t * taps, input, weight, bias, sums);
        if (!activates) continue;
#pragma omp simd
        for (int64_t c = 0; c < channels; c++) sums[c] = silu(sums[c]);
    }
}

/* Adds to the gradients. Threads divide the channels, since many tokens may read one row. */
void convolve_backward(int64_t threads, int64_t tokens, int64_t channels, int64_t taps, int64_t activates,
                       const int64_t *windows, const float *input, const float *weight, const float *bias,
                       const float *grad, float *grad_input, float *grad_weight, float *grad_bias) {
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < channels; first += SPAN)
        for (int64_t t = 0; t < tokens; t++) {
            int64_t count = channels - first < SPAN ? channels - first : SPAN;
            const float *incoming = grad + t * channels + first;
            float sums[SPAN];
            if (activates) {
                add_taps(channels, taps, count, windows + t * taps, input + first, weight + first, bias + first, sums);
#pragma omp simd
                for (int64_t c = 0; c < count; c++) {
                    float open = 1 / (1 + exponential(-sums[c]));
                    sums[c] = incoming[c] * open * (1 + sums[c] * (1 - open));
                }
                incoming = sums;
            }
            for (int64_t c = 0; c < count; c++) grad_bias[first + c] += incoming[c];
            for (int64_t j = 0; j < taps; j++) {
                int64_t row = windows[t * taps + j] * channels + first, tap = j * channels + first;
#pragma omp simd
                for (int64_t c = 0; c < count; c++) {
                    grad_input[row + c] += incoming[c] * weight[tap + c];
                    grad_weight[tap + c] += incoming[c] * input[row + c];
                }
            }
        }
}

void convolve_step(int64_t threads, int64_t rows, int64_t channels, int64_t taps, int64_t activates,
                   const int64_t *slots, const float *input, const float *weight, const float *bias, float *pool,
                   float *output) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++)
        convolve_token(channels, taps, activates, input + row * channels, weight, bias,
                       pool + slots[row] * channels * taps, output + row * channels);
}
