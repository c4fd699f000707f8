/* What the files of the fleet share. */
#pragma once

#include "lib/lease/fleet.h"

#define QUESTION(question) (1U << (question))
#define SURVEY (QUESTION(ASK_STATS) | QUESTION(ASK_QUEUES))
#define INTRODUCTION (SURVEY | QUESTION(ASK_RESERVED) | QUESTION(ASK_ACTIVE))

/* Every request reaches every worker, so a larger fleet is asked this many times less often. */
static inline int64_t fleet_pace(const struct fleet *fleet)
{
    return MIN(1 + (int64_t)map_count(&fleet->workers) / 100, 30);
}

/* Whether a walk over all workers is due. A large fleet lets up to `most_ticks` go by. */
static inline bool fleet_walk_is_due(const struct fleet *fleet, int64_t *last_ms,
                                     int64_t most_ticks)
{
    int64_t gap_ms = (MIN(fleet_pace(fleet), most_ticks) - 1) * FLEET_TICK_MS;
    if (!fleet->urgent && fleet->now_ms >= *last_ms && fleet->now_ms - *last_ms < gap_ms)
        return false;
    *last_ms = fleet->now_ms;
    return true;
}

/* fleet.c */

/* Send a request so that it reaches every live process of the workers that it names. */
void fleet_send(struct fleet *fleet, const struct control_request *request);

/* worker.c */

/* The worker of that name, new if need be; NULL at MAX_WORKERS. */
struct worker *worker_meet(struct fleet *fleet, const char *name);
void worker_free(struct fleet *fleet, struct worker *worker);
void worker_update(struct fleet *fleet, struct worker *worker);

/* Read its queues and slots again. Until it has answered `unknown`, it is given nothing. */
void worker_doubt(struct fleet *fleet, struct worker *worker, unsigned unknown);
void worker_on_stats(struct fleet *fleet, struct worker *worker, const json_t *reply,
                     uint64_t round);
void worker_on_event(struct fleet *fleet, const struct celery_event *event);
void worker_tell(struct fleet *fleet, const struct worker *worker, const char *method,
                 json_t *arguments);

/* False if the worker has been removed. */
bool worker_tick(struct fleet *fleet, struct worker *worker);

/* process.c */

struct process *process_find(const struct worker *worker, int64_t pid);
struct process *process_add(struct fleet *fleet, struct worker *worker, int64_t pid);

/* The process with that pid, new if need be. `started_ms` is 0 if not known. */
struct process *process_meet(struct fleet *fleet, struct worker *worker, int64_t pid,
                             int64_t started_ms);
void process_heard(struct fleet *fleet, struct worker *worker, struct process *process);

unsigned process_count_live(const struct fleet *fleet, const struct worker *worker);

/* The only live one, or NULL. */
struct process *process_sole(const struct fleet *fleet, const struct worker *worker);

/* The only one that can have answered the worker's open round, or NULL. */
struct process *process_replying(const struct fleet *fleet, const struct worker *worker);
void processes_tick(struct fleet *fleet, struct worker *worker);

/* route.c */

struct route *route_add(struct fleet *fleet, struct worker *worker, const char *queue,
                        const char *host_queue);
void route_free(struct fleet *fleet, struct route *route);
void route_probe(struct fleet *fleet, struct route *route);
void route_take_back(struct fleet *fleet, struct route *route);

/* Returns true if the worker's queues are as they should be. */
bool routes_on_queues(struct fleet *fleet, struct worker *worker, const json_t *reply);

/* Give back the original queues without waiting to read them: a busy solo worker obeys later. */
void routes_release(struct fleet *fleet, struct worker *worker);
void routes_tick(struct fleet *fleet, struct worker *worker);

/* lease.c */

void lease_free(struct lease *lease);

/* The worker has it, in `state` at least. */
void lease_seen(struct fleet *fleet, struct lease *lease, enum lease_state state);
struct lease *lease_adopt(struct fleet *fleet, struct worker *worker, const struct stray *stray);
void lease_on_event(struct fleet *fleet, const struct celery_event *event);

/* doubt.c */

/* Look into the worker's doubtful leases. Returns the questions to ask about them now. */
unsigned doubts_raise(struct fleet *fleet, struct worker *worker);
void doubts_on_list(struct fleet *fleet, struct worker *worker, enum question question,
                    const json_t *list);
void doubts_on_rates(struct worker *worker, const json_t *reply);

/* Every live process has answered every question of the worker's round. */
void doubts_settle(struct fleet *fleet, struct worker *worker);

/* round.c */

void rounds_tick(struct fleet *fleet);

/* Wait no longer for the replies to the worker's open round. */
void round_abandon(struct worker *worker);
