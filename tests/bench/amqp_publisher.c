/* amqp_publisher URL COUNT BYTES WINDOW MEBIBYTES SIZES: publish tasks of about BYTES to the queue
 * "celery", durable and confirmed, with at most WINDOW unconfirmed. They request MEBIBYTES, or in
 * turn that many SIZES from there up, 10 MiB apart. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/bench/amqp_peer.h"

static void add_headers(struct buf *headers, long number, long mebibytes)
{
    static const char *const texts[][2] = {
        { "lang", "py" },       { "task", "rig.empty" },          { "argsrepr", "()" },
        { "kwargsrepr", "{}" }, { "origin", "gen1234@producer" },
    };
    static const char *const nothings[] = { "shadow", "eta",         "expires",
                                            "group",  "group_index", "parent_id" };
    char id[64], memory[32];
    (void)snprintf(memory, sizeof memory, "%ldM", mebibytes);
    (void)snprintf(id, sizeof id, "%08x-0000-4000-8000-%012lx", (unsigned)getpid(), number);
    amqp_table_add_text(headers, "id", span_of(id));
    amqp_table_add_text(headers, "root_id", span_of(id));
    amqp_table_add_int(headers, "retries", 0);
    amqp_table_add_text(headers, "request_memory", span_of(memory));
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        amqp_table_add_text(headers, texts[i][0], span_of(texts[i][1]));
    for (size_t i = 0; i < COUNT_OF(nothings); i++)
        amqp_table_add_json(headers, nothings[i], json_null());
}

static long await_confirm(struct peer *peer, long confirmed)
{
    const amqp_basic_ack_t *ack = peer_expect(peer, AMQP_BASIC_ACK_METHOD);
    return MAX(confirmed + 1, ack->multiple ? (long)ack->delivery_tag : 0);
}

int main(int argc, char **argv)
{
    const long usual_overhead = 350;
    if (argc != 7)
        peer_die("usage: amqp_publisher URL COUNT BYTES WINDOW MEBIBYTES SIZES");
    long count = strtol(argv[2], NULL, 10);
    long window = strtol(argv[4], NULL, 10);
    long mebibytes = strtol(argv[5], NULL, 10);
    long sizes = MAX(strtol(argv[6], NULL, 10), 1);
    struct buf body = { 0 };
    struct buf headers = { 0 };
    buf_printf(&body, "[[\"%*s\"], {}, {}]", (int)(strtol(argv[3], NULL, 10) - usual_overhead), "");

    struct peer peer;
    peer_connect(&peer, argv[1]);
    amqp_confirm_select(peer.link, PEER_CHANNEL);
    long confirmed = 0;
    for (long sent = 0; sent < count;) {
        buf_truncate(&headers, 0);
        add_headers(&headers, sent, mebibytes + sent % sizes * 10);
        sent++;
        peer_publish(&peer, "", "celery", buf_span(&headers), buf_span(&body), true);
        while (sent - confirmed >= window || (sent == count && confirmed < count))
            confirmed = await_confirm(&peer, confirmed);
    }
    peer_close(&peer);
    buf_free(&body);
    buf_free(&headers);
    return 0;
}
