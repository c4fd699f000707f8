/* Reads the memory and CPUs of the machine, or of the container that the agent runs in. */
#pragma once

#include "lib/agent/report.h"

struct gauge;

/* The limits of `memory_cgroup` and of the cgroups above it count; if it is NULL, the agent's own.
 */
struct gauge *gauge_open(const char *memory_cgroup, struct error *err);
void gauge_close(struct gauge *gauge);

void gauge_read_memory(struct gauge *gauge, int64_t now_ms, struct host_memory *memory);

/* The memory and CPUs that this process could use. False if /proc does not say. */
bool gauge_capacity(struct capacity *capacity);

/* Set the report's CPUs, from those in `offered`. */
void gauge_read_cpus(struct gauge *gauge, const struct cores *offered, struct report *report);
