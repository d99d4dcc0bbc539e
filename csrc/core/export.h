#pragma once

// Marks the functions that Python looks up; every other symbol is hidden.
#define JSPARSE_EXPORT extern "C" __attribute__((visibility("default")))
