/* What a configuration means, with its defaults filled in and no secret. */
#pragma once

#include <jansson.h>

#include "lib/config/config.h"

/* For people: append lines, each ending in a newline. */
void meaning_describe(const struct config *config, struct buf *out);

/* For programs: a new object. Sizes are in bytes, and durations in seconds. */
json_t *meaning_json(const struct config *config);
