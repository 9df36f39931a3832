// A number with its derivatives with respect to two inputs, so that a formula is written once.
#pragma once

#include <cmath>

namespace lossd {

inline double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct Dual {
  double value;
  double first = 0;
  double second = 0;

  // Implicit, so that constants mix with variables.
  Dual(double constant) : value(constant) {}  // NOLINT(google-explicit-constructor)
  Dual(double v, double d_first, double d_second) : value(v), first(d_first), second(d_second) {}

  // f(*this), given f and its derivative at `value`.
  Dual Chain(double f, double slope) const { return {f, slope * first, slope * second}; }

  friend Dual operator-(Dual a) { return a.Chain(-a.value, -1); }
  friend Dual operator+(Dual a, Dual b) {
    return {a.value + b.value, a.first + b.first, a.second + b.second};
  }
  friend Dual operator-(Dual a, Dual b) { return a + -b; }
  friend Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, a.first * b.value + a.value * b.first,
            a.second * b.value + a.value * b.second};
  }
  friend Dual operator/(Dual a, double b) { return a.Chain(a.value / b, 1 / b); }
};

inline Dual Exp(Dual x) { return x.Chain(std::exp(x.value), std::exp(x.value)); }

inline Dual Sigmoid(Dual x) {
  return x.Chain(Sigmoid(x.value), Sigmoid(x.value) * Sigmoid(-x.value));
}

// ln(1 + e^x), without overflow.
inline Dual Softplus(Dual x) {
  return x.Chain(std::fmax(x.value, 0) + std::log1p(std::exp(-std::fabs(x.value))),
                 Sigmoid(x.value));
}

}  // namespace lossd
