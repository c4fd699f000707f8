/* What the files of lib/sched share. No other module includes this.
 *
 *   place.c      the order of classes, and the best host for each
 *   judge.c      whether one task may start on one host
 *   claim.c      room kept for a task that has waited too long     } forecast.c says where room
 *   guarantee.c  where each role's guarantee sits (see stake.c)    } will be free first
 *   lease.c      charging and releasing (see segment.c, grant.c)
 *
 * A search that failed is not repeated. Whatever could let a task start on a host *touches* that
 * host, and a class remembers the last touch that it has seen, so it looks at newer ones only. */
#pragma once

#include <sys/queue.h>

#include "lib/base/map.h"
#include "lib/base/pace.h"
#include "lib/sched/room.h"
#include "lib/sched/view.h"

enum {
    REVIEW_MS = 1000,    /* between looks at what time alone can change */
    PIPELINE_DEPTH = 16, /* very short tasks on one slot */
    MOST_SLOTLESS = 128, /* on one worker, so that a backlog that expires stays in the broker */
    TIMED_RUNS = 16,
    TRUSTED_RUNS = 3, /* one run may have been a quick failure */
    ROLE_QUEUES = 8,
};

/* An original queue, interned so that it compares by address. */
struct sched_queue {
    unsigned refs;
    unsigned open_workers;
    char name[];
};

/* The recent run times of one task name. */
struct runtimes {
    int64_t typical_ms;
    int64_t shortest_ms;
    int64_t longest_ms;
    uint64_t runs;
    uint64_t improvements; /* how often it has come to promise an earlier end */
    unsigned quick_streak;
    struct pace ends;
    unsigned refs;
    TAILQ_ENTRY(runtimes) unused_link;
    int64_t recent_ms[TIMED_RUNS];
    char name[];
};

/* A task as placement sees it. */
struct demand {
    struct room size; /* without segments */
    bool plain;       /* memory, CPUs and a slot are all that it needs */
    bool needs_agent;
    struct sched_role *role;
    struct sched_queue *queue;
    struct runtimes *runtimes;
    const struct request *request; /* in a lease, NULL if plain */
};

/* A shared segment on one host, a reservation, or both under one name. */
struct segment {
    char name[LABEL_SIZE];
    int64_t bytes; /* the largest of its uses */
    bool is_reserved;
    struct room reserved;
    struct segment_use {
        const struct sched_role *role;
        int64_t bytes;
        unsigned count;
    } * uses;
    size_t use_count;
};

/* What one role has on one host. */
struct stake {
    struct sched_role *role;
    struct sched_host *host;
    unsigned leases;
    struct room used;
    struct room part;   /* of the guarantee: whole sets, or an idle piece of a total */
    struct room kept;   /* from other roles */
    struct room backed; /* how much of `kept` is really free */
    bool leaving;       /* kept only until its replacement is whole */
    LIST_ENTRY(stake) host_link;
    LIST_ENTRY(stake) hold_link; /* while `part` is not empty */
};

struct sched_role {
    struct role settings; /* owns its name */
    struct room guarantee;
    struct room limit;
    unsigned refs;
    struct room used;
    struct amounts resources_used;
    bool below_guarantee;
    double share;

    struct sched_class **line; /* by priority, then age */
    size_t line_count;
    const struct sched_class *limit_claim; /* the others leave room under the limit for this one */

    struct sched_queue *queues[ROLE_QUEUES]; /* where its tasks come from; none: not known yet */
    size_t queue_count;
    LIST_HEAD(, stake) holds;
    bool lent;
    bool search_due; /* look at every host for what is missing, not only at touched ones */
    uint64_t seen_touch;
};

struct claim {
    struct sched_class *class; /* NULL: the host is not claimed */
    uint64_t serial;
    int64_t bytes;       /* its head's private memory */
    int64_t deadline_ms; /* a task known to end by then may use the claimed room */
    struct room beside;  /* what others may take for good without delaying the claim */
};

struct sched_host {
    uint64_t touch;
    TAILQ_ENTRY(sched_host) link;
    struct room free; /* after leases, segments, reservations and measurement; may be negative */
    struct room kept; /* of that, for guarantees */
    struct claim claim;
    enum host_gate gate;
    bool has_capacity;
    bool is_listed;
    int64_t least_queued; /* of its workers */
    int64_t given_ms;     /* when it was last given a task */

    struct room capacity;
    struct room charged;  /* leases and segments */
    struct room aside;    /* reservations, beyond the segments that they share a charge with */
    struct room reserved; /* reservations in full */
    int64_t shared_bytes;

    int64_t available_bytes; /* -1: not measured */
    int64_t idle_bytes;
    int64_t growth_bytes;  /* what leases may still grow into */
    int64_t holding_bytes; /* what leases will give back */

    LIST_HEAD(, sched_worker) workers;
    LIST_HEAD(, sched_lease) leases;
    LIST_HEAD(, stake) stakes;
    unsigned lease_count;
    uint64_t activity;
    struct segment *segments;
    size_t segment_count;

    struct opening {
        int64_t bytes; /* free, and not kept */
        int64_t cpu_millis;
        uint64_t serial;
        struct sched_host *host;
    } opening; /* as listed in the sched's `openings` */

    bool can_limit_cpu;
    struct host_cpu *cpus; /* by node, then core */
    size_t cpu_count;
    struct amounts resources;
    char *name;
};

struct sched_worker {
    LIST_ENTRY(sched_worker) link;
    struct sched_host *host;
    void *owner;
    bool open;
    bool process_per_task;
    int64_t slots;
    int64_t busy;     /* leases that take a slot */
    int64_t quick;    /* those of them that are very short */
    int64_t slotless; /* the other leases */
    bool stocked;     /* it has been filled with very short tasks, and has not yet done half */
    struct sched_queue **queues;
    size_t queue_count;
};

struct sched_class {
    /* Every pass reads these, so they are kept together. */
    uint64_t seen_touch;   /* it fits no host touched this long ago; 0: unknown */
    int64_t old_from_ms;   /* from then on, being overtaken earns it a claim */
    int64_t claim_from_ms; /* from then on, it is owed one */
    struct sched_host *claimed;
    bool ready;   /* `head` may be admitted; if not, it only keeps the class's place */
    bool in_line; /* `head` is valid */
    bool limited; /* by its role, when last tried */
    struct demand head;

    int rank;
    int64_t since_ms;
    int64_t order_ms; /* `since_ms`, less any head start */
    int64_t count;
    uint64_t serial;
    void *owner;

    int64_t served_ms;          /* when it last had a task admitted */
    uint64_t seen_improvements; /* of its run times, at the last review */
    uint64_t claim_seen_touch;
    int64_t claim_retry_ms;
    enum fit fit;
    uint64_t fit_fleet; /* the sched's `fleet` when `fit` was found; 0: never */
    LIST_ENTRY(sched_class) link;
    struct request request;
};

struct sched_lease {
    LIST_ENTRY(sched_lease) link;
    struct sched_worker *worker;
    struct demand demand;
    int64_t admitted_ms;
    int64_t used_bytes; /* -1: not measured */
    bool quick;
    struct stake *stake;
    uint64_t beside_claim; /* the serial of the claim whose `beside` it took from */
    struct room beside;
    struct lease_extras {
        struct request request;
        struct grant grant;
        bool has_grant;
    } * extras; /* NULL if plain */
};

struct sched {
    const struct config *config;
    uint64_t serial;
    int64_t now_ms;
    bool settled;    /* the last pass found nothing, and nothing has happened since */
    int64_t wake_ms; /* when a settled sched has to look again */
    int64_t review_ms;

    TAILQ_HEAD(, sched_host) hosts; /* the last touched first */
    size_t host_count;
    uint64_t touch;
    uint64_t settled_touch; /* its value after the last pass that found nothing */
    uint64_t claims_seen_touch;
    struct opening *openings; /* hosts that could take a task, fullest first */
    size_t opening_count;
    struct map reservations; /* name -> host */

    /* What follows from the hosts' capacities and workers; see fit.c. */
    uint64_t fleet;       /* counts their changes */
    uint64_t total_fleet; /* its value when the totals were added up */
    struct room total;
    int64_t largest_bytes;
    struct amounts total_resources;
    struct capacity const **absent; /* of files and templates that no added host stands for */
    size_t absent_count;
    uint64_t absent_fleet;
    const struct sched_host *last_fit;

    struct map queues;
    struct map runtimes;
    TAILQ_HEAD(, runtimes) unused_runtimes;
    struct map roles_by_name;
    struct sched_role **roles; /* in the order of their turns */
    size_t role_count;
    LIST_HEAD(, sched_class) classes;
    size_t class_count;

    /* Classes that this pass could not place and that have no claim; room for all. */
    struct sched_class **passed;
    size_t passed_count;

    struct segment_view *segment_views;
    struct reservation_view *reservation_views;
};

/* demand.c */

/* `task->request` is borrowed. Undo with demand_close(). */
void demand_open(struct sched *sched, struct demand *demand, const struct sched_task *task);
void demand_copy(struct demand *to, const struct demand *from);
void demand_close(struct sched *sched, struct demand *demand);

/* What `request` takes, apart from segments; a pinned core counts as a whole CPU. */
struct room demand_size(const struct request *request);
bool demand_needs_agent(const struct request *request);

/* Its size on a host that holds none of its segments. */
struct room demand_whole(const struct demand *demand);
int64_t demand_segment_bytes(const struct request *request);

/* Add `sign` times `more` to `sum`. Names past the first MAX_AMOUNTS are left out. */
void amounts_accumulate(struct amounts *sum, const struct amounts *more, int sign);
bool amounts_are_same(const struct amounts *a, const struct amounts *b);

/* 0 if there is none of that name. */
int64_t amounts_value(const struct amounts *amounts, const char *name);

struct sched_queue *sched_queue_take(struct sched *sched, const char *name);
void sched_queue_drop(struct sched *sched, struct sched_queue *queue);

/* runtimes.c */

struct runtimes *runtimes_take(struct sched *sched, const char *name);
void runtimes_drop(struct sched *sched, struct runtimes *runtimes);
void runtimes_learn(struct runtimes *runtimes, int64_t ms, int64_t now_ms);
bool runtimes_are_quick(const struct runtimes *runtimes);

/* Such tasks are ending in a flood right now, and take less than a millisecond each. */
bool runtimes_are_streaming(const struct runtimes *runtimes, int64_t now_ms);

/* Whether history says that a run started now ends within `ms`. */
static inline bool runtimes_end_within(const struct runtimes *runtimes, int64_t ms)
{
    return runtimes->runs >= TRUSTED_RUNS && runtimes->longest_ms < ms;
}

/* host.c */

/* Work out what is free after any change. */
void sched_host_update(struct sched *sched, struct sched_host *host);
void sched_host_touch(struct sched *sched, struct sched_host *host);

/* After a change of capacity, abilities, gate or workers. */
void sched_host_changed(struct sched *sched, struct sched_host *host);

/* What would be free once every lease had ended. */
struct room sched_host_potential(const struct sched_host *host);

bool sched_opening_is_before(const struct opening *a, const struct opening *b);

/* The index of the first opening with at least `bytes`. */
size_t sched_first_opening(const struct sched *sched, int64_t bytes);

/* worker.c */

bool sched_worker_serves(const struct sched_worker *worker, const struct sched_queue *queue);
bool sched_worker_takes(const struct sched_worker *worker, const struct demand *demand);
bool sched_worker_serves_role(const struct sched_worker *worker, const struct sched_role *role);
bool sched_worker_can_pipeline(const struct sched_worker *worker);
void sched_worker_take_stock(struct sched_worker *worker); /* after its leases or slots change */

static inline int64_t sched_worker_free_slots(const struct sched_worker *worker)
{
    return worker->open ? MAX(worker->slots - worker->busy, 0) : 0;
}

/* How many tasks one more would wait behind. */
static inline int64_t sched_worker_queued(const struct sched_worker *worker)
{
    return MAX(worker->busy - worker->slots + 1, 0);
}

struct slot_count {
    int64_t all;
    int64_t free;
};

/* The slots of the workers that could be given `demand`, or tasks of `role`. */
struct slot_count sched_slots_for(const struct sched_host *host, const struct demand *demand);
struct slot_count sched_slots_of(const struct sched_host *host, const struct sched_role *role);

/* segment.c */

const struct segment *segments_find(const struct sched_host *host, const char *name);

/* What the demand's segments would add to the host's charge, and to its role's. */
int64_t segments_growth(const struct sched_host *host, const struct demand *demand);
int64_t segments_role_growth(const struct sched_host *host, const struct demand *demand);

/* Both return by how much the role's charge changes. */
int64_t segments_join(struct sched_host *host, const struct demand *demand);
int64_t segments_leave(struct sched_host *host, const struct demand *demand);
void segments_free(struct sched *sched, struct sched_host *host);

/* grant.c */

/* True if they differ from those that the host had. */
bool grant_set_cpus(struct sched_host *host, const struct host_abilities *abilities);
int64_t grant_resource_used(const struct sched_host *host, const char *name);
int64_t grant_resource_free(const struct sched_host *host, const char *name);

/* The first of the request's resources that the host has too few free of, or NULL. */
const struct amount *grant_lacking_resource(const struct sched_host *host,
                                            const struct request *request);

/* How many more cores can be pinned there. */
int64_t grant_free_cores(const struct sched_host *host);

/* Whether its cores could be pinned on the host as it is, or if nothing were pinned. */
bool grant_cores_free(const struct sched_host *host, const struct request *request);
bool grant_cores_exist(const struct sched_host *host, const struct request *request);

/* It must fit. False if it asks for neither cores nor resources. */
bool grant_choose(const struct sched_host *host, const struct request *request,
                  struct grant *grant);

/* Whether giving `request` its cores and resources could leave too few for `other`. */
bool grant_competes(const struct sched_host *host, const struct request *request,
                    const struct request *other);

/* role.c */

/* Made if there is none yet, as for a role that a reload has removed. */
struct sched_role *role_find(struct sched *sched, const char *name);
void roles_configure(struct sched *sched);
void roles_free(struct sched *sched);
void role_note_queue(struct sched_role *role, struct sched_queue *queue);

/* Add `sign` times the size and resources to what the role uses. */
void role_account(struct sched_role *role, struct room size, const struct request *request,
                  int sign);

/* What the role's limit leaves for the head of `class`, which may be NULL. */
struct room role_allowance(const struct sched_role *role, const struct sched_class *class);

/* Put sched->roles in the order of their turns. */
void roles_sort(struct sched *sched);

static inline bool role_has_guarantee(const struct sched_role *role)
{
    return !room_is_empty(role->guarantee);
}

/* One set, or NO_ROOM if the guarantee is a total. */
struct room role_set(const struct sched_role *role);

/* stake.c */

struct stake *stake_find(const struct sched_host *host, const struct sched_role *role);
struct stake *stake_take(struct sched_host *host, struct sched_role *role);

/* What a stake that has `used` and `part` keeps from other roles. */
struct room stake_keeps(const struct sched_role *role, struct room part, struct room used);

/* Frees the stake if that leaves it with nothing. */
void stake_set_part(struct sched *sched, struct stake *stake, struct room part);
void stake_charge(struct stake *stake, struct room size);
void stake_release(struct stake *stake, struct room size);
void stake_free_if_unused(struct stake *stake);

/* Share the host's free room out among its stakes. */
void stakes_back(struct sched_host *host);

/* What is free on the host for `role`, given the other roles' guarantees. */
struct room stakes_leave_for(const struct sched_host *host, const struct sched_role *role);

/* What the other roles would keep on the host once every lease had ended. */
struct room stakes_bound(const struct sched_host *host, const struct sched_role *except);

/* guarantee.c */

/* Move the guarantee as far as recent events call for. With `review`, also as time does. */
void guarantee_plan(struct sched *sched, struct sched_role *role, bool review);
void guarantee_withdraw(struct sched *sched, struct sched_role *role);
struct room guarantee_shortfall(const struct sched_role *role);

/* The most that the host could ever keep for the role, beside the other guarantees there. */
struct room guarantee_ceiling(const struct sched_host *host, const struct sched_role *role);

/* vacate.c */

/* Whether the guarantees of roles other than `except` could move off the host; and start that. */
bool guarantee_can_leave(const struct sched *sched, const struct sched_host *host,
                         const struct sched_role *except);
void guarantee_leave(struct sched *sched, struct sched_host *host, const struct sched_role *except);

/* forecast.c */

struct forecast {
    int64_t likely_ms;   /* when there will be room, at a guess */
    int64_t earliest_ms; /* history says not before then */
    struct room surplus; /* what will then be left over */
};

/* When leases will have given back what `balance` lacks. `demand` may be NULL. */
struct forecast forecast_room(const struct sched_host *host, struct room balance,
                              const struct demand *demand, int64_t now_ms);

/* claim.c */

/* Give claims to those of sched->passed that are owed one. True if any was made. */
bool claims_make(struct sched *sched);
void claim_drop(struct sched *sched, struct sched_class *class);

/* Drop the claims that can no longer be met. */
void claims_check(struct sched *sched);
void claims_review(struct sched *sched);

/* Set when a new head may claim. */
void claim_schedule(const struct sched *sched, struct sched_class *class);

/* True only if the claim on the host would refuse the task; far cheaper than asking it. */
static inline bool claim_surely_refuses(const struct sched_host *host, const struct demand *demand,
                                        int64_t now_ms)
{
    const struct claim *claim = &host->claim;
    return !amount_fits(demand->size.bytes,
                        MAX(claim->beside.bytes, host->free.bytes - claim->bytes)) &&
           !runtimes_end_within(demand->runtimes, claim->deadline_ms - now_ms);
}

/* Whether the claim on the worker's host lets another task start, and what that task then takes
 * out of the claim's `beside`. */
bool claim_allows(const struct sched *sched, const struct sched_worker *worker,
                  const struct demand *demand, struct room *taken);

/* fit.c */

/* Bring the totals up to date. */
void fit_add_up(struct sched *sched);

/* Why the request could not run on the host even if that were empty, or WAIT_NONE. */
enum wait_reason fit_host(const struct sched_host *host, const struct request *request);
enum fit fit_class(struct sched *sched, struct sched_class *class);

/* judge.c */

struct verdict {
    struct sched_worker *worker;
    int64_t growth_bytes; /* of segments */
    bool guaranteed;      /* it fits the room kept for its role */
    int64_t queued;       /* how many tasks it would wait behind on its worker */
    struct room beside;   /* what it takes out of the claim's `beside` */
};

/* Tasks of a stream that come at one instant stay together, as if slots were free for them. They
 * come so when the broker is behind, and RabbitMQ syncs its disk for each worker's share. */
static inline bool judge_follows_stream(const struct sched *sched, const struct sched_host *host,
                                        const struct demand *demand)
{
    return host->given_ms == sched->now_ms &&
           runtimes_are_streaming(demand->runtimes, sched->now_ms);
}

/* Why `demand`, which heads `class` or none, cannot start on the host now; or WAIT_NONE. */
enum wait_reason judge_host(const struct sched *sched, const struct sched_host *host,
                            const struct demand *demand, const struct sched_class *class,
                            struct verdict *verdict);

/* lease.c, class.c */

struct sched_lease *sched_lease_start(struct sched *sched, const struct demand *demand,
                                      const struct verdict *verdict);

/* Its head has been admitted. */
void sched_class_advance(struct sched *sched, struct sched_class *class);
