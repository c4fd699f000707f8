/* Shell patterns, with * ? and [a-z]. A * also matches dots and slashes. */
#pragma once

#include <stdbool.h>

/* False for a plain name, which matches only itself. */
bool glob_is_pattern(const char *glob);

bool glob_matches(const char *glob, const char *text);

/* Ignoring case, as host names do. */
bool glob_matches_host(const char *glob, const char *text);
