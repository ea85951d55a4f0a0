// oneDNN's small matrix products, which use AMX. They run on the calling thread, and read our panels as they are.
// onednn.py finds them in torch's library.
#pragma once
#include "simd.hpp"

struct OneDnn {
  // c = a * b, or c += a * b. `b` is [word of inputs, output]. Strides count elements.
  template <class In, class Out>
  using Gemm = void (*)(int64_t rows, int64_t outputs, int64_t inputs, int64_t a_stride, int64_t b_stride,
                        int64_t c_stride, bool adds, const In* a, const In* b, Out* c, bool is_packed);

  Gemm<BFloat16, float> bfloat16;
  Gemm<int8_t, int32_t> int8;
  void (*release)(bool is_packed);

  struct Shape { int64_t rows, outputs, inputs; };
  template <class T> struct Strided { const T* at; int64_t stride; };

  void multiply(Shape shape, Strided<BFloat16> a, Strided<BFloat16> b, void* c, int64_t stride, bool adds = false) const {
    bfloat16(shape.rows, shape.outputs, shape.inputs, a.stride, b.stride, stride, adds, a.at, b.at, (float*)c, true);
  }
  void multiply(Shape shape, Strided<int8_t> a, Strided<int8_t> b, void* c, int64_t stride, bool adds = false) const {
    int8(shape.rows, shape.outputs, shape.inputs, a.stride, b.stride, stride, adds, a.at, b.at, (int32_t*)c, true);
  }
};

// Torch remembers how a thread's tiles are set up, and its other operators change that without telling it.
struct TileLease {
  const OneDnn* onednn;
  ~TileLease() { if (onednn) onednn->release(true); }
};

// AMX sums this many bfloat16 products at once: the even ones in order, the odd ones in order, and then the two.
// Vector code that does the same gives the same bits.
constexpr int kAmxDepth = 32;

// A call of a new shape sets the tiles up again, which takes as long as a small product. So all tiles are equally
// tall, and the last may run past the rows. Buffers have kMostHeight rows to spare for that.
struct AmxTiles {
  static constexpr int64_t kMostHeight = 32;

  explicit AmxTiles(int64_t rows) : count(ceil_div(rows, kMostHeight)), height(ceil_div(rows, count)) {}
  int64_t count, height;
};
