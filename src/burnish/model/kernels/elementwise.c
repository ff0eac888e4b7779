/* RMS norms, SiLU gates and rotations, each in one pass over memory. */
#include "vectors.h"

#define WORTH_THREADS 16384 /* numbers */

INLINE float inverse_size(const float *row, int64_t width, double epsilon) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t k = 0; k < width; k++) sum += row[k] * row[k];
    return 1 / sqrtf(sum / width + (float)epsilon);
}

void norm(int64_t threads, int64_t rows, int64_t width, double epsilon, const float *input, const float *gain,
          float *output) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t at = 0; at < rows * width; at += width) {
        float scale = inverse_size(input + at, width, epsilon);
#pragma omp simd
        for (int64_t k = 0; k < width; k++) output[at + k] = input[at + k] * scale * gain[k];
    }
}

/* Each thread's share of the rows adds to a row of `grad_gains` of its own. */
void norm_backward(int64_t threads, int64_t rows, int64_t width, double epsilon, const float *input, const float *gain,
                   const float *grad, float *grad_input, float *grad_gains) {
    int64_t share = rows / threads + 1;
#pragma omp parallel for schedule(static, share) num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t at = 0; at < rows * width; at += width) {
        float scale = inverse_size(input + at, width, epsilon), along = 0;
        float *grad_gain = grad_gains + at / width / share * width;
#pragma omp simd reduction(+ : along)
        for (int64_t k = 0; k < width; k++) along += grad[at + k] * gain[k] * input[at + k];
        along *= scale / width;
#pragma omp simd
        for (int64_t k = 0; k < width; k++) {
            float unit = input[at + k] * scale;
            grad_gain[k] += grad[at + k] * unit;
            grad_input[at + k] = (grad[at + k] * gain[k] - unit * along) * scale;
        }
    }
}

void gate(int64_t threads, int64_t size, const float *gate, const float *up, float *output) {
#pragma omp parallel for simd num_threads(threads) if (parallel : size > WORTH_THREADS)
    for (int64_t i = 0; i < size; i++) output[i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
}

void gate_backward(int64_t threads, int64_t size, const float *gate, const float *up, const float *grad,
                   float *grad_gate, float *grad_up) {
#pragma omp parallel for simd num_threads(threads) if (parallel : size > WORTH_THREADS)
    for (int64_t i = 0; i < size; i++) {
        float open = 1 / (1 + exponential(-gate[i]));
        grad_up[i] = grad[i] * gate[i] * open;
        grad_gate[i] = grad[i] * up[i] * open * (1 + gate[i] * (1 - open));
    }
}

/* Rotary embedding of [tokens][heads][dim]. A `direction` of -1 turns back, which is the backward pass. */
void rotate(int64_t threads, int64_t tokens, int64_t heads, int64_t dim, int64_t direction, const float *input,
            const float *cos, const float *sin, float *output) {
#pragma omp parallel for num_threads(threads) if (tokens * heads * dim > WORTH_THREADS)
    for (int64_t head = 0; head < tokens * heads; head++) {
        int64_t first = head * dim, second = first + dim / 2, angle = head / heads * dim;
#pragma omp simd
        for (int64_t d = 0; d < dim / 2; d++) {
            float along = cos[angle + d], across = sin[angle + d] * (float)direction;
            output[first + d] = input[first + d] * along - input[second + d] * across;
            output[second + d] = input[second + d] * along + input[first + d] * across;
        }
    }
}
