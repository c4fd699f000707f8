#include "lib/sim/summary.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define HOUR_MS (3600 * 1000.0)

struct totals {
    double bytes;
    double cpu_millis; /* INFINITY if some host has no limit */
    double slots;
    double large_hosts; /* that have over half of the memory of the largest */
};

static int64_t largest_host_bytes(const struct replay *replay)
{
    int64_t largest = 0;
    for (size_t i = 0; i < replay->host_count; i++)
        largest = MAX(largest, capacity_for_tasks(replay->hosts[i]->capacity));
    return largest;
}

static struct totals totals_at(const struct replay *replay, int64_t ms, int64_t largest)
{
    struct totals sum = { 0 };
    for (size_t i = 0; i < replay->host_count && replay->hosts[i]->from_ms <= ms; i++) {
        const struct replay_host *host = replay->hosts[i];
        if (host->until_ms <= ms)
            continue;
        sum.bytes += (double)capacity_for_tasks(host->capacity);
        sum.cpu_millis +=
            host->capacity->cpu_millis ? (double)host->capacity->cpu_millis : INFINITY;
        sum.slots += (double)host->slots;
        sum.large_hosts += capacity_for_tasks(host->capacity) > largest / 2;
    }
    return sum;
}

static struct totals most_at_once(const struct replay *replay, int64_t largest)
{
    struct totals most = { 0 };
    for (size_t i = 0; i < replay->host_count; i++) {
        if (i > 0 && replay->hosts[i]->from_ms == replay->hosts[i - 1]->from_ms)
            continue;
        struct totals then = totals_at(replay, replay->hosts[i]->from_ms, largest);
        most =
            (struct totals){ MAX(most.bytes, then.bytes), MAX(most.cpu_millis, then.cpu_millis),
                             MAX(most.slots, then.slots), MAX(most.large_hosts, then.large_hosts) };
    }
    return most;
}

static void raise_bound(struct lower_bound *bound, double work, double rate, const char *cause)
{
    if (rate > 0 && work / rate > (double)bound->ms)
        *bound = (struct lower_bound){ (int64_t)(work / rate), cause };
}

struct lower_bound summary_lower_bound(const struct replay *replay)
{
    int64_t largest = largest_host_bytes(replay);
    struct lower_bound bound = { 0, "the task that can end last" };
    struct totals work = { 0 };
    for (const struct replay_task *task = replay->tasks;
         task < replay->tasks + replay->trace->count; task++) {
        if (task->started_ms < 0)
            continue;
        const struct request *request = task->held.task.request;
        double ms = (double)task->run_ms;
        bound.ms = MAX(bound.ms, task->held.task.since_ms + task->run_ms);
        work.bytes += ms * (double)request->memory_bytes;
        work.cpu_millis += ms * (double)request->cpu_millis;
        work.slots += ms;
        work.large_hosts += request->memory_bytes > largest / 2 ? ms : 0;
    }
    struct totals most = most_at_once(replay, largest);
    raise_bound(&bound, work.bytes, most.bytes, "memory");
    raise_bound(&bound, work.cpu_millis, most.cpu_millis, "CPUs");
    raise_bound(&bound, work.slots, most.slots, "slots");
    raise_bound(&bound, work.large_hosts, most.large_hosts, "tasks too large to share a host");
    return bound;
}

struct wait {
    const char *role; /* "" unless grouped by it */
    int64_t size_top; /* -1 unless grouped by it */
    int64_t ms;
};

/* 0, 256M, 1G, 4G and so on. */
static int64_t size_top(int64_t bytes)
{
    int64_t top = 256 * MIB;
    while (top < bytes)
        top *= 4;
    return bytes ? top : 0;
}

static int compare_groups(const struct wait *a, const struct wait *b)
{
    if (a->size_top != b->size_top)
        return a->size_top < b->size_top ? -1 : 1;
    return strcmp(a->role, b->role);
}

static int compare_waits(const void *left, const void *right)
{
    const struct wait *a = left;
    const struct wait *b = right;
    int order = compare_groups(a, b);
    return order ? order : (a->ms > b->ms) - (a->ms < b->ms);
}

static void name_group(struct wait_row *row, const struct wait *wait, enum wait_grouping grouping)
{
    if (grouping == WAITS_OF_ALL)
        text_copy(row->group, sizeof row->group, "all");
    else if (grouping == WAITS_BY_ROLE)
        text_copy(row->group, sizeof row->group, wait->role[0] ? wait->role : "(none)");
    else if (wait->size_top == 0)
        text_copy(row->group, sizeof row->group, "unsized");
    else
        (void)snprintf(row->group, sizeof row->group, "up to %s", size_text(wait->size_top).text);
}

/* By nearest rank. */
static int64_t percentile(const struct wait *sorted, size_t count, size_t percent)
{
    return sorted[(count * percent + 99) / 100 - 1].ms;
}

struct wait_row *summary_waits(const struct replay *replay, enum wait_grouping grouping,
                               size_t *count)
{
    struct wait *waits = xcalloc(replay->ran, sizeof *waits);
    size_t total = 0;
    for (size_t i = 0; i < replay->trace->count; i++) {
        const struct replay_task *task = &replay->tasks[i];
        const struct request *request = task->held.task.request;
        if (task->started_ms >= 0)
            waits[total++] = (struct wait){
                grouping == WAITS_BY_ROLE ? request->role : "",
                grouping == WAITS_BY_SIZE ? size_top(request->memory_bytes) : -1,
                task->started_ms - task->held.task.since_ms,
            };
    }
    qsort(waits, total, sizeof *waits, compare_waits);

    struct wait_row *rows = NULL;
    *count = 0;
    for (size_t first = 0, n; first < total; first += n) {
        const struct wait *group = &waits[first];
        for (n = 1; first + n < total && compare_groups(group, group + n) == 0;)
            n++;
        struct wait_row *row = ARRAY_PUSH(rows, *count);
        *row = (struct wait_row){ "",
                                  n,
                                  percentile(group, n, 50),
                                  percentile(group, n, 90),
                                  percentile(group, n, 99),
                                  percentile(group, n, 100) };
        name_group(row, group, grouping);
    }
    free(waits);
    return rows;
}

struct host_use summary_host(const struct replay *replay, const struct replay_host *host)
{
    int64_t until_ms = host->until_ms == INT64_MAX ? replay->makespan_ms : host->until_ms;
    double life_ms = (double)MAX(until_ms - host->from_ms, 0);
    double period_ms = host->scaled ? (double)replay->config->autoscale.billing_period_ms : 0;
    double working_ms = (double)MAX(MIN(until_ms, replay->makespan_ms) - host->from_ms, 1);
    double bytes = (double)capacity_for_tasks(host->capacity);
    double cpu_millis = (double)host->capacity->cpu_millis;
    return (struct host_use){
        .hours = life_ms / HOUR_MS,
        .billed = (period_ms > 0 ? ceil(life_ms / period_ms) * period_ms : life_ms) / HOUR_MS,
        .memory = bytes > 0 ? host->byte_ms / working_ms / bytes : 0,
        .cpus = cpu_millis > 0 ? host->cpu_milli_ms / working_ms / cpu_millis : 0,
    };
}
