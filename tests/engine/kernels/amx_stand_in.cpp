// What native/onednn.hpp calls, in plain loops, for CPUs with no AMX.
#include "onednn.hpp"

extern "C" {

void bfloat16(int64_t rows, int64_t outputs, int64_t inputs, int64_t a_stride, int64_t b_stride, int64_t c_stride,
              bool adds, const BFloat16* a, const BFloat16* b, float* c, bool) {
  for (int64_t row = 0; row < rows; ++row, a += a_stride, c += c_stride)
    for (int64_t n = 0; n < outputs; ++n) {
      if (!adds) c[n] = 0;
      for (int64_t first = 0; first < inputs; first += kAmxDepth) {
        float sums[2] = {};
        for (int64_t k = first; k < first + kAmxDepth; ++k)
          sums[k % 2] += widened(a[k]) * widened(b[(k / 2 * b_stride + n) * 2 + k % 2]);
        c[n] += sums[0] + sums[1];
      }
    }
}

void int8(int64_t rows, int64_t outputs, int64_t inputs, int64_t a_stride, int64_t b_stride, int64_t c_stride, bool adds,
          const int8_t* a, const int8_t* b, int32_t* c, bool) {
  for (int64_t row = 0; row < rows; ++row, a += a_stride, c += c_stride)
    for (int64_t n = 0; n < outputs; ++n) {
      if (!adds) c[n] = 0;
      for (int64_t k = 0; k < inputs; ++k) c[n] += a[k] * b[(k / 4 * b_stride + n) * 4 + k % 4];
    }
}

void release(bool) {}
}
