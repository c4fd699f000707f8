/* Where tasks wait. A line is one class's hold queue, as the scheduler knows it. Whenever a line
 * may hold a task that no longer belongs there (after a reload, a revocation, an expiry, or a
 * change in which hosts there are) the whole line is sorted again, through intake. */
#pragma once

#include "proxy/scheduler/leases.h"

struct draining {
    bool on;
    bool again; /* what has passed intake already must do so once more */
};

/* A managed queue. */
struct queue {
    struct scheduler *scheduler;
    char *name;
    struct line **lines; /* by slot; NULL where it is free */
    size_t slot_count;
    bool found;      /* the broker has said which slots are in use */
    bool has_parked; /* or has had, in this term */
    int64_t running;
    int64_t delayed;
    bool delayed_changed;
    char delayed_cursor[24]; /* how far its index has been checked; "" while a check is under way */
    struct draining draining_parked;
    struct draining draining_delayed;
};

struct line {
    struct queue *queue;
    unsigned slot;
    int priority;
    char *key;                  /* NULL while it is being sorted again */
    struct sched_class *placed; /* likewise */
    struct window window;
    struct ledger_name index; /* the ledger's hash of its tickets, by id */

    bool has_head;
    struct ticket head;
    struct sizing sizing;

    /* Of the tasks that have been filed in it. */
    int64_t least_bytes;
    int64_t most_bytes;
    int64_t expires_ms; /* the earliest, or 0 */
    bool stored;
    bool changed;

    bool needs_sorting;
    uint64_t batch; /* the last of intake that touched it */
    int64_t made_ms;
    int64_t used_ms;
};

/* NULL at MAX_QUEUES, or for a name that is too long. */
struct queue *queue_get(struct scheduler *scheduler, const char *name);
void queues_add_configured(struct scheduler *scheduler);

/* Enter a delayed task in the ledger's index, or with no ticket remove it. */
void queue_index_delayed(struct queue *queue, const char *id, const char *ticket);
void queues_watch(struct scheduler *scheduler);
void queue_purged(struct queue *queue);
void queue_drain(struct queue *queue, enum place_kind kind);
void queue_release(struct queue *queue);
void queues_count_delayed(struct scheduler *scheduler);
void queues_review(struct scheduler *scheduler, int64_t now_ms);
void queues_store_all(struct scheduler *scheduler);
void queues_free(struct scheduler *scheduler);

/* The broker's handlers, whose context is the scheduler. */
void queues_on_found(void *context, const char *name, const int64_t *counts, size_t slot_count);
void queues_on_drained(void *context, const struct place *place);
void lines_on_peeked(void *context, const struct place *hold, int64_t length,
                     const struct span *tickets, size_t count);

/* The line for a task's class, new if need be; NULL at MAX_CLASSES. */
struct line *line_for(struct queue *queue, const struct ticket *ticket,
                      const struct sizing *sizing);
struct line *line_at(struct scheduler *scheduler, const struct place *hold);
struct place line_place(const struct line *line);

/* A task has been moved to the line's hold queue. */
void line_filed(struct line *line, const struct ticket *ticket, struct span text, int64_t bytes);

/* Tell placement the line's head and length. */
void line_show(struct line *line);

/* Ask the broker for what the window lacks, and write the line's record if it has changed. */
void line_sync(struct line *line);

void line_restore(struct scheduler *scheduler, struct span field, struct span record);
void line_found(struct queue *queue, unsigned slot, int64_t length);
void line_sort_again(struct line *line);
void line_review(struct line *line, int64_t now_ms);
void line_remove(struct line *line);
void line_free(struct line *line);

/* The rules have changed. */
void lines_sort_all(struct scheduler *scheduler);
