/* Runs each kernel of the training pass on fixed inputs, and prints a line for each result: its name and its numbers. */
#include <stdio.h>
#include <stdlib.h>

#include "attention.c"
#include "convolution.c"
#include "delta_rule.c"
#include "elementwise.c"

/* The tree has a trunk of FORK tokens, and two branches of which the second starts at SECOND. */
enum { THREADS = 3, TOKENS = 150, FORK = 60, SECOND = 101, HEADS = 4, KEY_HEADS = 2, WIDE = 300, TAPS = 4 };

static float *numbers(int count, float centre, float spread) {
    static uint32_t seed = 1;
    float *values = malloc(count * sizeof(float));
    for (int i = 0; i < count; i++) values[i] = centre + spread * (((seed = seed * 1664525 + 1013904223) >> 8) / 8388608.f - 1);
    return values;
}

static float *noise(int count) { return numbers(count, 0, 1); }
static float *zeros(int count) { return calloc(count, sizeof(float)); }

static void show(const char *name, const float *values, int count) {
    printf("%s", name);
    for (int i = 0; i < count; i++) printf(" %.7g", values[i]);
    printf("\n");
}

static void run_attention(void) {
    enum { ROWS = TOKENS * HEADS, KEYS = TOKENS * KEY_HEADS };
    int64_t ends[TOKENS], positions[TOKENS], horizons[TOKENS];
    for (int t = 0; t < TOKENS; t++) {
        ends[t] = t >= FORK && t < SECOND ? SECOND : TOKENS;
        positions[t] = t < SECOND ? t : t - SECOND + FORK, horizons[t] = positions[t] + 90;
    }
    Attention a = {TOKENS, HEADS, KEY_HEADS, 0.9, ends, positions, horizons};
    a.query = noise(ROWS * DIM), a.key = noise(KEYS * DIM), a.value = noise(KEYS * VALUE_DIM), a.sinks = noise(HEADS);
    a.output = zeros(ROWS * VALUE_DIM), a.normalizer = zeros(ROWS);
    float *grad_query = zeros(ROWS * DIM), *grad_key = zeros(3 * KEYS * DIM), *grad_value = zeros(3 * KEYS * VALUE_DIM);
    attend(THREADS, &a);
    attend_backward(THREADS, &a, noise(ROWS * VALUE_DIM), grad_query, grad_key, grad_value, 3);
    show("attend", a.output, ROWS * VALUE_DIM), show("attend_backward.query", grad_query, ROWS * DIM);
    show("attend_backward.key", grad_key, 3 * KEYS * DIM), show("attend_backward.value", grad_value, 3 * KEYS * VALUE_DIM);
}

static void run_elementwise(void) {
    enum { SIZE = 57 * WIDE };
    float *input = noise(SIZE), *grad = noise(SIZE), *gain = noise(WIDE), *large = numbers(SIZE, 0, 100);
    float *first = zeros(SIZE), *second = zeros(SIZE), *grad_gains = zeros(THREADS * WIDE);
    norm(THREADS, 57, WIDE, 0.1, input, gain, first), show("norm", first, SIZE);
    norm_backward(THREADS, 57, WIDE, 0.1, input, gain, grad, first, grad_gains);
    for (int i = WIDE; i < THREADS * WIDE; i++) grad_gains[i % WIDE] += grad_gains[i];
    show("norm_backward.input", first, SIZE), show("norm_backward.gain", grad_gains, WIDE);
    gate(THREADS, SIZE, large, input, first), show("gate", first, SIZE);
    gate_backward(THREADS, SIZE, large, input, grad, first, second);
    show("gate_backward.gate", first, SIZE), show("gate_backward.up", second, SIZE);
    rotate(THREADS, 57, 10, 30, -1, input, grad, large, first), show("rotate", first, SIZE);
}

static void run_convolution(void) {
    enum { SIZE = 20 * WIDE };
    int64_t windows[20 * TAPS], slots[] = {2, 0};
    for (int i = 0; i < 20 * TAPS; i++) windows[i] = (i / TAPS + i % TAPS) % 20;
    float *input = noise(SIZE), *weight = noise(TAPS * WIDE), *bias = noise(WIDE), *pool = noise(3 * WIDE * TAPS);
    float *output = zeros(SIZE), *grad_input = zeros(SIZE), *grad_weight = zeros(TAPS * WIDE), *grad_bias = zeros(WIDE);
    convolve(THREADS, 20, WIDE, TAPS, 1, windows, input, weight, bias, output), show("convolve", output, SIZE);
    convolve_backward(THREADS, 20, WIDE, TAPS, 1, windows, input, weight, bias, output, grad_input, grad_weight, grad_bias);
    show("convolve_backward.input", grad_input, SIZE), show("convolve_backward.weight", grad_weight, TAPS * WIDE);
    show("convolve_backward.bias", grad_bias, WIDE);
    convolve_step(THREADS, 2, WIDE, TAPS, 1, slots, input, weight, bias, pool, output);
    show("convolve_step.output", output, 2 * WIDE), show("convolve_step.state", pool, 3 * WIDE * TAPS);
}

static void run_delta_rule(void) {
    enum { ROWS = TOKENS * HEADS };
    int64_t stops[] = {FORK, SECOND, TOKENS}, sources[] = {0, 1, 1}, after[] = {3, 2, 3}, slots[] = {3, 0, 2};
    Inputs in = {HEADS, KEY_HEADS, 3, 1, stops, sources, after};
    in.query = noise(ROWS * KEY_DIM), in.key = noise(ROWS * KEY_DIM), in.value = noise(ROWS * VALUE_DIM);
    in.log_decay = numbers(ROWS, -0.1, 0.1), in.beta = numbers(ROWS, 0.5, 0.5);
    Gradients grads = {zeros(ROWS * KEY_DIM), zeros(ROWS * KEY_DIM), zeros(ROWS * VALUE_DIM), zeros(ROWS), zeros(ROWS)};
    float *states = noise(4 * HEADS * STATE), *output = zeros(ROWS * VALUE_DIM);
    delta_rule(THREADS, &in, states, output), show("delta_rule", output, ROWS * VALUE_DIM);
    delta_rule_backward(THREADS, &in, states, noise(ROWS * VALUE_DIM), zeros(THREADS * (4 + LONGEST) * STATE), &grads);
    show("delta_rule_backward.query", grads.query, ROWS * KEY_DIM), show("delta_rule_backward.key", grads.key, ROWS * KEY_DIM);
    show("delta_rule_backward.value", grads.value, ROWS * VALUE_DIM), show("delta_rule_backward.beta", grads.beta, ROWS);
    show("delta_rule_backward.decay", grads.log_decay, ROWS);
    in.sources = slots;
    delta_rule_step(THREADS, &in, states, output);
    show("delta_rule_step.output", output, 3 * HEADS * VALUE_DIM), show("delta_rule_step.state", states, 4 * HEADS * STATE);
}

int main(void) { run_attention(), run_elementwise(), run_convolution(), run_delta_rule(); }
