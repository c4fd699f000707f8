/* The record of the machines that headroom has started. */
#include <stdlib.h>

#include "lib/scale/internal.h"

const char *machine_state_name(enum machine_state state)
{
    static const char *const names[MACHINE_STATES] = { "ordered", "unsure",   "failed",   "booting",
                                                       "up",      "draining", "removing", "gone" };
    return names[state];
}

struct machine *machine_add(struct scaler *scaler, const char *name, const char *template)
{
    struct machine *machine = xcalloc(1, sizeof *machine);
    text_copy(machine->name, sizeof machine->name, name);
    text_copy(machine->host, sizeof machine->host, name);
    text_copy(machine->template, sizeof machine->template, template);
    machine->started_ms = machine->state_ms = machine->idle_ms = machine->seen_ms = scaler->now_ms;
    free(map_put(&scaler->machines, machine->name, machine));
    scaler->changed = true;
    return machine;
}

void machine_move(struct scaler *scaler, struct machine *machine, enum machine_state state)
{
    machine->state = state;
    machine->state_ms = scaler->now_ms;
    scaler->changed = true;
    scaler->hooks.host_changed(scaler->context, machine->host);
}

void machine_forget(struct scaler *scaler, struct machine *machine)
{
    map_remove(&scaler->machines, machine->name);
    scaler->changed = true;
    scaler->hooks.host_changed(scaler->context, machine->host);
    free(machine);
}

bool machine_exists(const struct machine *machine)
{
    return machine->state != MACHINE_FAILED && machine->state != MACHINE_GONE;
}

struct host_view machine_view(const struct scaler *scaler, const struct machine *machine)
{
    struct host_view view = { 0 };
    struct scale_host host = scaler->hooks.host(scaler->context, machine->host);
    if (host.sched)
        sched_view_host(scaler->sched, host.sched, &view);
    return view;
}

int64_t scale_count(const struct scaler *scaler)
{
    int64_t count = 0;
    for (struct map_walk w = map_walk(&scaler->machines); map_next(&w);)
        count += machine_exists(w.value);
    return count;
}

/* The newest, since a provider may give a new machine the host name of one that has gone. */
static const struct machine *machine_of(const struct scaler *scaler, const char *host)
{
    const struct machine *newest = NULL;
    for (struct map_walk w = map_walk(&scaler->machines); map_next(&w);)
        if (text_equals(((const struct machine *)w.value)->host, host))
            newest = w.value;
    return newest;
}

const struct host_template *scale_template(const struct scaler *scaler, const char *host)
{
    const struct machine *machine = machine_of(scaler, host);
    return machine ? config_template(scaler->config, machine->template) : NULL;
}

bool scale_drains(const struct scaler *scaler, const char *host)
{
    const struct machine *machine = machine_of(scaler, host);
    return machine && machine->state >= MACHINE_DRAINING;
}

int64_t *template_number(struct scaler *scaler, const char *template)
{
    int64_t *number = map_get(&scaler->numbers, template);
    if (!number) {
        number = xcalloc(1, sizeof *number);
        map_put(&scaler->numbers, template, number);
    }
    return number;
}
