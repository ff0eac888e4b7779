/* One token of the gated delta rule, for one head whose state S is [KEY_DIM][VALUE_DIM]:
 *     S <- decay S;   error = value - S^T key;   S <- S + key (beta error)^T;   output = S^T query
 */
#pragma once
#include "vectors.h"

#define STATE (KEY_DIM * VALUE_DIM)
#define VECTORS (VALUE_DIM / WIDTH) /* in a row of the state */
#define COLUMNS (VECTORS % 4 ? 1 : 4) /* of them at a time, so that their sums stay in registers */
#define EACH_COLUMN _Pragma("GCC unroll 4") for (int c = 0; c < COLUMNS; c++)

typedef struct {
    float query[KEY_DIM], key[KEY_DIM]; /* normalised */
    float query_scale, key_scale, decay, beta;
    Vector error[VECTORS];
} Token;

INLINE float scaled_to(float length, const float *input, float *output) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < KEY_DIM; i++) sum += input[i] * input[i];
    float scale = length / sqrtf(sum + 1e-6f);
    for (int i = 0; i < KEY_DIM; i++) output[i] = input[i] * scale;
    return scale;
}

INLINE void prepare(Token *token, const float *query, const float *key, float log_decay, float beta) {
    token->query_scale = scaled_to(1 / sqrtf(KEY_DIM), query, token->query);
    token->key_scale = scaled_to(1, key, token->key);
    token->decay = log_decay < -60 ? 0 : expf(log_decay); /* subnormal products are slow */
    token->beta = beta;
}

/* `before` and `after` may be the same. Without `output`, only the state advances. */
INLINE void advance(Token *token, const float *value, const float *before, float *after, float *output) {
    float decay = token->decay;
    for (int first = 0; first < VECTORS; first += COLUMNS) {
        const Vector *from = (const Vector *)before + first;
        Vector *to = (Vector *)after + first, even[COLUMNS] = {0}, odd[COLUMNS] = {0}, change[COLUMNS];
        for (int i = 0; i < KEY_DIM; i += 2)
            EACH_COLUMN {
                even[c] += token->key[i] * from[i * VECTORS + c];
                odd[c] += token->key[i + 1] * from[(i + 1) * VECTORS + c];
            }
        Vector sums[COLUMNS] = {0};
        EACH_COLUMN {
            token->error[first + c] = ((const Vector *)value)[first + c] - decay * (even[c] + odd[c]);
            change[c] = token->beta * token->error[first + c];
        }
        for (int i = 0; i < KEY_DIM; i++) {
            float key = token->key[i], query = token->query[i];
            EACH_COLUMN {
                Vector row = decay * from[i * VECTORS + c] + key * change[c];
                to[i * VECTORS + c] = row;
                sums[c] += query * row;
            }
        }
        if (output) EACH_COLUMN ((Vector *)output)[first + c] = sums[c];
    }
}
