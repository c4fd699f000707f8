/* Ends the leases that no event ends, by asking their workers. A running task gets a glance at the
 * active list. Any other, or one that the glance missed, gets a search: first its host queue must
 * be found empty, and then the worker's three lists must lack it, twice. */
#include <stdlib.h>

#include "lib/base/json.h"
#include "lib/lease/internal.h"

#define SEARCH \
    (QUESTION(ASK_STATS) | QUESTION(ASK_SCHEDULED) | QUESTION(ASK_RESERVED) | QUESTION(ASK_ACTIVE))

enum {
    MISSES_NEEDED = 2,
    MISS_GAP_MS = 200,
    STUCK_MS = 4000, /* in a host queue whose worker was thought to have a free slot */
    RATE_SLACK_MS = 1000,
    MAX_RATES = 10000,
};

static bool needs_search(const struct lease *lease)
{
    return lease->state != LEASE_STARTED || lease->suspect;
}

static bool may_be_queued(const struct fleet *fleet, const struct lease *lease)
{
    if (!lease->route || lease->route->empty_ms >= lease->check_ms)
        return false;
    return lease->state == LEASE_SENT || fleet->requeues_in_place;
}

static void look_in_queue(struct fleet *fleet, struct lease *lease)
{
    if (fleet->now_ms - lease->check_ms <= STUCK_MS) {
        route_probe(fleet, lease->route);
        return;
    }
    lease->check_ms = fleet->now_ms;
    route_take_back(fleet, lease->route);
    worker_doubt(fleet, lease->worker, SURVEY);
}

unsigned doubts_raise(struct fleet *fleet, struct worker *worker)
{
    unsigned questions = 0;
    struct lease *lease;
    TAILQ_FOREACH(lease, &worker->leases, link) {
        if (fleet->now_ms < lease->check_ms)
            continue;
        if (needs_search(lease) && may_be_queued(fleet, lease)) {
            look_in_queue(fleet, lease);
        } else if (!worker->round.number) {
            lease->sought = true;
            questions |= needs_search(lease) ? SEARCH : QUESTION(ASK_ACTIVE);
            if (lease->misses && lease->state != LEASE_STARTED)
                questions |= QUESTION(ASK_RATES);
        }
    }
    return questions;
}

/* Copies of one id are told apart only by how often the active list has it. */
static struct lease *match(struct fleet *fleet, struct worker *worker, const char *id, bool active)
{
    struct lease *found = NULL;
    for (struct lease *lease = fleet_lease(fleet, id); lease; lease = lease->twin) {
        if (lease->worker != worker || (active && lease->listed_round == worker->round.number))
            continue;
        if (!found || (lease->state == LEASE_STARTED) == active)
            found = lease;
        if ((found->state == LEASE_STARTED) == active)
            break;
    }
    return found;
}

static struct lease *adopt(struct fleet *fleet, struct worker *worker, const json_t *task)
{
    const json_t *delivery = json_object_get(task, "delivery_info");
    struct stray stray = { json_get_text(task, "id"), json_get_text(task, "name"),
                           json_get_text(delivery, "routing_key"), false, false };
    if (strlen(stray.id) >= NAME_SIZE || strlen(stray.name) >= NAME_SIZE)
        return NULL;
    struct lease *lease = lease_adopt(fleet, worker, &stray);
    if (lease)
        lease->found = true;
    return lease;
}

/* The replies name no process, so they count only where one alone could have sent them. A clock
 * that was set back makes a process look like its own successor. */
static void note_holder(const struct fleet *fleet, struct lease *lease)
{
    const struct process *sole = process_sole(fleet, lease->worker);
    bool same_pid = sole && lease->process && sole->pid == lease->process->pid;
    if (lease->process != sole && (!lease->announced || same_pid))
        lease->process = process_replying(fleet, lease->worker);
}

static void on_task(struct fleet *fleet, struct worker *worker, enum question question,
                    const json_t *task)
{
    bool active = question == ASK_ACTIVE;
    const char *id = json_get_text(task, "id");
    struct lease *lease = match(fleet, worker, id, active);

    /* The copy of a request that was meant for a twin that has just died comes to this one too. */
    bool is_repeat =
        fleet->shares_mailboxes && worker->round.replies[question] && fleet_lease(fleet, id);
    if (!lease && *id && !is_repeat && (active || (question == ASK_RESERVED && !fleet->bypass)))
        lease = adopt(fleet, worker, task);
    if (!lease)
        return;

    note_holder(fleet, lease);
    int64_t child_pid = active && worker->process_per_task ? json_get_int(task, "worker_pid") : 0;
    bool new_child = child_pid > 0 && child_pid != lease->child_pid;
    bool was_started = lease->state == LEASE_STARTED;
    if (new_child)
        lease->child_pid = child_pid;
    if (active)
        lease->listed_round = worker->round.number;
    lease_seen(fleet, lease, active ? LEASE_STARTED : LEASE_RECEIVED);
    if (new_child && was_started)
        fleet->actions.lease_started(fleet->context, lease);
}

void doubts_on_list(struct fleet *fleet, struct worker *worker, enum question question,
                    const json_t *list)
{
    size_t i;
    const json_t *item;
    json_array_foreach(list, i, item)
        on_task(fleet, worker, question,
                question == ASK_SCHEDULED ? json_object_get(item, "request") : item);
}

void doubts_on_rates(struct worker *worker, const json_t *reply)
{
    map_clear(&worker->rates, free);
    for (size_t i = 0; i < json_array_size(reply) && map_count(&worker->rates) < MAX_RATES; i++) {
        const char *entry = json_string_value(json_array_get(reply, i));
        char name[NAME_SIZE];
        int64_t period_ms;
        if (entry && control_read_rate(entry, name, &period_ms))
            free(map_put(&worker->rates, name, xmemdup(&period_ms, sizeof period_ms)));
    }
}

/* A task that waits for a rate limit is in none of the worker's lists. It starts at the latest
 * when everything that can be ahead of it has had its turn. */
static bool may_await_rate_limit(const struct fleet *fleet, struct lease *lease)
{
    const struct worker *worker = lease->worker;
    const int64_t *period_ms = map_get(&worker->rates, lease->name);
    if (!period_ms || lease->state == LEASE_STARTED)
        return false;
    if (*period_ms != lease->rate_period_ms) {
        size_t ahead = MAX(worker->lease_count, worker->other_queues ? worker->prefetch : 0);
        lease->rate_period_ms = *period_ms;
        lease->patient_ms = fleet->now_ms + *period_ms * (int64_t)ahead + RATE_SLACK_MS;
    }
    return fleet->now_ms < lease->patient_ms;
}

static bool holder_answered(const struct worker *worker, const struct lease *lease)
{
    const struct process *process;
    LIST_FOREACH(process, &worker->processes, link)
        if ((!lease->process || lease->process == process) &&
            process->round != worker->round.number)
            return false;
    return true;
}

static void on_missing(struct fleet *fleet, struct lease *lease)
{
    bool was_searched = needs_search(lease);
    lease->sought = false;
    lease->suspect = true;
    lease->check_ms = fleet->now_ms + (was_searched ? MISS_GAP_MS : 0);
    if (!was_searched)
        return;
    if (!holder_answered(lease->worker, lease) || may_await_rate_limit(fleet, lease))
        lease->check_ms += 1000;
    else if (++lease->misses >= MISSES_NEEDED)
        fleet_end_lease(fleet, lease, OUTCOME_VANISHED);
}

void doubts_settle(struct fleet *fleet, struct worker *worker)
{
    for (struct lease *lease = TAILQ_FIRST(&worker->leases), *next; lease; lease = next) {
        next = TAILQ_NEXT(lease, link);
        if (lease->sought)
            on_missing(fleet, lease);
    }
}
