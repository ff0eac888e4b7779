/* One decode step of a Llama-shaped model on a CPU. compiled.py builds it, with the head's size as DIM.
 *
 * A product on a few rows is bound by reading the weights. Libraries read and then compute; this reads the next
 * weights while it computes on these, and takes them as the trainer has them, so nothing is packed or copied.
 * Activations are held in tiles, as [tile][feature][LANES], where a vector covers one feature of several rows.
 */
#include "vectors.h"

#define LANES 16

typedef struct { const float *weight, *bias; int64_t outputs, inputs; } Linear;
typedef struct { const float *gain; double epsilon; } Norm;
typedef struct {
    Norm attention_norm, mlp_norm, query_norm, key_norm;
    Linear query, key, value, output, gate, up, down;
    const float *prompt_keys, *prompt_values; /* [key heads][prompt tokens][DIM] */
    float *keys, *values;                     /* [rows][key heads][new tokens][DIM] */
    int64_t window;
    double scale;
} Layer;
typedef struct {
    int64_t rows, prompt_tokens, new_tokens, longest_path;
    const int64_t *slots, *positions, *paths; /* paths: [rows][longest_path], where each row's prompt is */
    const float *cos, *sin;                   /* [rows][DIM] */
    float *states, *normed, *mixed, *inner;   /* in tiles */
    float *query, *key, *value;               /* [rows][features] */
} Step;
typedef enum { TO_ROWS, ADD, SILU, MULTIPLY } Ending;

INLINE void multiply_block(const Linear *linear, int64_t first, const Vector *tile, int halves, Vector *result) {
    const float *weights[BLOCK], *next = linear->weight + (first + BLOCK) * linear->inputs;
    Vector sums[BLOCK][2] = {0};
    for (int n = 0; n < BLOCK; n++)
        weights[n] = linear->weight + (first + n < linear->outputs ? first + n : first) * linear->inputs;
#pragma GCC unroll 2
    for (int64_t k = 0; k < linear->inputs; k++) {
        __builtin_prefetch(next + k * BLOCK, 0, 2);
        for (int n = 0; n < BLOCK; n++)
            for (int half = 0; half < halves; half++) sums[n][half] += weights[n][k] * tile[2 * k + half];
    }
    for (int n = 0; n < BLOCK; n++)
        for (int half = 0; half < 2; half++) result[2 * n + half] = sums[n][half];
}

static void product(const Linear *linear, const float *input, float *output, int64_t rows, Ending ending) {
#pragma omp for schedule(guided, 2)
    for (int64_t first = 0; first < linear->outputs; first += BLOCK)
        for (int64_t row = 0; row < rows; row += LANES) {
            Vector result[2 * BLOCK];
            const Vector *tile = (const Vector *)(input + row * linear->inputs);
            if (rows - row > LANES / 2) multiply_block(linear, first, tile, 2, result);
            else multiply_block(linear, first, tile, 1, result);
            for (int64_t n = first; n < first + BLOCK && n < linear->outputs; n++) {
                const float *sums = (const float *)result + (n - first) * LANES;
                float bias = linear->bias ? linear->bias[n] : 0, *target = output + row * linear->outputs + n * LANES;
                if (ending == TO_ROWS) {
                    for (int64_t i = 0; i < LANES && row + i < rows; i++)
                        output[(row + i) * linear->outputs + n] = sums[i] + bias;
                    continue;
                }
#pragma omp simd
                for (int i = 0; i < LANES; i++) {
                    float x = sums[i] + bias;
                    target[i] = ending == ADD ? target[i] + x : ending == SILU ? x / (1 + exponential(-x)) : target[i] * x;
                }
            }
        }
}

static void normalize(const Norm *norm, const Step *step, int64_t width) {
#pragma omp for
    for (int64_t row = 0; row < step->rows; row += LANES) {
        const float *input = step->states + row * width;
        float *output = step->normed + row * width, scale[LANES] = {0};
        for (int64_t k = 0; k < width; k++)
#pragma omp simd
            for (int i = 0; i < LANES; i++) scale[i] += input[k * LANES + i] * input[k * LANES + i];
        for (int i = 0; i < LANES; i++) scale[i] = 1 / sqrtf(scale[i] / width + (float)norm->epsilon);
        for (int64_t k = 0; k < width; k++)
#pragma omp simd
            for (int i = 0; i < LANES; i++) output[k * LANES + i] = input[k * LANES + i] * scale[i] * norm->gain[k];
    }
}

INLINE float dot(const float *left, const float *right) {
    Vector sums = {0};
    for (int d = 0; d < DIM; d += 8) sums += *(const Vector *)(left + d) * *(const Vector *)(right + d);
    sums += __builtin_shuffle(sums, (int32_t __attribute__((vector_size(32)))){4, 5, 6, 7, 0, 1, 2, 3});
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

/* One head's norm, where the model has one, and its rotation. */
static void rotate(const Norm *norm, float *head, const float *cos, const float *sin, float *output) {
    float scale = norm->gain ? 1 / sqrtf(dot(head, head) / DIM + (float)norm->epsilon) : 1;
    for (int d = 0; norm->gain && d < DIM; d++) head[d] *= scale * norm->gain[d];
    for (int d = 0; d < DIM / 2; d++) {
        output[d] = head[d] * cos[d] - head[d + DIM / 2] * sin[d];
        output[d + DIM / 2] = head[d + DIM / 2] * cos[d] + head[d] * sin[d];
    }
}

/* One row's queries that share one key head. */
static void attend(const Layer *layer, const Step *step, int64_t row, int64_t key_head) {
    int64_t heads = layer->query.outputs / DIM, key_heads = layer->key.outputs / DIM, own = row * key_heads + key_head;
    int64_t end = step->positions[row] + 1, prompt = step->positions[row] - step->slots[row];
    int64_t start = layer->window && end > layer->window ? end - layer->window : 0;
    const int64_t *path = step->paths + row * step->longest_path;
    const float *cos = step->cos + row * DIM, *sin = step->sin + row * DIM;
    const float *prompt_keys = layer->prompt_keys + key_head * step->prompt_tokens * DIM;
    const float *prompt_values = layer->prompt_values + key_head * step->prompt_tokens * DIM;
    float *keys = layer->keys + own * step->new_tokens * DIM, *values = layer->values + own * step->new_tokens * DIM;
    rotate(&layer->key_norm, step->key + own * DIM, cos, sin, keys + step->slots[row] * DIM);
    memcpy(values + step->slots[row] * DIM, step->value + own * DIM, DIM * sizeof(float));

    for (int64_t head = key_head * heads / key_heads; head < (key_head + 1) * heads / key_heads; head++) {
        enum { CHUNK = 256 }; /* positions whose scores are held at once */
        float query[DIM], scores[CHUNK], top = -INFINITY, total = 0;
        Vector mixed[DIM / 8] = {0};
        rotate(&layer->query_norm, step->query + (row * heads + head) * DIM, cos, sin, query);
        for (int64_t from = start; from < end; from += CHUNK) {
            int64_t count = end - from < CHUNK ? end - from : CHUNK;
            float before = top;
            for (int64_t i = 0, at = from; i < count; i++, at++) {
                const float *key = at < prompt ? prompt_keys + path[at] * DIM : keys + (at - prompt) * DIM;
                scores[i] = dot(query, key) * (float)layer->scale;
                top = scores[i] > top ? scores[i] : top;
            }
            float shrink = expf(before - top);
            total *= shrink;
            for (int d = 0; d < DIM / 8; d++) mixed[d] *= shrink;
#pragma omp simd reduction(+ : total)
            for (int64_t i = 0; i < count; i++) total += scores[i] = exponential(scores[i] - top);
            for (int64_t i = 0, at = from; i < count; i++, at++) {
                const float *value = at < prompt ? prompt_values + path[at] * DIM : values + (at - prompt) * DIM;
                for (int d = 0; d < DIM / 8; d++) mixed[d] += scores[i] * ((const Vector *)value)[d];
            }
        }
        float *output = step->mixed + ((row / LANES * heads + head) * DIM) * LANES + row % LANES;
        for (int d = 0; d < DIM / 8; d++)
            for (int i = 0; i < 8; i++) output[(8 * d + i) * LANES] = mixed[d][i] / total;
    }
}

void decode(const Layer *layers, int count, const Step *step, int threads) {
#pragma omp parallel num_threads(threads)
    for (const Layer *layer = layers; layer < layers + count; layer++) {
        int64_t rows = step->rows, width = layer->query.inputs, key_heads = layer->key.outputs / DIM;
        normalize(&layer->attention_norm, step, width);
        product(&layer->query, step->normed, step->query, rows, TO_ROWS);
        product(&layer->key, step->normed, step->key, rows, TO_ROWS);
        product(&layer->value, step->normed, step->value, rows, TO_ROWS);
#pragma omp for schedule(guided)
        for (int64_t task = 0; task < rows * key_heads; task++) attend(layer, step, task % rows, task / rows);
        product(&layer->output, step->mixed, step->states, rows, ADD);
        normalize(&layer->mlp_norm, step, width);
        product(&layer->gate, step->normed, step->inner, rows, SILU);
        product(&layer->up, step->normed, step->inner, rows, MULTIPLY);
        product(&layer->down, step->inner, step->states, rows, ADD);
    }
}

void project(const Linear *linear, const float *input, float *output, int rows, int threads) {
#pragma omp parallel num_threads(threads)
    product(linear, input, output, rows, TO_ROWS);
}
