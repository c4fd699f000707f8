/* What `headroom simulate` prints of a finished replay. */
#pragma once

#include <jansson.h>

#include "lib/sim/replay.h"

void simulate_report_print(const struct replay *replay);
json_t *simulate_report_json(const struct replay *replay);
