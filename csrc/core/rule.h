// The update rule of every optimizer, for one table row. jsparse/_primitives/rule.py states it.
//
// A back end sums the row's gradient and brings `Columns`, some neighbouring columns that offer
//   load(variable)          their values, as an A or a vector of A, from a variable's row
//   store(variable, value)  which rounds with the row's noise
//   root(value)             the square root.
#pragma once

#include <cmath>

#include "core/rounding.h"
#include "core/tables.h"

namespace jsparse {

// A coefficient of 0 switches its term off, even if x is infinite.
template <class A, class V>
JSPARSE_HOST_DEVICE V term(A coefficient, V x) {
  return coefficient == 0 ? V{} : coefficient * x;
}

template <class A, class V>
JSPARSE_HOST_DEVICE V next_second(const Coefficients<A>& c, V second, V square) {
  return term(c.second_decay, second) + c.second_gain * square;
}

// What is kept of it. The step itself uses the exact value.
template <class A, class V>
JSPARSE_HOST_DEVICE V stored_second(const Coefficients<A>& c, V second) {
  const V least = second > 0 ? c.second_floor - V{} : second;
  return second < least ? least : second;
}

template <class Columns, class A, class V>
JSPARSE_HOST_DEVICE V rate_for(const Coefficients<A>& c, V second) {
  const V divisor = Columns::root(c.second_weight * second) + c.eps;
  return divisor == 0 ? V{} : c.learning_rate / divisor;
}

// The part of the rule that goes element by element.
template <class A>
class RowUpdate {
 public:
  // Only reads memory, so threads may share a row.
  JSPARSE_HOST_DEVICE RowUpdate(const UpdateRows<A>& p, const Coefficients<A>& c, int64_t row)
      : param_(p.param.from(row * p.dim)),
        first_(p.first.from(row * p.dim)),
        second_(p.second.from(row * p.dim)),
        c_(c),
        rate_(c.learning_rate) {
    if (p.row_count && p.row_count[row] > 0) c_.coupled_decay *= c.halflife / p.row_count[row];
  }

  // The gradient with its weight decay.
  template <class Columns, class V>
  JSPARSE_HOST_DEVICE V decayed(const Columns& columns, V gradient) const {
    return gradient + term(c_.coupled_decay, columns.load(param_));
  }

  // For a row-wise second moment.
  JSPARSE_HOST_DEVICE void set_rate(A rate) { rate_ = rate; }

  template <class Columns, class V>
  JSPARSE_HOST_DEVICE void apply(const Columns& columns, V decayed_gradient) const {
    const V g = decayed_gradient, w = columns.load(param_);
    V direction = g, rate = rate_ - V{};
    if (first_) {
      const V first = term(c_.first_decay, columns.load(first_)) + c_.first_gain * g;
      columns.store(first_, first);
      direction = term(c_.first_weight, first) + term(c_.gradient_weight, g);
    }
    if (second_) {
      const V second = next_second(c_, columns.load(second_), g * g);
      columns.store(second_, stored_second(c_, second));
      rate = rate_for<Columns>(c_, second);
    }
    columns.store(param_, w - (rate * direction + term(c_.decoupled_decay, w)));
  }

 private:
  Variable<A> param_, first_, second_;
  Coefficients<A> c_;
  A rate_;
};

// For one thread, once all that share the row have constructed their RowUpdate.
template <class A>
JSPARSE_HOST_DEVICE void count_visit(const UpdateRows<A>& p, int64_t row) {
  if (!p.row_count) return;
  const int64_t idle = int64_t{*p.step} - p.last_seen[row];
  const A kept = idle > 0 ? std::exp2(-static_cast<A>(idle) / p.coefficients->halflife) : A{1};
  p.row_count[row] = 1 + kept * p.row_count[row];
  if (idle > 0) p.last_seen[row] = *p.step;
}

}  // namespace jsparse
