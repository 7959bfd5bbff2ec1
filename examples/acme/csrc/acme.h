// Acme's kernels. Matrices are dense and row-major.
#ifndef ACME_H
#define ACME_H

#include <stdint.h>

const char *acme_version(void);

// Quantizes x[m,k] to FP8 e4m3fn codes q[m,k], with a scale for each row: x = q * scale.
void acme_quantize_rows(const float *x, uint8_t *q, float *scale, int64_t m, int64_t k);

// y[m,n] = x[m,k] times the transpose of the weights, which are codes[n,k] under scales[n,k/32].
void acme_matmul_int8(const float *x, const int8_t *codes, const float *scales, float *y, int64_t m, int64_t n,
                      int64_t k);

#endif
