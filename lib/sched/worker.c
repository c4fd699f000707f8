/* Workers: their slots, and whose tasks they can be given. */
#include <stdlib.h>

#include "lib/sched/internal.h"

bool sched_worker_serves(const struct sched_worker *worker, const struct sched_queue *queue)
{
    for (size_t i = 0; worker->open && i < worker->queue_count; i++)
        if (worker->queues[i] == queue)
            return true;
    return false;
}

bool sched_worker_takes(const struct sched_worker *worker, const struct demand *demand)
{
    return sched_worker_serves(worker, demand->queue) &&
           (worker->process_per_task || !demand->needs_agent);
}

bool sched_worker_serves_role(const struct sched_worker *worker, const struct sched_role *role)
{
    for (size_t i = 0; i < role->queue_count; i++)
        if (sched_worker_serves(worker, role->queues[i]))
            return true;
    return worker->open && worker->queue_count > 0 && role->queue_count == 0;
}

bool sched_worker_can_pipeline(const struct sched_worker *worker)
{
    return worker->open && !worker->stocked;
}

/* Refilled one by one, a worker would cost RabbitMQ a write to disk for each task. */
void sched_worker_take_stock(struct sched_worker *worker)
{
    int64_t depth = (worker->slots - (worker->busy - worker->quick)) * PIPELINE_DEPTH;
    worker->stocked = worker->quick >= depth || (worker->stocked && worker->quick > depth / 2);
}

static void count_slots(struct slot_count *count, const struct sched_worker *worker)
{
    count->all += worker->slots;
    count->free += sched_worker_free_slots(worker);
}

struct slot_count sched_slots_for(const struct sched_host *host, const struct demand *demand)
{
    struct slot_count count = { 0 };
    const struct sched_worker *worker;
    LIST_FOREACH(worker, &host->workers, link)
        if (sched_worker_takes(worker, demand))
            count_slots(&count, worker);
    return count;
}

struct slot_count sched_slots_of(const struct sched_host *host, const struct sched_role *role)
{
    struct slot_count count = { 0 };
    const struct sched_worker *worker;
    LIST_FOREACH(worker, &host->workers, link)
        if (sched_worker_serves_role(worker, role))
            count_slots(&count, worker);
    return count;
}

struct sched_worker *sched_worker_add(struct sched *sched, struct sched_host *host, void *owner)
{
    (void)sched;
    struct sched_worker *worker = xcalloc(1, sizeof *worker);
    worker->host = host;
    worker->owner = owner;
    LIST_INSERT_HEAD(&host->workers, worker, link);
    return worker;
}

static bool already_offers(const struct sched_worker *worker, const struct worker_offer *offer)
{
    if (worker->open != offer->open || worker->process_per_task != offer->process_per_task ||
        worker->slots != offer->slots || worker->queue_count != offer->queue_count)
        return false;
    for (size_t i = 0; i < offer->queue_count; i++)
        if (!text_equals(worker->queues[i]->name, offer->queues[i]))
            return false;
    return true;
}

static void withdraw_offer(struct sched *sched, struct sched_worker *worker)
{
    for (size_t i = 0; i < worker->queue_count; i++) {
        worker->queues[i]->open_workers -= worker->open;
        sched_queue_drop(sched, worker->queues[i]);
    }
    free(worker->queues);
    if (worker->open)
        worker->host->capacity.slots -= worker->slots;
}

void sched_worker_set(struct sched *sched, struct sched_worker *worker,
                      const struct worker_offer *offer)
{
    if (already_offers(worker, offer))
        return;
    withdraw_offer(sched, worker);
    worker->open = offer->open;
    worker->process_per_task = offer->process_per_task;
    worker->slots = offer->slots;
    worker->queue_count = offer->queue_count;
    worker->queues = xcalloc(offer->queue_count, sizeof(struct sched_queue *));
    for (size_t i = 0; i < offer->queue_count; i++) {
        worker->queues[i] = sched_queue_take(sched, offer->queues[i]);
        worker->queues[i]->open_workers += worker->open;
    }
    if (worker->open)
        worker->host->capacity.slots += worker->slots;
    sched_host_changed(sched, worker->host);
}

void sched_worker_remove(struct sched *sched, struct sched_worker *worker)
{
    withdraw_offer(sched, worker);
    LIST_REMOVE(worker, link);
    sched_host_changed(sched, worker->host);
    free(worker);
}
