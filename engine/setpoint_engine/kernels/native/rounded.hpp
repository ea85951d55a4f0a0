// Products with weights that were rounded as they loaded. Inputs are mixed first, on both sides, so a row of weights
// and a row of activations have one unit each. Their sum is an exact integer, whichever instructions find it.
#pragma once
#include "buffer.hpp"
#include "floats.hpp"
#include "rounding.hpp"

// A row of activations is its integers, its unit, and the sum of each run of P::summed integers. A panel is its codes,
// and then each output's unit.
template <class P, class Integer> struct RoundedRows {
  static constexpr int64_t kUnitBytes = 2 * sizeof(Vec);

  static int64_t depth(int64_t inputs) { return round_up(inputs, kLeastMixed); }
  static int64_t row_bytes(int64_t inputs) {
    return padded_row(depth(inputs) * sizeof(Integer) + 4 + 4 * depth(inputs) / P::summed(depth(inputs)));
  }

  static void prepare(const float* x, int64_t inputs, char* row) {
    const int64_t count = depth(inputs), run = P::summed(count);
    float *mixed = scratch(count), unit = mix_row(x, inputs, count, mixed);
    Integer* values = reinterpret_cast<Integer*>(row);
    char* trailer = row + count * sizeof(Integer);
    std::memcpy(trailer, &unit, 4);
    for (int64_t first = 0; first < count; first += run) {
      int32_t sum = round_row(mixed + first, run, inverse_of(unit), values + first);
      std::memcpy(trailer += 4, &sum, 4);
    }
  }

  // Of the integers in one run of a row.
  static INLINE int32_t sum_of(const char* row, int64_t depth, int64_t run) {
    return read_as<int32_t>(row + depth * sizeof(Integer) + 4 + 4 * run);
  }

  // Turns sums from integers to floats, in place.
  static INLINE void scale(const Matrix& weight, int64_t panel, const char* x, int64_t rows, Vec (*sums)[2]) {
    const float* units = units_of(weight, panel);
    const int64_t stride = row_bytes(weight.inputs);
    x += depth(weight.inputs) * sizeof(Integer);
    for (int64_t row = 0; row < rows; ++row, x += stride)
      for (int half = 0; half < 2; ++half)
        sums[row][half] = to_float((Ints)sums[row][half]) * load(units + half * kLanes) * read_as<float>(x);
  }

  // VNNI takes one side unsigned, so 128 is added to each weight. This takes that back.
  NOINLINE static void settle(const Matrix& weight, int64_t panel, const char* x, int64_t rows, Vec (*sums)[2]) {
    for (int64_t row = 0; kDotsBytes && row < rows; ++row) {
      int32_t added = 128 * sum_of(x + row * row_bytes(weight.inputs), depth(weight.inputs), 0);
      for (Vec& sum : sums[row]) sum = (Vec)((Ints)sum - added);
    }
    scale(weight, panel, x, rows, sums);
  }

  static void unpack_row(const Matrix& weight, int64_t row, float* out) {
    const int64_t count = depth(weight.inputs), panel = row / (2 * kLanes), place = row % (2 * kLanes);
    float *values = scratch(count), unit = units_of(weight, panel)[place];
    const char* codes = panel_of<P>(weight, panel);
    for (int64_t k = 0; k < count; ++k) values[k] = unit * P::value_at(codes, k, place / kLanes, place % kLanes);
    mix_inputs<true>(values, count);
    std::memcpy(out, values, weight.inputs * sizeof(float));
  }

 protected:
  static float* scratch(int64_t count) {
    thread_local Buffer buffer;
    return buffer.hold<float>(count);
  }

  static INLINE const float* units_of(const Matrix& weight, int64_t panel) {
    return reinterpret_cast<const float*>(panel_of<P>(weight, panel + 1) - kUnitBytes);
  }
};

// With VNNI a step is [half, lane, 4 inputs]. Without, products of whole bytes would overflow an int16, so
// activations are widened and a step is [lane, 2 inputs, half].
struct ByteProduct : RoundedRows<ByteProduct, Bytes::Input>, StepTiles<ByteProduct> {
  using Operand = Words;
  static constexpr int64_t kStepInputs = 4 / sizeof(Bytes::Input), kStepBytes = kStepInputs * 2 * kLanes;

  static int64_t summed(int64_t depth) { return depth; }
  static int64_t steps(int64_t inputs) { return depth(inputs) / kStepInputs; }
  static int64_t panel_bytes(int64_t inputs) { return steps(inputs) * kStepBytes + kUnitBytes; }

  static constexpr int64_t byte_at(int64_t input, int half, int lane) {
    return kDotsBytes ? input / 4 * kStepBytes + 4 * (half * kLanes + lane) + input % 4
                      : input / 2 * kStepBytes + 4 * lane + 2 * (input % 2) + half;
  }
  static int value_at(const char* panel, int64_t input, int half, int lane) {
    return int8_t(panel[byte_at(input, half, lane)]);
  }

  static void pack(const Matrix& weight, const StoredRows& stored, char* panel) {
    const int64_t count = depth(weight.inputs), stride = padded_row(count);
    float* mixed = scratch(count + 2 * kLanes * stride / 4);
    int8_t* rows = reinterpret_cast<int8_t*>(mixed + count);
    for (int row = 0; row < 2 * kLanes; ++row) {
      float unit = mix_stored_row(stored, row, weight.inputs, count, mixed);
      round_row(mixed, count, inverse_of(unit), rows + row * stride);
      std::memcpy(panel + count * 2 * kLanes + 4 * row, &unit, 4);
    }
    constexpr int kTogether = kDotsBytes ? 4 : 1;
    for (int64_t k = 0; k < count; k += kTogether)
      UNROLLED for (int row = 0; row < 2 * kLanes; ++row)
        std::memcpy(panel + byte_at(k, row / kLanes, row % kLanes), rows + row * stride + k, kTogether);
  }

  static INLINE void read(const char* step, Words& left, Words& right) {
    Words first = read_as<Words>(step);
    if constexpr (kDotsBytes) left = first ^ 0x80808080, right = read_as<Words>(step + sizeof first) ^ 0x80808080;
    else left = (Words)((Shorts)((UnsignedShorts)first << 8) >> 8), right = (Words)((Shorts)first >> 8);
  }
  static INLINE Words broadcast(const char* x) { return read_as<uint32_t>(x) - Words{}; }
  static INLINE Vec accumulate(Words x, Words weights, Vec sum) { return (Vec)Bytes::add(weights, x, (Ints)sum); }

  using AmxInput = int8_t;
  static constexpr int kMostVectorRows = 4;
  static const int8_t* amx_weights(const char* panel, int64_t first, int64_t) {
    return reinterpret_cast<const int8_t*>(panel) + first * 2 * kLanes;
  }
};

// Turns a block's codes into the bytes that they stand for, plus `added`.
struct Widener {
  using Octets = uint8_t __attribute__((vector_size(sizeof(Words))));

  INLINE Widener(Grid grid, uint8_t added)
      : step((UnsignedShorts)(grid.step | grid.step << 16)), base(added - (Octets)(grid.offset * 0x01010101)) {}

  INLINE Words operator()(Words word, int part) const {
    return (Words)((Octets)((UnsignedShorts)Nibbles::part(word, part) * step) + base);
  }

  UnsignedShorts step;
  Octets base;
};

// A panel is a run of spans. Each has two blocks' codes, [word, half, lane], and then their Grids, [lane, block, half].
struct NibbleProduct : RoundedRows<NibbleProduct, int8_t> {
  static constexpr int kRows = kDotsBytes ? kTileRows : 6;  // without VNNI, each has sums for the block too
  static constexpr int kBlock = Nibbles::kBlock, kSpan = 2 * kBlock, kWords = kBlock / Nibbles::kPerWord;
  static constexpr int64_t kGridsAt = 4 * kWords * sizeof(Words), kSpanBytes = kGridsAt + sizeof(Words);

  static constexpr int streams(int rows) { return rows == 1 ? 4 : rows <= 4 && kDotsBytes ? 2 : 1; }
  static int64_t summed(int64_t depth) { return kDotsBytes ? depth : kBlock; }
  static int64_t panel_bytes(int64_t inputs) { return depth(inputs) / kSpan * kSpanBytes + kUnitBytes; }

  static int value_at(const char* panel, int64_t input, int half, int lane) {
    const char* span = panel + input / kSpan * kSpanBytes;
    int block = input / kBlock % 2, word = input % kBlock / Nibbles::kPerWord;
    Grid grid = grid_of(span, block, half);
    int code = word_of(span, block, word, half)[lane] >> Nibbles::shift(input % kBlock) & 15;
    return code * int(grid.step[lane]) - int(grid.offset[lane]);
  }

  static void pack(const Matrix& weight, const StoredRows& stored, char* panel) {
    const int64_t count = depth(weight.inputs), stride = padded_row(4 * count) / 4;
    float *mixed = scratch(2 * kLanes * stride), units[2 * kLanes], inverses[2 * kLanes];
    for (int row = 0; row < 2 * kLanes; ++row)
      inverses[row] = inverse_of(units[row] = mix_stored_row(stored, row, weight.inputs, count, mixed + row * stride));
    for (int64_t first = 0; first < count; first += kSpan, panel += kSpanBytes) {
      Words grids{};
      for (int part = 0; part < 4; ++part) {
        int block = part / 2, half = part % 2;
        float columns[kBlock][kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
          const float* from = mixed + (half * kLanes + lane) * stride + first + block * kBlock;
          UNROLLED for (int k = 0; k < kBlock; ++k) columns[k][lane] = from[k];
        }
        Vec weights[kBlock];
        for (int k = 0; k < kBlock; ++k) weights[k] = load(columns[k]) * load(inverses + half * kLanes);
        grids |= pack_block(weights, panel, block, half) << 8 * part;
      }
      std::memcpy(panel + kGridsAt, &grids, sizeof grids);
    }
    std::memcpy(panel, units, sizeof units);
  }

  template <int Rows, int Panels>
  NOINLINE static void tile(const Matrix& weight, int64_t panel, int64_t apart, const char* x, Prefetch ahead,
                            Vec (*result)[2]) {
    const int64_t count = depth(weight.inputs), gap = apart * panel_bytes(weight.inputs), stride = row_bytes(weight.inputs);
    const char* span = panel_of<NibbleProduct>(weight, panel);
    Ints totals[Panels * Rows][2] = {};
    for (int64_t first = 0; first < count; first += kSpan, span += kSpanBytes) {
      _Pragma("GCC unroll 1") for (int block = 0; block < 2; ++block) {
        ahead.next<kGridsAt / 2, Panels>(gap);
        UNROLLED for (int each = 0; each < Panels; ++each)
          if constexpr (kDotsBytes)
            add_as_bytes<Rows>(span + each * gap, block, x + first + block * kBlock, stride, totals + each * Rows);
          else
            add_block<Rows>(span + each * gap, block, x, stride, count, first / kBlock + block, totals + each * Rows);
      }
      ahead.next<sizeof(Words), Panels>(gap);
    }
    UNROLLED for (int at = 0; at < Panels * Rows; ++at) result[at][0] = (Vec)totals[at][0], result[at][1] = (Vec)totals[at][1];
    for (int each = 0; each < Panels; ++each) settle(weight, panel + each * apart, x, Rows, result + each * Rows);
  }

  using AmxInput = int8_t;
  static constexpr int kMostVectorRows = 6;

  // Widens some inputs' weights to ByteProduct's layout.
  static const int8_t* amx_weights(const char* panel, int64_t first, int64_t count) {
    thread_local Buffer buffer;
    Words *const widened = buffer.hold<Words>(count / 2), *to = widened;
    for (const char* span = panel + first / kSpan * kSpanBytes; count > 0; count -= kSpan, span += kSpanBytes) {
      Prefetch ahead{span + 4096, 256};
      UNROLLED for (int block = 0; block < 2; ++block, to += 4 * kWords)
        UNROLLED for (int half = 0; half < 2; ++half) {
          ahead.next<kGridsAt / 4, 1>(0);
          Widener widener(grid_of(span, block, half), 0);
          UNROLLED for (int quad = 0; quad < 2 * kWords; ++quad) {
            Words values = widener(word_of(span, block, quad / 2, half), quad % 2);
            std::memcpy(to + 2 * quad + half, &values, sizeof values);
          }
        }
      ahead.next<sizeof(Words), 1>(0);
    }
    return reinterpret_cast<const int8_t*>(widened);
  }

 private:
  static constexpr int64_t word_at(int block, int word, int half) { return ((block * kWords + word) * 2 + half) * sizeof(Words); }
  static INLINE Words word_of(const char* span, int block, int word, int half) {
    return read_as<Words>(span + word_at(block, word, half));
  }
  static INLINE Grid grid_of(const char* span, int block, int half) {
    return Grid::of(read_as<Words>(span + kGridsAt) >> 8 * (2 * block + half));
  }

  // Writes the codes, and returns their Grid's bits.
  static Words pack_block(const Vec* weights, char* span, int block, int half) {
    Words bits = Grid::fit(weights);
    Grid::Rounder rounder = Grid::of(bits).rounder();
    for (int word = 0; word < kWords; ++word) {
      Words codes{};
      UNROLLED for (int k = 0; k < Nibbles::kPerWord; ++k)
        codes |= (Words)nearest(rounder.code(rounder.position(weights[word * Nibbles::kPerWord + k]))) << Nibbles::shift(k);
      std::memcpy(span + word_at(block, word, half), &codes, sizeof codes);
    }
    return bits;
  }

  // Widening costs the same for any number of rows, and leaves each one sum for the whole panel.
  template <int Rows>
  static INLINE void add_as_bytes(const char* span, int block, const char* x, int64_t stride, Ints (*totals)[2]) {
    const Widener left(grid_of(span, block, 0), 128), right(grid_of(span, block, 1), 128);
    _Pragma("GCC unroll 1") for (int word = 0; word < kWords; ++word, x += 8)
      UNROLLED for (int part = 0; part < 2; ++part) {
        Words bytes[2] = {left(word_of(span, block, word, 0), part), right(word_of(span, block, word, 1), part)};
        UNROLLED for (int row = 0; row < Rows; ++row) {
          Words value = read_as<uint32_t>(x + row * stride + 4 * part) - Words{};
          UNROLLED for (int half = 0; half < 2; ++half)
            totals[row][half] = in_turn(add_byte_quads(bytes[half], value, totals[row][half]));
        }
      }
  }

  // `run` counts blocks from the row's start.
  template <int Rows>
  static INLINE void add_block(const char* span, int block, const char* x, int64_t stride, int64_t depth, int64_t run,
                               Ints (*totals)[2]) {
    Ints sums[Rows][2] = {};
    UNROLLED for (int quad = 0; quad < 2 * kWords; ++quad) {
      Words left = Nibbles::part(word_of(span, block, quad / 2, 0), quad % 2);
      Words right = Nibbles::part(word_of(span, block, quad / 2, 1), quad % 2);
      UNROLLED for (int row = 0; row < Rows; ++row) {
        Words value = read_as<uint32_t>(x + row * stride + run * kBlock + 4 * quad) - Words{};
        sums[row][0] = Nibbles::add(left, value, sums[row][0]), sums[row][1] = Nibbles::add(right, value, sums[row][1]);
      }
    }
    UNROLLED for (int half = 0; half < 2; ++half) {
      Grid grid = grid_of(span, block, half);
      UNROLLED for (int row = 0; row < Rows; ++row) {
        Ints sum = sums[row][half];
        sum = dot_short_pairs((Words)sum, grid.step | grid.step << 16);
        totals[row][half] += sum - dot_short_pairs(grid.offset, (Words)(sum_of(x + row * stride, depth, run) - Ints{}));
      }
    }
  }
};
