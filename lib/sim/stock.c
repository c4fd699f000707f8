/* What Celery does by itself: tasks start in order, each on the host with the most free slots,
 * whatever they need. A sched only adds up the charges. */
#include <stdlib.h>

#include "lib/sim/replay.h"

struct stock_run {
    size_t host;
    struct sched_lease *lease;
};

static size_t freest(const int64_t *free_slots, size_t count)
{
    size_t best = 0;
    for (size_t i = 1; i < count; i++)
        if (free_slots[i] > free_slots[best])
            best = i;
    return best;
}

void stock_replay(struct replay *replay)
{
    /* With the autoscaler, as many hosts as there ever were at once are there from the start. */
    size_t count = replay->most_hosts;
    struct sched *sched = sched_new(replay->config);
    int64_t *free_slots = xcalloc(count, sizeof *free_slots);
    for (size_t i = 0; i < count; i++) {
        replay_open_host(replay, sched, replay->hosts[i]);
        free_slots[i] = replay->hosts[i]->slots;
    }

    struct stock_run *runs = xcalloc(replay->trace->count, sizeof *runs);
    int64_t now_ms = 0;
    for (size_t i = 0; count > 0 && i < replay->trace->count; i++) {
        const struct trace_task *task = &replay->trace->tasks[i];
        now_ms = MAX(now_ms, task->task.since_ms);
        if (free_slots[freest(free_slots, count)] == 0)
            now_ms = MAX(now_ms, agenda_next_ms(&replay->endings));
        for (struct stock_run *run; (run = agenda_take(&replay->endings, now_ms));) {
            sched_release(sched, run->lease, -1);
            free_slots[run->host]++;
        }

        runs[i].host = freest(free_slots, count);
        free_slots[runs[i].host]--;
        struct replay_host *host = replay->hosts[runs[i].host];
        runs[i].lease = sched_charge(sched, host->worker, &task->task, NULL, now_ms);
        agenda_add(&replay->endings, now_ms + task->run_ms, &runs[i]);
        replay->stock_makespan_ms = MAX(replay->stock_makespan_ms, now_ms + task->run_ms);

        struct host_view view;
        sched_view_host(sched, host->sched, &view);
        host->stock_peak_bytes = MAX(host->stock_peak_bytes, view.reserved_bytes);
    }
    agenda_free(&replay->endings);
    sched_free(sched);
    free(runs);
    free(free_slots);
}
