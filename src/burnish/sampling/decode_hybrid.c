/* One decode step of Qwen3.5, whose layers have gated attention or a gated delta net. compiled_hybrid.py builds it.
 *
 * Each row's recurrent states advance where they lie in the pool.
 */
#define GATED 1
#include "convolution.h"
#include "decode.c"
#include "delta_rule.h"

typedef struct {
    Layer layer; /* its norms and feed-forward block */
    Linear mixed, gate, beta, step_size, output; /* `mixed` gives the queries, keys and values */
    Norm norm;
    const float *taps, *log_rate, *step_bias;
    float *histories, *states; /* [slots][channels][width] and [slots][heads][STATE] */
    int64_t width, attention_before;
} Delta;

/* `room` has twice the channels, the gate's size and twice the heads for each row. `outputs` are in tiles. */
static void run_delta(const Delta *net, int64_t rows, const int64_t *slots, const float *normed, float *room,
                      float *outputs) {
    int64_t channels = net->mixed.outputs, heads = net->beta.outputs, key_size = (channels - heads * VALUE_DIM) / 2;
    float *projected = room, *convolved = projected + rows * channels, *gates = convolved + rows * channels;
    float *betas = gates + rows * heads * VALUE_DIM, *step_sizes = betas + rows * heads;
    product(&net->mixed, normed, projected, rows, TO_ROWS);
    product(&net->gate, normed, gates, rows, TO_ROWS);
    product(&net->beta, normed, betas, rows, TO_ROWS);
    product(&net->step_size, normed, step_sizes, rows, TO_ROWS);
#pragma omp for
    for (int64_t row = 0; row < rows; row++)
        convolve_token(channels, net->width, 1, projected + row * channels, net->taps, NULL,
                       net->histories + slots[row] * channels * net->width, convolved + row * channels);
#pragma omp for
    for (int64_t task = 0; task < rows * heads; task++) {
        int64_t row = task / heads, head = task % heads;
        const float *own = convolved + row * channels, *query = own + head * (key_size / KEY_DIM) / heads * KEY_DIM;
        float *state = net->states + (slots[row] * heads + head) * STATE, output[VALUE_DIM], squares = 0;
        float size = step_sizes[task] + net->step_bias[head], softplus = size > 20 ? size : log1pf(expf(size));
        Token token;
        prepare(&token, query, query + key_size, -expf(net->log_rate[head]) * softplus, 1 / (1 + expf(-betas[task])));
        advance(&token, own + 2 * key_size + head * VALUE_DIM, state, state, output);
#pragma omp simd reduction(+ : squares)
        for (int d = 0; d < VALUE_DIM; d++) squares += output[d] * output[d];
        float scale = 1 / sqrtf(squares / VALUE_DIM + (float)net->norm.epsilon);
#pragma omp simd
        for (int d = 0; d < VALUE_DIM; d++) output[d] *= scale * net->norm.gain[d] * silu(gates[task * VALUE_DIM + d]);
        for (int d = 0; d < VALUE_DIM; d++)
            outputs[((row / LANES * heads + head) * VALUE_DIM + d) * LANES + row % LANES] = output[d];
    }
}

/* `layers` are those with attention. */
void decode_hybrid(const Layer *layers, int count, const Delta *deltas, int delta_count, const Step *step,
                   const int64_t *slots, float *room, float *outputs) {
#pragma omp parallel num_threads(step->threads)
    for (int attended = 0, mixed = 0; attended < count || mixed < delta_count;) {
        const Delta *net = mixed < delta_count && deltas[mixed].attention_before == attended ? deltas + mixed++ : NULL;
        const Layer *layer = net ? &net->layer : layers + attended++;
        normalize(&layer->attention_norm, step->states, step->normed, step->rows, layer->gate.inputs);
        if (net) {
            run_delta(net, step->rows, slots, step->normed, room, outputs);
            product(&net->output, outputs, step->states, step->rows, ADD);
        } else {
            store(layer, step);
            attend(layer, step);
        }
        feed_forward(layer, step);
    }
}
