/* Room that an operator has set aside, with no task. A reservation is
 * {"host", "memory", "cpus", "expires"}. */
#pragma once

#include "proxy/scheduler/state.h"

void reservation_set(struct scheduler *scheduler, const char *name, json_t *reservation);
bool reservation_remove(struct scheduler *scheduler, const char *name);
void reservations_expire(struct scheduler *scheduler, int64_t now_ms);
void reservations_store_all(struct scheduler *scheduler);
void reservations_free(struct scheduler *scheduler);
