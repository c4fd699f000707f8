#include "lib/agent/census.h"

#include <stdlib.h>

#include "lib/base/units.h"

#define EXAMINE_EVERY_MS 2000

/* The dear reading walks every page, and stalls the agent meanwhile. */
#define MOST_EXAMINED_BYTES (16 * GIB)

/* Where `pid` is, or belongs. */
static size_t position(const struct census *census, int64_t pid)
{
    size_t low = 0, high = census->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (census->items[middle]->pid < pid)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct proc *census_find(const struct census *census, int64_t pid)
{
    size_t at = position(census, pid);
    struct proc *process = at < census->count ? census->items[at] : NULL;
    return process && process->pid == pid && !process->ended ? process : NULL;
}

/* It goes before an ended entry of the same pid, which others may point at until the sweep. */
static struct proc *add(struct census *census, int64_t pid, int64_t start_ms)
{
    size_t at = position(census, pid);
    census->items = array_grow(census->items, census->count, sizeof(struct proc *));
    memmove(census->items + at + 1, census->items + at,
            (census->count++ - at) * sizeof(struct proc *));
    census->items[at] = xmalloc(sizeof(struct proc));
    *census->items[at] = (struct proc){ .pid = pid, .start_ms = start_ms };
    return census->items[at];
}

struct proc *census_note(struct census *census, int64_t pid, const struct process_stat *stat,
                         int64_t start_ms)
{
    struct proc *process = census_find(census, pid);
    if (process && (stat->ended || process->start_ms != start_ms)) {
        process->ended = true;
        process = NULL;
    }
    if (stat->ended || (!process && census->count >= MAX_CENSUS))
        return NULL;
    if (!process)
        process = add(census, pid, start_ms);
    process->parent_pid = stat->parent_pid;
    process->forked = stat->forked;
    return process;
}

static void free_process(struct proc *process)
{
    free(process->confinement);
    free(process);
}

void census_sweep(struct census *census)
{
    size_t kept = 0;
    for (size_t i = 0; i < census->count; i++) {
        if (census->items[i]->ended)
            free_process(census->items[i]);
        else
            census->items[kept++] = census->items[i];
    }
    census->count = kept;

    for (size_t i = 0; i < census->count; i++) {
        struct proc *process = census->items[i];
        struct proc *parent = census_find(census, process->parent_pid);
        /* A younger one has only taken over the pid of the real parent. */
        process->parent = parent && parent->start_ms <= process->start_ms ? parent : NULL;
    }
}

void census_free(struct census *census)
{
    for (size_t i = 0; i < census->count; i++)
        free_process(census->items[i]);
    free(census->items);
    *census = (struct census){ 0 };
}

/* A worker's main process is charged in full, even if it forked itself into the background. */
static bool may_inherit(const struct proc *process)
{
    return process->forked && process->parent && process->parent->root;
}

void process_measure(struct proc *process, int64_t resident_bytes, int64_t anonymous_bytes)
{
    if (!may_inherit(process))
        process->inherited_bytes = 0;
    else if (!process->measured)
        process->inherited_bytes = process->parent->anonymous_bytes;
    process->inherited_bytes = MIN(process->inherited_bytes, anonymous_bytes);
    process->resident_bytes = resident_bytes;
    process->anonymous_bytes = anonymous_bytes;
    process->measured = true;
}

/* Pages that it shares with its own forks would pass for inherited, and be counted nowhere. */
static bool worth_examining(const struct proc *process)
{
    return process->root && !process->ended && may_inherit(process) && !process->has_forks &&
           process->resident_bytes <= MOST_EXAMINED_BYTES &&
           (!process->examined_ms || process->inherited_bytes > process->anonymous_bytes / 50);
}

struct proc *census_next_to_examine(const struct census *census, int64_t now_ms)
{
    struct proc *next = NULL;
    for (size_t i = 0; i < census->count; i++) {
        struct proc *process = census->items[i];
        if (!worth_examining(process) || (next && next->examined_ms <= process->examined_ms))
            continue;
        if (!process->examined_ms ||
            (process->root->task && now_ms - process->examined_ms >= EXAMINE_EVERY_MS))
            next = process;
    }
    return next;
}
