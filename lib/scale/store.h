/* The autoscaler's state as JSON: for the ledger, and for the stats. */
#pragma once

#include <jansson.h>

#include "lib/scale/scale.h"

json_t *scale_save(const struct scaler *scaler);

/* Into a new scaler. What cannot be read is left out. */
void scale_restore(struct scaler *scaler, const json_t *saved, int64_t now_ms);

json_t *scale_report(const struct scaler *scaler);
