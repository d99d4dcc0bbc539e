#include "core/export.h"

// A jaxlib older than these headers refuses to start, so Python asks before registering anything.
JSPARSE_EXPORT const char* jsparse_jaxlib_version() { return JSPARSE_JAXLIB_VERSION; }
