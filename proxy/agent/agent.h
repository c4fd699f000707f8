/* The host agent. At every beat it surveys the host, enforces its orders and reports:
 *
 *     scheduler -- orders, on a channel for this host --> agent -- /proc, affinity, cgroups
 *               <-- reports, on a channel for all agents --
 *
 * It needs no answer to go on reporting, and reaches nothing but the ledger's Redis. */
#pragma once

#include "lib/config/config.h"
#include "proxy/net/loop.h"

struct agent;

struct agent_options {
    const struct config *config; /* borrowed; only `state` and `state_prefix` are read */
    const char *host;
    const char *memory_cgroup; /* or NULL */
    const char *cpu_cgroup;    /* or NULL */
};

struct agent *agent_start(struct loop *loop, const struct agent_options *options,
                          struct error *err);

/* Undo every pin, quota and weight, and free the agent. */
void agent_stop(struct agent *agent);
