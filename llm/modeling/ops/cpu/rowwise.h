// The norm, RoPE, the MLP's gate and the loss. Each reads a row from memory once, and computes in
// fp32. portable.py defines their results.
//
// A kernel's activations and gradients all have the dtype of its first matrix.
#pragma once

#include "vectors.h"

// The next `count` columns of a row, from `first` on. `count` is at most LANES.
struct Columns {
  Index first, count;
};

struct Row {
  char* data;
  bool is_bf16;

  ALWAYS_INLINE Row(const Matrix& m, Index row, bool is_bf16)
      : data(m.data + row * m.row_stride * (4 >> is_bf16)), is_bf16(is_bf16) {}
  ALWAYS_INLINE char* address(Columns c) const { return data + c.first * (4 >> is_bf16); }
  ALWAYS_INLINE Vector operator[](Columns c) const {
    return c.count == LANES ? read(address(c), is_bf16) : read_part(address(c), is_bf16, c.count);
  }
  // `[]`, for a matrix that is read from start to end.
  ALWAYS_INLINE Vector stream(Columns c) const {
    __builtin_prefetch(address(c) + 4096);
    return (*this)[c];
  }
  ALWAYS_INLINE void set(Columns c, Vector x) const {
    if (c.count == LANES) write(address(c), is_bf16, x);
    else write_part(address(c), is_bf16, c.count, x);
  }
};

// Calls `function(row, is_bf16)`. The dtype is a constant, which takes branches out of the loops.
template <class Function>
static int for_each_row(const Matrix& m, int threads, Function function) {
  // Waking other threads costs more than a few rows do.
#pragma omp parallel for num_threads(threads) firstprivate(function) if (m.rows * m.columns > 32768)
  for (Index row = 0; row < m.rows; row++) {
    if (HAS_BF16 && m.is_bf16) function(row, true);
    else function(row, false);
  }
  return DONE;
}

template <class Function>
INLINE void for_columns(Index start, Index end, Function function) {
  for (; start + LANES <= end; start += LANES) function(Columns{start, LANES});
  if (start < end) function(Columns{start, end - start});
}

INLINE float& scalar(const Matrix& m, Index row) { return *(float*)m.address(row, 0); }

extern "C" int rms_norm(const Matrix* m, int threads, float epsilon) {
  return for_each_row(m[0], threads, [=](Index row, bool is_bf16) ALWAYS_INLINE {
    const Row x(m[0], row, is_bf16), gain(m[1], 0, m[1].is_bf16), output(m[2], row, is_bf16);
    const Index width = m[0].columns;
    Vector squares = {};
    for_columns(0, width, [&](Columns c) ALWAYS_INLINE { squares += x.stream(c) * x[c]; });
    const float inverse = 1 / __builtin_sqrtf(sum_of(squares) / width + epsilon);
    scalar(m[3], row) = inverse;
    for_columns(0, width,
                [&](Columns c) ALWAYS_INLINE { output.set(c, x[c] * inverse * gain[c]); });
  });
}

extern "C" int rms_norm_backward(const Matrix* m, int threads) {
  return for_each_row(m[0], threads, [=](Index row, bool is_bf16) ALWAYS_INLINE {
    const Row x(m[0], row, is_bf16), gain(m[1], 0, m[1].is_bf16);
    const Row grad(m[3], row, is_bf16), grad_x(m[4], row, is_bf16);
    const Index width = m[0].columns;
    Vector dot = {};
    for_columns(0, width,
                [&](Columns c) ALWAYS_INLINE { dot += grad.stream(c) * gain[c] * x.stream(c); });
    const float inverse = scalar(m[2], row), along = sum_of(dot) / width * inverse * inverse;
    for_columns(0, width, [&](Columns c) ALWAYS_INLINE {
      grad_x.set(c, (grad[c] * gain[c] - x[c] * along) * inverse);
    });
  });
}

// The input and the output are [tokens, heads * size], and the angles are [tokens, size].
extern "C" int rotate(const Matrix* m, int threads, float sign) {
  return for_each_row(m[0], threads, [=](Index row, bool is_bf16) ALWAYS_INLINE {
    const Row x(m[0], row, is_bf16), output(m[3], row, is_bf16);
    const Row cos(m[1], row, m[1].is_bf16), sin(m[2], row, m[2].is_bf16);
    const Index half = m[1].columns / 2, width = m[0].columns;
    for_columns(0, half, [&](Columns c) ALWAYS_INLINE {
      const Vector cosine = cos[c], sine = sin[c] * sign;
      for (Index start = c.first; start < width; start += 2 * half) {
        const Columns low{start, c.count}, high{start + half, c.count};
        const Vector first = x.stream(low), second = x.stream(high);
        output.set(low, first * cosine - second * sine);
        output.set(high, second * cosine + first * sine);
      }
    });
  });
}

// SiLU and GELU's tanh form are both x * sigmoid(inner(x)), where `inner` is a cubic.
struct Activation {
  float linear, cubic;

  explicit Activation(bool is_silu)
      : linear(is_silu ? 1 : 1.5957691216f), cubic(is_silu ? 0 : 0.044715f * linear) {}
  ALWAYS_INLINE Vector sigmoid(Vector x, bool for_bf16) const {
    const Vector exponent = x * (x * (x * (cubic * -LOG2_E)) + linear * -LOG2_E);
    return 1.f / (1.f + power_of_two(exponent > 126.f ? broadcast(126) : exponent, for_bf16));
  }
  ALWAYS_INLINE Vector slope(Vector x, Vector sigmoid) const {
    return sigmoid + x * sigmoid * (1.f - sigmoid) * (x * (x * (3 * cubic)) + linear);
  }
};

extern "C" int gate(const Matrix* m, int threads, Index is_silu) {
  return for_each_row(m[0], threads, [=](Index row, bool is_bf16) ALWAYS_INLINE {
    const Row gates(m[0], row, is_bf16), ups(m[1], row, is_bf16), output(m[2], row, is_bf16);
    const Activation activation(is_silu);
    for_columns(0, m[0].columns, [&](Columns c) ALWAYS_INLINE {
      const Vector x = gates.stream(c);
      output.set(c, x * activation.sigmoid(x, is_bf16) * ups.stream(c));
    });
  });
}

// `grad` becomes the gradient of `ups`.
extern "C" int gate_backward(const Matrix* m, int threads, Index is_silu) {
  return for_each_row(m[0], threads, [=](Index row, bool is_bf16) ALWAYS_INLINE {
    const Row gates(m[0], row, is_bf16), ups(m[1], row, is_bf16), grad(m[2], row, is_bf16);
    const Row output(m[3], row, is_bf16), grad_gate(m[4], row, is_bf16);
    const Activation activation(is_silu);
    for_columns(0, m[0].columns, [&](Columns c) ALWAYS_INLINE {
      const Vector x = gates.stream(c), up = ups.stream(c), incoming = grad.stream(c);
      const Vector sigmoid = activation.sigmoid(x, is_bf16), opened = x * sigmoid;
      output.set(c, opened * up);
      grad_gate.set(c, incoming * up * activation.slope(x, sigmoid));
      grad.set(c, incoming * opened);
    });
  });
}

// Writes each row's loss, and overwrites its logits with their gradient times `scale`.
extern "C" int cross_entropy(const Matrix* m, int threads, const Index* targets, float scale) {
  return for_each_row(m[0], threads, [=](Index row, bool is_bf16) ALWAYS_INLINE {
    const Row logits(m[0], row, is_bf16);
    const Index width = m[0].columns;
    auto logit = [&](Columns c) ALWAYS_INLINE {
      if (c.count == LANES) return logits.stream(c);
      return lane_numbers() < uint32_t(c.count) ? logits[c] : broadcast(-INFINITE);
    };
    Vector tops = broadcast(-INFINITE);
    for_columns(0, width, [&](Columns c) ALWAYS_INLINE { tops = larger(logit(c), tops); });
    float top = -INFINITE;
    for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    // Summed in stretches, so that a large total does not round a whole vocabulary's tail away.
    double total = 0;
    for (Index start = 0; start < width; start += 1024) {
      Vector sum = {};
      for_columns(start, smaller(start + 1024, width),
                  [&](Columns c) ALWAYS_INLINE { sum += exponential(logit(c) - top); });
      total += sum_of(sum);
    }
    const Columns target{targets[row], 1};
    const Vector picked = logits[target] - top;
    scalar(m[1], row) = __builtin_log(total) - picked[0];
    const float inverse = 1 / total;
    for_columns(0, width, [&](Columns c) ALWAYS_INLINE {
      logits.set(c, exponential(logits[c] - top, is_bf16) * (inverse * scale));
    });
    logits.set(target, (exponential(picked) * inverse - 1.f) * scale);
  });
}
