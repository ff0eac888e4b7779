/* A Llama-shaped model's layers on the KV cache, on a CPU. compiled.py builds it, and sets DIM and SHARED.
 *
 * A row is a token with its position and its table of pages, so one pass serves decoding and prefilling alike.
 */
#include "pages.h"
#include "products.h"

#ifndef ROTATED
#define ROTATED DIM /* the first dimensions of a head, which rotary embedding turns */
#endif
#ifndef GATED
#define GATED 0 /* whether each query is followed by a sigmoid gate for its head's output */
#endif
#define QUERY ((1 + GATED) * DIM)

typedef struct {
    Norm attention_norm, mlp_norm, query_norm, key_norm;
    Linear query, key, value, output, gate, up, down;
    float *keys, *values; /* [key heads][capacity][DIM] */
    int64_t capacity, window;
    double scale;
} Layer;
typedef struct {
    int64_t rows, threads;
    const int64_t *positions, *starts, *pages; /* a row's table starts at pages[starts[row]] */
    const float *cos, *sin;                    /* [rows][ROTATED] */
    float *states, *normed, *mixed, *inner;    /* in tiles */
    float *query, *key, *value;                /* [rows][features] */
} Step;

/* One head's norm, where the model has one, and its rotation. */
static void rotate(const Norm *norm, float *head, const Step *step, int64_t row, float factor, float *output) {
    const float *cos = step->cos + row * ROTATED, *sin = step->sin + row * ROTATED;
    if (norm->gain) {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int d = 0; d < DIM; d++) squares += head[d] * head[d];
        float scale = 1 / sqrtf(squares / DIM + (float)norm->epsilon);
        for (int d = 0; d < DIM; d++) head[d] *= scale * norm->gain[d];
    }
#pragma omp simd
    for (int d = 0; d < ROTATED / 2; d++) {
        output[d] = factor * (head[d] * cos[d] - head[d + ROTATED / 2] * sin[d]);
        output[d + ROTATED / 2] = factor * (head[d + ROTATED / 2] * cos[d] + head[d] * sin[d]);
    }
    for (int d = ROTATED; d < DIM; d++) output[d] = factor * head[d];
}

static void store(const Layer *layer, const Step *step) {
    int64_t key_heads = layer->key.outputs / DIM;
    product(&layer->key, step->normed, step->key, step->rows, TO_ROWS);
    product(&layer->value, step->normed, step->value, step->rows, TO_ROWS);
#pragma omp for
    for (int64_t task = 0; task < step->rows * key_heads; task++) {
        int64_t row = task / key_heads, page = step->pages[step->starts[row] + step->positions[row]];
        int64_t place = (task % key_heads * layer->capacity + page) * DIM;
        rotate(&layer->key_norm, step->key + task * DIM, step, row, 1, layer->keys + place);
        memcpy(layer->values + place, step->value + task * DIM, DIM * sizeof(float));
    }
}

/* The queries of some neighbouring rows that have one key head. */
static void attend_together(const Layer *layer, const Step *step, int64_t first, int count, int64_t key_head) {
    int64_t heads = layer->output.inputs / DIM, earliest[NEIGHBOURS], offset = key_head * layer->capacity * DIM;
    const int64_t *tables[NEIGHBOURS], *positions = step->positions + first;
    Softmax rows[NEIGHBOURS] __attribute__((aligned(64)));
    for (int i = 0; i < count; i++) {
        float *queries = step->query + ((first + i) * heads + key_head * SHARED) * QUERY;
        tables[i] = step->pages + step->starts[first + i];
        earliest[i] = layer->window && positions[i] >= layer->window ? positions[i] + 1 - layer->window : 0;
        for (int q = 0; q < SHARED; q++)
            rotate(&layer->query_norm, queries + q * QUERY, step, first + i, layer->scale, (float *)rows[i].query[q]);
        for (int q = SHARED; q < QUERIES; q++) memset(rows[i].query[q], 0, DIM * sizeof(float));
    }
    attend_to_pages(rows, count, layer->keys + offset, layer->values + offset, tables, earliest, positions);
    for (int64_t i = 0, row = first; i < count; i++, row++)
        for (int q = 0; q < SHARED; q++) {
            float *output = step->mixed + (row / LANES * heads + key_head * SHARED + q) * DIM * LANES + row % LANES;
            float share = 1 / rows[i].total[q];
            float *mixed = (float *)rows[i].mixed[q];
            const float *gate = step->query + (row * heads + key_head * SHARED + q) * QUERY + DIM;
            for (int d = 0; GATED && d < DIM; d++) mixed[d] /= 1 + exponential(-gate[d]);
            for (int d = 0; d < DIM; d++) output[d * LANES] = mixed[d] * share;
        }
}

static void attend(const Layer *layer, const Step *step) {
    int64_t rows = step->rows, key_heads = layer->key.outputs / DIM, size = rows * key_heads / (2 * step->threads);
    size = size < 1 ? 1 : size > NEIGHBOURS ? NEIGHBOURS : size; /* fewer, where threads would have nothing to do */
    product(&layer->query, step->normed, step->query, rows, TO_ROWS);
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < (rows + size - 1) / size * key_heads; task++) {
        int64_t first = task / key_heads * size;
        attend_together(layer, step, first, rows - first < size ? rows - first : size, task % key_heads);
    }
    product(&layer->output, step->mixed, step->states, rows, ADD);
}

static void feed_forward(const Layer *layer, const Step *step) {
    normalize(&layer->mlp_norm, step->states, step->normed, step->rows, layer->gate.inputs);
    product(&layer->gate, step->normed, step->inner, step->rows, SILU);
    product(&layer->up, step->normed, step->inner, step->rows, MULTIPLY);
    product(&layer->down, step->inner, step->states, step->rows, ADD);
}

/* Unless `finish` is set, the last layer only stores its keys and values, and the states stay its input. */
void decode(const Layer *layers, int count, const Step *step, int finish) {
#pragma omp parallel num_threads(step->threads)
    for (const Layer *layer = layers; layer < layers + count; layer++) {
        normalize(&layer->attention_norm, step->states, step->normed, step->rows, layer->gate.inputs);
        store(layer, step);
        if (!finish && layer == layers + count - 1) break;
        attend(layer, step);
        feed_forward(layer, step);
    }
}

void project(const Linear *linear, const float *input, float *output, int rows, int threads) {
#pragma omp parallel num_threads(threads)
    product(linear, input, output, rows, TO_ROWS);
}
