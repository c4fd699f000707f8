/* amqp_workers URL WORKERS: stand in for that many Celery workers, w@standin-N, whose tasks take no
 * time. They answer remote control and send events, all on one connection. With 0 workers it only
 * consumes the queue "celery". Prints how many tasks it has done, at every thousand and when idle.
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "tests/bench/amqp_peer.h"

enum {
    SLOTS = 4,
    PREFETCH = 500,
    TASKS_PER_BATCH = 100,
    HEARTBEAT_S = 2,
};

struct worker {
    char name[64];
    json_t *queues;
};

struct fleet {
    struct peer peer;
    struct worker *workers;
    size_t count;
    json_t *events;
    time_t started;
    long done;
    long reported;
    uint64_t last_tag;
};

static void publish_json(struct fleet *fleet, const char *exchange, const char *key,
                         struct span headers, const json_t *body)
{
    char *text = json_dumps(body, JSON_COMPACT);
    peer_publish(&fleet->peer, exchange, key, headers, span_of(text), false);
    free(text);
}

static void consume(struct fleet *fleet, const char *queue, const char *tag, bool no_ack)
{
    amqp_basic_consume(fleet->peer.link, PEER_CHANNEL, amqp_text(queue), amqp_text(tag), false,
                       no_ack, false, amqp_empty_table);
    peer_check(&fleet->peer, "consume");
}

static void add_queue(struct worker *worker, const char *name)
{
    json_array_append_new(worker->queues,
                          json_pack("{ss s{ss ss} ss}", "name", name, "exchange", "name", name,
                                    "type", "direct", "routing_key", name));
}

static void add_consumer(struct fleet *fleet, struct worker *worker, const char *queue)
{
    if (!text_starts(queue, "headroom.") || json_array_size(worker->queues) > 1)
        return;
    amqp_queue_declare(fleet->peer.link, PEER_CHANNEL, amqp_text(queue), false, true, false, false,
                       amqp_empty_table);
    consume(fleet, queue, worker->name, false);
    add_queue(worker, queue);
}

static json_t *obey(struct fleet *fleet, struct worker *worker, const json_t *request)
{
    const char *method = json_string_value(json_object_get(request, "method"));
    const json_t *queue = json_object_get(json_object_get(request, "arguments"), "queue");
    if (text_equals(method, "stats"))
        return json_pack("{si sI s{si}}", "pid", getpid(), "uptime",
                         (json_int_t)(time(NULL) - fleet->started), "pool", "max-concurrency",
                         SLOTS);
    if (text_equals(method, "active_queues"))
        return json_incref(worker->queues);
    if (strstr("active reserved scheduled revoked registered", method))
        return json_array();
    if (text_equals(method, "add_consumer"))
        add_consumer(fleet, worker, json_string_value(queue));
    return json_pack("{ss}", "ok", text_equals(method, "ping") ? "pong" : method);
}

static bool is_for(const struct worker *worker, const json_t *request)
{
    const json_t *names = json_object_get(request, "destination");
    for (size_t i = 0; i < json_array_size(names); i++)
        if (text_equals(json_string_value(json_array_get(names, i)), worker->name))
            return true;
    return !json_array_size(names);
}

static void on_control(struct fleet *fleet, amqp_bytes_t body)
{
    json_t *request = json_loadb(body.bytes, body.len, 0, NULL);
    const char *exchange = NULL;
    const char *key = NULL;
    json_unpack(request, "{s{ss ss}}", "reply_to", "exchange", &exchange, "routing_key", &key);
    struct buf headers = { 0 };
    amqp_table_add_json(&headers, "ticket", json_object_get(request, "ticket"));
    for (struct worker *worker = fleet->workers; worker < fleet->workers + fleet->count; worker++) {
        if (!is_for(worker, request))
            continue;
        json_t *reply = json_pack("{so}", worker->name, obey(fleet, worker, request));
        if (key)
            publish_json(fleet, exchange, key, buf_span(&headers), reply);
        json_decref(reply);
    }
    buf_free(&headers);
    json_decref(request);
}

static json_t *add_event(struct fleet *fleet, const char *type, struct span worker)
{
    json_t *event = json_pack("{ss ss% si}", "type", type, "hostname", worker.data, worker.len,
                              "pid", getpid());
    json_array_append_new(fleet->events, event);
    return event;
}

static void on_task(struct fleet *fleet, const amqp_envelope_t *envelope)
{
    static const char *const types[] = { "task-received", "task-started", "task-succeeded" };
    fleet->done++;
    fleet->last_tag = envelope->delivery_tag;
    struct span id = amqp_span(envelope->message.properties.correlation_id);
    for (size_t i = 0; fleet->count && i < COUNT_OF(types); i++) {
        json_t *event = add_event(fleet, types[i], amqp_span(envelope->consumer_tag));
        json_object_set_new(event, "uuid", json_stringn(id.data, id.len));
        json_object_set_new(event, i ? "runtime" : "name",
                            i ? json_real(0) : json_string("rig.empty"));
    }
}

static void flush(struct fleet *fleet, bool is_idle)
{
    if (fleet->last_tag)
        amqp_basic_ack(fleet->peer.link, PEER_CHANNEL, fleet->last_tag, true);
    fleet->last_tag = 0;
    if (json_array_size(fleet->events))
        publish_json(fleet, "celeryev", "task.multi", span_of(""), fleet->events);
    json_array_clear(fleet->events);
    if (fleet->done >= fleet->reported + (is_idle ? 1 : 1000)) {
        fleet->reported = fleet->done;
        printf("%ld\n", fleet->done);
        fflush(stdout);
    }
}

static bool receive(struct fleet *fleet, long wait_us)
{
    amqp_envelope_t envelope;
    amqp_maybe_release_buffers(fleet->peer.link);
    amqp_rpc_reply_t result =
        amqp_consume_message(fleet->peer.link, &envelope, &(struct timeval){ 0, wait_us }, 0);
    if (result.reply_type != AMQP_RESPONSE_NORMAL && result.library_error != AMQP_STATUS_TIMEOUT)
        peer_die("the connection has ended");
    if (result.reply_type != AMQP_RESPONSE_NORMAL)
        return false;
    if (span_is(amqp_span(envelope.consumer_tag), "control"))
        on_control(fleet, envelope.message.body);
    else
        on_task(fleet, &envelope);
    amqp_destroy_envelope(&envelope);
    return true;
}

/* The scheduler has declared Celery's exchanges. */
static void join(struct fleet *fleet)
{
    amqp_connection_state_t link = fleet->peer.link;
    fleet->workers = xcalloc(fleet->count, sizeof *fleet->workers);
    for (size_t i = 0; i < fleet->count; i++) {
        struct worker *worker = &fleet->workers[i];
        (void)snprintf(worker->name, sizeof worker->name, "w@standin-%zu", i);
        worker->queues = json_array();
        add_queue(worker, "celery");
    }
    amqp_queue_declare(link, PEER_CHANNEL, amqp_text("standins"), false, false, true, false,
                       amqp_empty_table);
    amqp_queue_bind(link, PEER_CHANNEL, amqp_text("standins"), amqp_text("celery.pidbox"),
                    amqp_text(""), amqp_empty_table);
    peer_check(&fleet->peer, "listen to remote control");
    consume(fleet, "standins", "control", true);
}

int main(int argc, char **argv)
{
    if (argc != 3)
        peer_die("usage: amqp_workers URL WORKERS");
    struct fleet fleet = { .count = strtoul(argv[2], NULL, 10),
                           .events = json_array(),
                           .started = time(NULL) };
    peer_connect(&fleet.peer, argv[1]);
    amqp_basic_qos(fleet.peer.link, PEER_CHANNEL, 0, PREFETCH, false);
    if (fleet.count)
        join(&fleet);
    else
        consume(&fleet, "celery", "plain", false);

    for (time_t next_beat = 0;;) {
        for (size_t i = 0; i < fleet.count && time(NULL) >= next_beat; i++)
            add_event(&fleet, "worker-heartbeat", span_of(fleet.workers[i].name));
        if (json_array_size(fleet.events))
            next_beat = time(NULL) + HEARTBEAT_S;
        bool is_idle = !receive(&fleet, 10000);
        for (int i = 1; !is_idle && i < TASKS_PER_BATCH && receive(&fleet, 0);)
            i++;
        flush(&fleet, is_idle);
    }
}
