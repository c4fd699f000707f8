#include "proxy/scheduler/autoscale.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

struct autoscaler *autoscale_open(struct scheduler *s) { return NULL; }
void autoscale_close(struct autoscaler *a) {}
void autoscale_restore(struct autoscaler *a, struct span f, struct span v) {}
void autoscale_store_all(struct autoscaler *a) {}
void autoscale_tick(struct autoscaler *a, int64_t n) {}
void autoscale_add_stats(struct autoscaler *a, json_t *stats) {}
