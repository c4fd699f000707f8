/* Following each machine from its boot to its drain. One that runs a task is never removed. */
#include "lib/scale/internal.h"

static void start_removal(struct scaler *scaler, struct machine *machine, const char *why,
                          int64_t ms)
{
    machine_move(scaler, machine, MACHINE_REMOVING);
    scale_decide(scaler, "removing %s: %s %s", machine->name, why, duration_text(ms).text);
}

static bool may_remove(const struct scaler *scaler, const struct machine *machine)
{
    const struct autoscale *settings = &scaler->config->autoscale;
    return settings->provider && !settings->dry_run && !machine->in_call &&
           !scaler->hooks.host(scaler->context, machine->host).own;
}

static void watch(struct scaler *scaler, struct machine *machine)
{
    int64_t boot_timeout_ms = scaler->config->autoscale.boot_timeout_ms;
    struct host_view view = machine_view(scaler, machine);
    bool idle = view.running == 0 && view.activity == machine->activity;
    machine->activity = view.activity;
    if (!idle || machine->state < MACHINE_UP)
        machine->idle_ms = scaler->now_ms;
    if (view.slots > 0)
        machine->seen_ms = scaler->now_ms;
    bool missed = scale_elapsed(scaler, machine->seen_ms, boot_timeout_ms);

    switch (machine->state) {
    case MACHINE_UNSURE:
    case MACHINE_FAILED:
    case MACHINE_BOOTING:
        if (view.slots > 0)
            machine_move(scaler, machine, MACHINE_UP);
        else if (missed && machine->state == MACHINE_FAILED)
            machine_forget(scaler, machine);
        else if (missed && machine->state == MACHINE_BOOTING && idle && may_remove(scaler, machine))
            start_removal(scaler, machine, "no worker appeared within", boot_timeout_ms);
        break;
    case MACHINE_UP:
        if (missed && idle && may_remove(scaler, machine))
            start_removal(scaler, machine, "it has had no live worker for", boot_timeout_ms);
        break;
    case MACHINE_DRAINING:
        if (!idle || !may_remove(scaler, machine))
            machine_move(scaler, machine, MACHINE_UP);
        else
            start_removal(scaler, machine, "it is empty, and has been idle for",
                          scaler->now_ms - machine->idle_ms);
        break;
    case MACHINE_GONE:
        if (view.slots == 0 && view.running == 0)
            machine_forget(scaler, machine);
        break;
    default:
        break;
    }
}

void scale_watch(struct scaler *scaler)
{
    for (struct map_walk w = map_walk(&scaler->machines); map_next(&w);)
        watch(scaler, w.value);
}

void scale_pause(struct scaler *scaler, int64_t now_ms)
{
    for (struct map_walk w = map_walk(&scaler->machines); map_next(&w);) {
        struct machine *machine = w.value;
        machine->idle_ms = machine->seen_ms = now_ms;
        if (machine->state == MACHINE_DRAINING)
            machine_move(scaler, machine, MACHINE_UP);
    }
}

static bool is_due_to_go(const struct scaler *scaler, const struct machine *machine)
{
    const struct autoscale *settings = &scaler->config->autoscale;
    int64_t period_ms = settings->billing_period_ms;
    bool paid_time_ends = period_ms == 0 || (scaler->now_ms - machine->started_ms) % period_ms >=
                                                period_ms - settings->billing_margin_ms;
    return machine->state == MACHINE_UP && machine->idle_ms < scaler->now_ms &&
           scale_elapsed(scaler, machine->idle_ms, settings->idle_ms) && paid_time_ends &&
           !scaler->hooks.host(scaler->context, machine->host).own;
}

static void drain(struct scaler *scaler, struct machine *machine)
{
    if (scaler->config->autoscale.dry_run) {
        scale_decide(scaler, "would remove %s (dry run): it has been idle for %s", machine->name,
                     duration_text(scaler->now_ms - machine->idle_ms).text);
        machine->idle_ms = scaler->now_ms;
    } else {
        machine_move(scaler, machine, MACHINE_DRAINING);
    }
}

void scale_shrink(struct scaler *scaler)
{
    /* A machine that is still booting may never come, so it stands in for none that works. */
    int64_t surplus = -scaler->config->autoscale.min_hosts;
    for (struct map_walk w = map_walk(&scaler->machines); map_next(&w);)
        surplus += ((const struct machine *)w.value)->state == MACHINE_UP;

    bool drained = false;
    for (struct map_walk w = map_walk(&scaler->machines); surplus > 0 && map_next(&w);) {
        struct machine *machine = w.value;
        struct sched_host *host = scaler->hooks.host(scaler->context, machine->host).sched;
        if (is_due_to_go(scaler, machine) && (!host || sched_host_is_spare(scaler->sched, host))) {
            drain(scaler, machine);
            drained = true;
            surplus--;
        }
    }
    if (drained || scaler->config->autoscale.dry_run)
        return;

    /* One at a time, or two idle machines would pass a guarantee back and forth. */
    for (struct map_walk w = map_walk(&scaler->machines); surplus > 0 && map_next(&w);) {
        const struct machine *machine = w.value;
        struct sched_host *host = scaler->hooks.host(scaler->context, machine->host).sched;
        if (host && is_due_to_go(scaler, machine) && sched_host_vacate(scaler->sched, host))
            return;
    }
}
