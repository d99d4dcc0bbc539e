#pragma once
#include <cstdint>
#include <cstdlib>
inline int64_t knob(const char* n, int64_t d) {
  char b[32] = "K_";
  __builtin_strcat(b, n);
  const char* s = getenv(b);
  return s ? atol(s) : d;
}
