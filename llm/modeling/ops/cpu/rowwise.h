// The norm, RoPE, the MLP's gate and the loss. Each reads a row from memory once, and computes in
// fp32. portable.py defines their results.
#pragma once

#include "vectors.h"

// Waking other threads costs more than a few rows do.
template <class Function>
static int for_each_row(const Matrix& m, int threads, Function function) {
#pragma omp parallel for num_threads(threads) firstprivate(function) if (m.rows * m.columns > 32768)
  for (Index row = 0; row < m.rows; row++) function(row);
  return 0;
}

// `load`, for a matrix that is read from start to end.
INLINE Vector stream(const Matrix& m, Index row, Index column) {
  __builtin_prefetch(m.address(row, 0) + (column << (2 - m.is_bf16)) + 4096);
  return load(m, row, column);
}

INLINE float& scalar(const Matrix& m, Index row) { return *(float*)m.address(row, 0); }

extern "C" int rms_norm(const Matrix* m, int threads, float epsilon) {
  const Matrix x = m[0], gain = m[1], output = m[2], inverses = m[3];
  return for_each_row(x, threads, [=](Index row) {
    Vector squares = {};
    for (Index j = 0; j < x.columns; j += LANES) squares += stream(x, row, j) * load(x, row, j);
    float inverse = 1 / __builtin_sqrtf(sum_of(squares) / x.columns + epsilon);
    scalar(inverses, row) = inverse;
    for (Index j = 0; j < x.columns; j += LANES)
      store(output, row, j, load(x, row, j) * inverse * load(gain, 0, j));
  });
}

extern "C" int rms_norm_backward(const Matrix* m, int threads) {
  const Matrix x = m[0], gain = m[1], inverses = m[2], grad = m[3], grad_x = m[4];
  return for_each_row(x, threads, [=](Index row) {
    Vector dot = {};
    for (Index j = 0; j < x.columns; j += LANES)
      dot += stream(grad, row, j) * load(gain, 0, j) * stream(x, row, j);
    float inverse = scalar(inverses, row), along = sum_of(dot) / x.columns * inverse * inverse;
    for (Index j = 0; j < x.columns; j += LANES) {
      Vector scaled = load(grad, row, j) * load(gain, 0, j);
      store(grad_x, row, j, (scaled - load(x, row, j) * along) * inverse);
    }
  });
}

// `x` and `output` are [tokens, heads * size], and the angles are [tokens, size].
extern "C" int rotate(const Matrix* m, int threads, float sign) {
  const Matrix x = m[0], cos = m[1], sin = m[2], output = m[3];
  const Index half = cos.columns / 2;
  return for_each_row(x, threads, [=](Index row) {
    for (Index j = 0; j < half; j += LANES) {
      Vector cosine = load(cos, row, j), sine = load(sin, row, j) * sign;
      for (Index start = 0; start < x.columns; start += 2 * half) {
        Vector first = stream(x, row, start + j), second = stream(x, row, start + half + j);
        store(output.part(row, 1, start, half), 0, j, first * cosine - second * sine);
        store(output.part(row, 1, start + half, half), 0, j, second * cosine + first * sine);
      }
    }
  });
}

// SiLU and GELU's tanh form are both x * sigmoid(inner(x)), where `inner` is a cubic.
struct Activation {
  Vector value, slope;
};

INLINE Activation activate(Vector x, bool is_silu) {
  const float linear = is_silu ? 1 : 1.5957691216f, cubic = is_silu ? 0 : 0.044715f * linear;
  Vector bend = cubic * x * x, share = 1.f / (1.f + exponential(-x * (linear + bend)));
  return {x * share, share + x * share * (1.f - share) * (linear + 3.f * bend)};
}

extern "C" int gate(const Matrix* m, int threads, Index is_silu) {
  const Matrix gates = m[0], ups = m[1], output = m[2];
  return for_each_row(gates, threads, [=](Index row) {
    for (Index j = 0; j < gates.columns; j += LANES)
      store(output, row, j, activate(stream(gates, row, j), is_silu).value * stream(ups, row, j));
  });
}

// `grad` becomes the gradient of `ups`.
extern "C" int gate_backward(const Matrix* m, int threads, Index is_silu) {
  const Matrix gates = m[0], ups = m[1], grad = m[2], output = m[3], grad_gate = m[4];
  return for_each_row(gates, threads, [=](Index row) {
    for (Index j = 0; j < gates.columns; j += LANES) {
      Activation opened = activate(stream(gates, row, j), is_silu);
      Vector up = stream(ups, row, j), incoming = stream(grad, row, j);
      store(output, row, j, opened.value * up);
      store(grad_gate, row, j, incoming * up * opened.slope);
      store(grad, row, j, incoming * opened.value);
    }
  });
}

// Writes each row's loss, and overwrites its logits with their gradient times `scale`.
extern "C" int cross_entropy(const Matrix* m, int threads, const Index* targets, float scale) {
  const Matrix logits = m[0], losses = m[1];
  return for_each_row(logits, threads, [=](Index row) {
    auto logit = [&](Index j) {
      Integers columns = lane_numbers() + uint32_t(j);
      return columns < uint32_t(logits.columns) ? stream(logits, row, j) : broadcast(-INFINITE);
    };
    Vector tops = broadcast(-INFINITE);
    for (Index j = 0; j < logits.columns; j += LANES) tops = larger(logit(j), tops);
    float top = -INFINITE;
    for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    // Summed in stretches, so that a large total does not round a whole vocabulary's tail away.
    double total = 0;
    for (Index start = 0; start < logits.columns; start += 1024) {
      Vector sum = {};
      for (Index j = start; j < smaller(start + 1024, logits.columns); j += LANES)
        sum += exponential(logit(j) - top);
      total += sum_of(sum);
    }
    scalar(losses, row) = __builtin_log(total) + (top - load(logits, row, targets[row])[0]);
    const float inverse = 1 / total;
    const uint32_t target = targets[row];
    for (Index j = 0; j < logits.columns; j += LANES) {
      Vector chance = exponential(load(logits, row, j) - top) * inverse;
      store(logits, row, j, (lane_numbers() + uint32_t(j) == target ? chance - 1.f : chance) * scale);
    }
  });
}
