/* The memory and CPUs of the machine, or of the container that the agent runs in. */
#pragma once

#include "lib/agent/report.h"

struct machine;

/* The limits of `memory_cgroup` and of the cgroups above it count; if it is NULL, the agent's own.
 */
struct machine *machine_open(const char *memory_cgroup, struct error *err);
void machine_close(struct machine *machine);

void machine_read_memory(struct machine *machine, int64_t now_ms, struct host_memory *memory);

/* The memory and CPUs that this process could use. False if /proc does not say. */
bool machine_capacity(struct capacity *capacity);

/* Set the report's CPUs, from those in `offered`. */
void machine_read_cpus(struct machine *machine, const struct cores *offered, struct report *report);
