/* Runs 13 tokens and then two more through a fixed small layer, and prints their states. */
#include <stdio.h>
#include <stdlib.h>

#include "decode.c"

enum { WIDE = 2 * SHARED * DIM, INNER = 53, PAGES = 128, KNOWN = 70 };

static float *numbers(int count, float centre) {
    static uint32_t seed = 1;
    float *values = malloc(count * sizeof(float));
    for (int i = 0; i < count; i++) values[i] = centre + ((seed = seed * 1664525 + 1013904223) >> 8) / 33554432.f - 0.25f;
    return values;
}

static Linear linear(int outputs, int inputs) {
    Linear layer = {numbers(outputs * inputs, 0), 0, outputs, inputs};
    layer.bias = numbers(outputs, 0);
    return layer;
}

int main(void) {
    Layer layer = {.capacity = PAGES, .window = 75, .scale = 0.3};
    layer.attention_norm = layer.mlp_norm = layer.query_norm = layer.key_norm = (Norm){numbers(WIDE, 1), 1e-5};
    layer.query = layer.output = linear(WIDE, WIDE);
    layer.key = linear(2 * DIM, WIDE), layer.value = linear(2 * DIM, WIDE);
    layer.gate = layer.up = linear(INNER, WIDE), layer.down = linear(WIDE, INNER);
    layer.keys = numbers(2 * PAGES * DIM, 0), layer.values = numbers(2 * PAGES * DIM, 0);
    int64_t positions[LANES], starts[LANES] = {0}, pages[PAGES];
    for (int i = 0; i < PAGES; i++) pages[i] = i * 37 % PAGES;
    Step step = {.threads = 2, .positions = positions, .starts = starts, .pages = pages};
    step.cos = numbers(LANES * DIM, 0.7), step.sin = numbers(LANES * DIM, 0.3);
    float **buffers[] = {&step.states, &step.normed, &step.mixed, &step.inner, &step.query, &step.key, &step.value};
    for (int i = 0; i < 7; i++) *buffers[i] = numbers(LANES * (WIDE + INNER), 0);
    for (int pass = 0; pass < 2; pass++) {
        step.rows = pass ? 2 : 13;
        for (int row = 0; row < step.rows; row++) positions[row] = KNOWN + 13 * pass + row;
        decode(&layer, 1, &step, 1);
        printf(pass ? "decode" : "prefill");
        for (int i = 0; i < WIDE * LANES; i++)
            if (i % LANES < step.rows) printf(" %.7g", step.states[i]);
        printf("\n");
    }
}
