// Elementary functions of a float or of Floats, within a few units in the last place. NaN gives NaN.
// They are polynomials on a reduced range, most of them Taylor series, and the CPU and the GPU run the same
// ones.
#pragma once

#include "platform/team.h"

namespace yf {

// `value` in every lane of an F.
template <class F>
YF_INLINE F filled(float value) {
  return value - F{};
}

// c0 + c1 x + c2 x^2 + ..., by Horner's rule on pairs of terms, which halves the chain of dependent steps.
template <class F, class... Rest>
YF_INLINE F polynomial(F x, float c0, float c1, Rest... rest) {
  const F pair = multiply_add(filled<F>(c1), x, filled<F>(c0));
  if constexpr (sizeof...(rest) == 0) {
    return pair;
  } else if constexpr (sizeof...(rest) == 1) {
    return multiply_add(filled<F>(rest...), x * x, pair);
  } else {
    return multiply_add(polynomial(x, rest...), x * x, pair);
  }
}

template <class F>
YF_INLINE F square(F x) {
  return x * x;
}

// ln 2 in two parts; the first times any exponent is exact.
constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = 0x1.0bfbe8p-15f;

// For x up to 88. Results that would be subnormal, which are slow, are 0.
template <class F>
YF_INLINE F exp(F x) {
  constexpr float kRound = 0x1.8p23f + 127.0f;  // adding it leaves round(y) + 127 in the low bits
  const F shifted = multiply_add(x, filled<F>(1.44269504f), filled<F>(kRound));
  const F n = shifted - kRound;
  const F r = multiply_add(n, filled<F>(-kLn2Low), multiply_add(n, filled<F>(-kLn2High), x));
  // Fitted for the least relative error, 4e-9. Most callers have many of these in flight, so plain Horner's
  // rule, which takes the fewest steps, is the fastest.
  F e = multiply_add(r, filled<F>(0.00138145604f), filled<F>(0.0083687352f));
  e = multiply_add(multiply_add(e, r, filled<F>(0.041668389f)), r, filled<F>(0.166665211f));
  e = multiply_add(multiply_add(e, r, filled<F>(0.49999994f)), r, filled<F>(1.0f));
  e = multiply_add(e, r, filled<F>(1.0f));
  return select(x < -87.0f, 0.0f, e * from_bits((to_bits(shifted) & 0xff) << 23));
}

// ln(1 + x) = 2 atanh(x / (2 + x)), for x from -1/2 to 1.
template <class F>
YF_INLINE F log1p_near_zero(F x) {
  const F s = x / (2.0f + x);
  return s * polynomial(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9, 2.0f / 11, 2.0f / 13);
}

// For x of 0 or more.
template <class F>
YF_INLINE F log(F x) {
  const auto tiny = x < 0x1p-126f;
  const auto bits = to_bits(abs(select(tiny, x * 0x1p24f, x)));
  const auto exponent = (bits - 0x3f3504f3) >> 23;  // leaves a mantissa from sqrt(1/2) to sqrt(2)
  const F mantissa = from_bits(bits - exponent * (1 << 23));
  const F n = to_float(exponent) - select(tiny, 24.0f, filled<F>(0.0f));
  const F result = n * kLn2High + (log1p_near_zero(mantissa - 1.0f) + n * kLn2Low);
  return select(x == 0.0f, -kInfinity, select(x < kInfinity, result, x));
}

// x to the power p, for x from 0 to 1 and p of 0 or more.
template <class F>
YF_INLINE F power(F x, float p) {
  if (p == 0.5f) return sqrt(x);
  if (p == 6.0f) return square(x * x * x);
  if (p == 2.0f) return x * x;
  if (p == 1.0f) return x;
  return p == 0.0f ? filled<F>(1.0f) : exp(p * log(x));
}

// `tail` is e^-|z|.
template <class F>
YF_INLINE F sigmoid(F z, F tail) {
  return select(z < 0.0f, tail, 1.0f) / (1.0f + tail);
}

template <class F>
YF_INLINE F sigmoid(F z) {
  return sigmoid(z, exp(-abs(z)));
}

// ln(1 + e^z), whose derivative is sigmoid(z).
template <class F>
YF_INLINE F softplus(F z) {
  return max(z, 0.0f) + log1p_near_zero(exp(-abs(z)));
}

// join(a, b) over value(i) for kCount values of i from kFirst on, as a balanced tree.
template <int kCount, int kFirst = 0, class Value, class Join>
YF_INLINE Floats join_in_tree(Value value, Join join) {
  if constexpr (kCount == 1) {
    return value(kFirst);
  } else {
    return join(join_in_tree<kCount / 2, kFirst>(value, join),
                join_in_tree<kCount - kCount / 2, kFirst + kCount / 2>(value, join));
  }
}

// A few logits z with their e^-|z|, from which both softplus and sigmoid follow.
template <int kCount>
struct WithTails {
  Floats z[kCount], tails[kCount];

  template <class LogitAt>
  YF_INLINE explicit WithTails(LogitAt logit_at) {
    YF_UNROLL
    for (int i = 0; i < kCount; ++i) z[i] = logit_at(i), tails[i] = exp(-abs(z[i]));
  }

  YF_INLINE Floats sigmoid_at(int i) const { return sigmoid(z[i], tails[i]); }
};

// The sum of up to kMost softplus, with one logarithm: (1 + a)(1 + b) is 1 + (a + b + ab), which keeps small
// values.
class SoftplusSum {
 public:
  static constexpr int kMost = 63;

  template <int kCount>
  YF_INLINE explicit SoftplusSum(const WithTails<kCount>& x)
      : excess_(join_in_tree<kCount>([&](int i) { return x.tails[i]; },
                                     [](Floats a, Floats b) { return joined(a, b); })),
        large_(join_in_tree<kCount>([&](int i) { return max(x.z[i], 0.0f); },
                                    [](Floats a, Floats b) { return a + b; })) {}

  YF_INLINE SoftplusSum() : excess_(splat(0.0f)), large_(splat(0.0f)) {}

  YF_INLINE void add(const SoftplusSum& other) {
    excess_ = joined(excess_, other.excess_), large_ += other.large_;
  }

  YF_INLINE Floats value() const {
    const Ints halvings = (to_bits(1.0f + excess_) >> 23) - 127;
    // The mask keeps a NaN's exponent in range.
    const Floats scale = from_bits((127 - (halvings & kMost)) << 23);
    const Floats rest = log1p_near_zero(multiply_add(excess_, scale, scale - 1.0f));
    return large_ + (rest + to_float(halvings) * (kLn2High + kLn2Low));
  }

 private:
  YF_INLINE static Floats joined(Floats a, Floats b) { return multiply_add(a, b, a + b); }

  Floats excess_, large_;
};

// atan(y / x)
template <class F>
YF_INLINE F atan_ratio(F y, F x) {
  constexpr float kTanEighth = 0.41421356f, kQuarter = 0.78539816f;
  const F a = abs(y), b = abs(x);
  const auto low = a <= b * kTanEighth, high = b <= a * kTanEighth;
  const F t = select(low, a, select(high, -b, a - b)) / select(low, b, select(high, a, a + b));
  const F series = polynomial(t * t, 1.0f, -1.0f / 3, 1.0f / 5, -1.0f / 7, 1.0f / 9, -1.0f / 11, 1.0f / 13,
                              -1.0f / 15, 1.0f / 17);
  const F angle = t * series + select(low, 0.0f, select(high, 2 * kQuarter, filled<F>(kQuarter)));
  return select((to_bits(y) ^ to_bits(x)) < 0, -angle, angle);
}

}  // namespace yf
