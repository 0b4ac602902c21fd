// The two kernels of a decode step on a CPU, in fp32. cpu_kernels.py compiles and calls them.

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, TILE = 8 };  // TILE rows of weights, times two vectors, must fit the registers
#elif defined(__AVX__)
enum { LANES = 8, TILE = 6 };
#else
enum { LANES = 4, TILE = 6 };
#endif
enum { GROUP = 2 * LANES, AHEAD = 8, LINE = 16 };

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// TILE outputs for up to GROUP rows. Each weight is read once, and meets `count` vectors of rows.
static inline __attribute__((always_inline)) void tile(const float *weights, const vector *inputs, float *outputs,
                                                       int64_t rows, int64_t width, int64_t height, const int count) {
    vector sums[TILE][2] = {0};
    for (int64_t k = 0; k < width; k++) {
        __builtin_prefetch(weights + TILE * (width + k), 0, 2);  // the next tile comes while this one is computed
#pragma GCC unroll 8
        for (int n = 0; n < TILE; n++)
            for (int v = 0; v < count; v++) sums[n][v] += weights[n * width + k] * inputs[2 * k + v];
    }
    float done[TILE][GROUP];
    memcpy(done, sums, sizeof done);
    for (int64_t row = 0; row < rows && row < GROUP; row++)
        for (int n = 0; n < TILE; n++) outputs[row * height + n] = done[n][row];
}

// outputs[rows, height] = inputs[rows, width] @ weights[height, width].T, with height >= TILE.
// BLAS would rearrange the weights. This transposes the few inputs, into `turned`, and streams the weights as they lie.
void product(const float *inputs, const float *weights, float *outputs, float *turned, int64_t rows, int64_t width,
             int64_t height, int64_t threads) {
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t k = 0; k < width; k++)
            for (int64_t first = 0; first < rows; first += GROUP)
                for (int64_t row = 0; row < GROUP; row++)
                    turned[first * width + k * GROUP + row] = first + row < rows ? inputs[(first + row) * width + k] : 0;
#pragma omp for nowait
        for (int64_t start = 0; start < height; start += TILE) {
            int64_t n = start + TILE <= height ? start : height - TILE;  // the last tile overlaps the one before
            for (int64_t first = 0; first < rows; first += GROUP) {
                const vector *own = (const vector *)(turned + first * width);
                float *target = outputs + first * height + n;
                if (rows - first > LANES)
                    tile(weights + n * width, own, target, rows - first, width, height, 2);
                else
                    tile(weights + n * width, own, target, rows - first, width, height, 1);
            }
        }
    }
}

static inline float dot(const float *first, const float *second, int64_t size) {
    typedef float quarter __attribute__((vector_size(16)));
    union { vector whole; quarter parts[LANES / 4]; } sum = {0};
    for (int64_t d = 0; d < size; d += LANES) sum.whole += *(const vector *)(first + d) * *(const vector *)(second + d);
    quarter folded = sum.parts[0];
    for (int part = 1; part < LANES / 4; part++) folded += sum.parts[part];
    return (folded[0] + folded[2]) + (folded[1] + folded[3]);
}

// Attention that reads keys and values where they are in the cache. A row sees slots[starts[row] : ends[row]].
// `scores` has room for `longest` of them for each row and head, and `size` is a multiple of 16.
void attend(const float *queries, const float *keys, const float *values, float *outputs, float *scores,
            const int64_t *slots, const int64_t *starts, const int64_t *ends, int64_t rows, int64_t heads,
            int64_t key_heads, int64_t size, int64_t longest, int64_t threads) {
    int64_t group = heads / key_heads, stride = key_heads * size;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (int64_t key_head = 0; key_head < key_heads; key_head++)
        for (int64_t row = 0; row < rows; row++) {
            int64_t length = ends[row] - starts[row], first_head = row * heads + key_head * group;
            const int64_t *seen = slots + starts[row];
            const float *own_keys = keys + key_head * size, *own_values = values + key_head * size;
            float *weights = scores + first_head * longest;
            for (int64_t t = 0; t < length; t++) {
                for (int64_t d = 0; d < size && t + AHEAD < length; d += LINE) {
                    __builtin_prefetch(own_keys + seen[t + AHEAD] * stride + d);
                    __builtin_prefetch(own_values + seen[t + AHEAD] * stride + d, 0, 2);
                }
                for (int64_t h = 0; h < group; h++)
                    weights[h * longest + t] = dot(queries + (first_head + h) * size, own_keys + seen[t] * stride, size);
            }
            for (int64_t h = 0; h < group; h++, weights += longest) {
                float highest = -INFINITY, total = 0;
                for (int64_t t = 0; t < length; t++) highest = weights[t] > highest ? weights[t] : highest;
                for (int64_t t = 0; t < length; t++) total += weights[t] = expf(weights[t] - highest);
                for (int64_t d = 0; d < size; d += LANES) {
                    vector even = {0}, odd = {0};  // two sums, so that one addition need not wait for the last
                    for (int64_t t = 0; t < length; t += 2) {
                        even += weights[t] * *(const vector *)(own_values + seen[t] * stride + d);
                        if (t + 1 < length) odd += weights[t + 1] * *(const vector *)(own_values + seen[t + 1] * stride + d);
                    }
                    *(vector *)(outputs + (first_head + h) * size + d) = (even + odd) / total;
                }
            }
        }
}
