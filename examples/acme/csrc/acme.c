#include "acme.h"

#include <float.h>
#include <math.h>

enum { BLOCK = 32 };
static const float E4M3_MAX = 448.0f;

const char *acme_version(void) { return "1.0.0"; }

// Saturates, and rounds to nearest with ties to even.
static uint8_t to_e4m3(float value) {
    if (isnan(value)) return 0x7f;
    float magnitude = fminf(fabsf(value), E4M3_MAX);
    // Subnormals are spaced as the lowest binade is.
    int exponent = ilogbf(fmaxf(magnitude, 0x1p-6f));
    int steps = (int)nearbyintf(ldexpf(magnitude, 3 - exponent));
    return (uint8_t)((signbit(value) ? 0x80 : 0) | (8 * (exponent + 6) + steps));
}

void acme_quantize_rows(const float *x, uint8_t *q, float *scale, int64_t m, int64_t k) {
    for (int64_t row = 0; row < m; row++, x += k, q += k) {
        float amax = 0.0f;
        for (int64_t i = 0; i < k; i++) amax = fmaxf(amax, fabsf(x[i]));
        scale[row] = fmaxf(amax / E4M3_MAX, FLT_MIN);
        for (int64_t i = 0; i < k; i++) q[i] = to_e4m3(x[i] / scale[row]);
    }
}

static float dot(const float *x, const int8_t *codes, const float *scales, int64_t k) {
    float sum = 0.0f;
    for (int64_t start = 0; start < k; start += BLOCK) {
        float block = 0.0f;
        for (int64_t i = start; i < start + BLOCK; i++) block += x[i] * codes[i];
        sum += block * scales[start / BLOCK];
    }
    return sum;
}

void acme_matmul_int8(const float *x, const int8_t *codes, const float *scales, float *y, int64_t m, int64_t n,
                      int64_t k) {
    for (int64_t row = 0; row < m; row++)
        for (int64_t column = 0; column < n; column++)
            y[row * n + column] = dot(x + row * k, codes + column * k, scales + column * (k / BLOCK), k);
}
