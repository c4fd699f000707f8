#include "proxy/scheduler/agents.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

struct agents *agents_open(struct scheduler *s) { return NULL; }
void agents_close(struct agents *a) {}
void agents_restore_size(struct agents *a, struct span n, struct span r) {}
void agents_tick(struct agents *a, int64_t n) {}
const char *agents_channel(const struct agents *a) { return "headroom:agents"; }
void agents_on_report(struct agents *a, struct span m, int64_t n) {}
void agents_on_lease_started(struct agents *a, struct lease *l) {}
void agents_on_lease_end(struct agents *a, struct lease *l, bool k) {}
void agents_on_host_removed(struct agents *a, struct host *h) {}
int64_t agents_learned_size(struct agents *a, const char *t, int64_t s) { return s; }
void agents_add_stats(struct agents *a, const struct host *h, json_t *stats)
{
    json_object_set_new(stats, "agent", json_null());
    json_object_set_new(json_object_get(stats, "memory"), "available", json_null());
}
