#include "lib/sim/backlog.h"

#include <stdlib.h>

static struct hold_line *find_line(struct backlog *backlog, const struct sched_task *task)
{
    buf_truncate(&backlog->key, 0);
    sched_class_key(backlog->sched, task, &backlog->key);
    struct hold_line *line = map_get(&backlog->lines, backlog->key.data);
    if (!line) {
        line = xcalloc(1, sizeof *line + backlog->key.len + 1);
        memcpy(line->key, backlog->key.data, backlog->key.len);
        line->class = sched_class_add(backlog->sched, line);
        map_put(&backlog->lines, line->key, line);
    }
    return line;
}

static void remove_line(struct backlog *backlog, struct hold_line *line)
{
    sched_class_remove(backlog->sched, line->class);
    map_remove(&backlog->lines, line->key);
    free(line);
}

static void append(struct backlog *backlog, struct hold_line *line, struct held *held)
{
    held->next = NULL;
    *(line->first ? &line->last->next : &line->first) = held;
    line->last = held;
    line->count++;
    backlog->count++;
}

static void show_head(struct backlog *backlog, struct hold_line *line)
{
    if (line->first)
        sched_class_set(backlog->sched, line->class, &line->first->task, line->count);
    else
        remove_line(backlog, line);
}

void backlog_add(struct backlog *backlog, struct held *held)
{
    struct hold_line *line = find_line(backlog, &held->task);
    append(backlog, line, held);
    show_head(backlog, line);
}

bool backlog_admit(struct backlog *backlog, int64_t now_ms, struct admitted *admitted)
{
    struct placement placement;
    struct sched_lease *lease = sched_next(backlog->sched, now_ms, &placement);
    if (!lease)
        return false;
    struct hold_line *line = placement.class_owner;
    *admitted = (struct admitted){ line->first, lease, placement.worker_owner };
    line->first = line->first->next;
    line->count--;
    backlog->count--;
    show_head(backlog, line);
    return true;
}

/* A task, and where it stood among those that arrived in the same millisecond. */
struct taken {
    struct held *held;
    size_t order;
};

static int compare_arrivals(const void *left, const void *right)
{
    const struct taken *a = left;
    const struct taken *b = right;
    if (a->held->task.since_ms != b->held->task.since_ms)
        return a->held->task.since_ms < b->held->task.since_ms ? -1 : 1;
    return (a->order > b->order) - (a->order < b->order);
}

void backlog_sort_again(struct backlog *backlog)
{
    struct taken *taken = xcalloc((size_t)backlog->count, sizeof *taken);
    size_t count = 0;
    for (struct map_walk w = map_walk(&backlog->lines); map_next(&w);) {
        struct hold_line *line = w.value;
        for (struct held *held = line->first; held; held = held->next, count++)
            taken[count] = (struct taken){ held, count };
        line->first = NULL;
        line->count = 0;
    }
    backlog->count = 0;

    qsort(taken, count, sizeof *taken, compare_arrivals);
    for (size_t i = 0; i < count; i++)
        append(backlog, find_line(backlog, &taken[i].held->task), taken[i].held);
    for (struct map_walk w = map_walk(&backlog->lines); map_next(&w);)
        show_head(backlog, w.value);
    free(taken);
}

void backlog_free(struct backlog *backlog)
{
    for (struct map_walk w = map_walk(&backlog->lines); map_next(&w);)
        remove_line(backlog, w.value);
    buf_free(&backlog->key);
}
