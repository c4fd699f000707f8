/* The autoscaler in a replay. Its provider answers at once, and machines boot in a fixed time. */
#include <stdlib.h>

#include "lib/sim/replay.h"

enum {
    STEP_MS = 1000
};

struct cloud {
    struct replay *replay;
    struct config config; /* a shallow copy that is no dry run */
    struct scaler *scaler;
    struct map hosts; /* that exist, by name */
    struct agenda boots;
    struct scale_line *lines;
    int64_t step_ms;
};

static struct scale_host find_host(void *context, const char *name)
{
    const struct replay_host *host = map_get(&((struct cloud *)context)->hosts, name);
    return (struct scale_host){ .sched = host ? host->sched : NULL };
}

static const struct scale_line *list_lines(void *context, size_t *count)
{
    struct cloud *cloud = context;
    *count = 0;
    for (struct map_walk w = map_walk(&cloud->replay->backlog.lines); map_next(&w);) {
        const struct hold_line *line = w.value;
        *ARRAY_PUSH(cloud->lines, *count) =
            (struct scale_line){ line->class, line->first->task, line->count };
    }
    return cloud->lines;
}

static void host_changed(void *context, const char *name)
{
    struct cloud *cloud = context;
    struct sched_host *host = find_host(cloud, name).sched;
    if (host)
        sched_host_set_gate(cloud->replay->sched, host,
                            scale_drains(cloud->scaler, name) ? HOST_DRAINING : HOST_OPEN);
}

struct cloud *cloud_new(struct replay *replay)
{
    static const struct scale_hooks hooks = { find_host, list_lines, host_changed, NULL };
    struct cloud *cloud = xcalloc(1, sizeof *cloud);
    cloud->replay = replay;
    cloud->config = *replay->config;
    cloud->config.autoscale.dry_run = false;
    cloud->scaler = scale_new(&cloud->config, replay->sched, &hooks, cloud);
    for (size_t i = 0; i < replay->host_count; i++)
        map_put(&cloud->hosts, replay->hosts[i]->name, replay->hosts[i]);
    return cloud;
}

void cloud_free(struct cloud *cloud)
{
    if (!cloud)
        return;
    scale_free(cloud->scaler);
    map_clear(&cloud->hosts, NULL);
    agenda_free(&cloud->boots);
    free(cloud->lines);
    free(cloud);
}

static void answer(struct cloud *cloud, struct scale_call call)
{
    struct replay *replay = cloud->replay;
    struct buf output = { 0 };
    if (call.verb == SCALE_UP) {
        const struct host_template *template =
            config_template(&cloud->config, call.machine->template);
        struct replay_host *host = replay_add_host(replay, call.machine->name, &template->capacity,
                                                   template, template->slots);
        host->scaled = true;
        map_put(&cloud->hosts, host->name, host);
        agenda_add(&cloud->boots, replay->now_ms + replay->boot_ms, host);
        replay->most_hosts = MAX(replay->most_hosts, map_count(&cloud->hosts));
    } else if (call.verb == SCALE_DOWN) {
        replay_close_host(replay, map_remove(&cloud->hosts, call.machine->name));
    } else {
        for (struct map_walk w = map_walk(&cloud->hosts); map_next(&w);)
            if (((const struct replay_host *)w.value)->scaled)
                buf_printf(&output, "%s\n", w.key);
    }
    scale_call_done(cloud->scaler, call, true, buf_span(&output), replay->now_ms);
    buf_free(&output);
}

static bool is_draining(const struct scaler *scaler)
{
    for (struct map_walk w = map_walk(&scaler->machines); map_next(&w);)
        if (((const struct machine *)w.value)->state == MACHINE_DRAINING)
            return true;
    return false;
}

void cloud_step(struct cloud *cloud)
{
    struct replay *replay = cloud->replay;
    size_t hosts_before = map_count(&cloud->hosts);
    bool booted = false;
    for (struct replay_host *host; (host = agenda_take(&cloud->boots, replay->now_ms));
         booted = true)
        if (host->until_ms == INT64_MAX)
            replay_open_host(replay, replay->sched, host);

    if (replay->now_ms >= cloud->step_ms) {
        scale_step(cloud->scaler, replay->now_ms);
        struct scale_call call;
        while (scale_next_call(cloud->scaler, &call))
            answer(cloud, call);
        int64_t interval_ms = MAX(MIN(cloud->config.autoscale.interval_ms, INT32_MAX), 1);
        cloud->step_ms =
            replay->now_ms + (is_draining(cloud->scaler) ? MIN(STEP_MS, interval_ms) : interval_ms);
    }
    /* What fits a present host may have changed. */
    if (booted || map_count(&cloud->hosts) < hosts_before)
        backlog_sort_again(&replay->backlog);
}

int64_t cloud_wake_ms(const struct cloud *cloud)
{
    return MIN(cloud->step_ms, agenda_next_ms(&cloud->boots));
}
