/* The figures of a finished replay. */
#pragma once

#include "lib/sim/replay.h"

/* No schedule could run the tasks that ran, on the hosts that there were at once, any sooner. */
struct lower_bound {
    int64_t ms;
    const char *cause; /* "memory" */
};

struct lower_bound summary_lower_bound(const struct replay *replay);

struct wait_row {
    char group[LABEL_SIZE]; /* "reports", "4G to 16G" */
    size_t tasks;
    int64_t median_ms;
    int64_t p90_ms;
    int64_t p99_ms;
    int64_t longest_ms;
};

enum wait_grouping {
    WAITS_OF_ALL,
    WAITS_BY_ROLE,
    WAITS_BY_SIZE,
};

/* The caller frees the rows. */
struct wait_row *summary_waits(const struct replay *replay, enum wait_grouping grouping,
                               size_t *count);

struct host_use {
    double hours;  /* from its start to its removal; or to the last task's end, if it stays */
    double billed; /* the same in whole billing periods, if the autoscaler started it */
    double memory; /* the mean part that was charged, in its time up to the last task's end */
    double cpus;   /* 0 if they are not limited */
};

struct host_use summary_host(const struct replay *replay, const struct replay_host *host);
