/* `headroom why TASK_ID`, over HTTP. The only question that the web ever puts to the leader. */
#include <event2/keyvalq_struct.h>

#include "proxy/ledger/ask.h"
#include "proxy/web/views.h"

enum {
    STATUS_TOO_MANY = 429
};

static void on_answer(void *context, const json_t *answers, const char *why)
{
    struct inquiry *inquiry = context;
    const json_t *answer = json_array_get(answers, 0);
    inquiry->ask = NULL;
    if (answer)
        feed_deliver_json(&inquiry->feed,
                          json_object_get(answer, "error") ? HTTP_NOTFOUND : HTTP_OK,
                          json_deep_copy(answer));
    else
        feed_deliver_failure(&inquiry->feed, why);
}

static bool ask_leader(struct feed *feed)
{
    struct web *web = feed->context;
    struct inquiry *inquiry = (struct inquiry *)feed;
    json_t *question = json_pack("{ss ss}", "ask", "why", "id", inquiry->id);
    inquiry->ask =
        ask_start(web->loop, web->redis, &web->names, ASK_LEADER, question, on_answer, inquiry);
    return true;
}

static bool read_id(struct evhttp_request *request, char id[NAME_SIZE])
{
    const char *query = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(request));
    struct evkeyvalq fields;
    if (!query || evhttp_parse_query_str(query, &fields) != 0)
        return false;
    const char *given = evhttp_find_header(&fields, "id");
    bool good = given && given[0] && span_copy(id, NAME_SIZE, span_of(given));
    evhttp_clear_headers(&fields);
    json_t *text = good ? json_string(id) : NULL; /* NULL unless it is UTF-8 */
    good = text != NULL;
    json_decref(text);
    return good;
}

void inquiry_serve(struct web *web, struct evhttp_request *request)
{
    struct inquiry *inquiry = web->inquiries;
    while (inquiry < web->inquiries + MAX_INQUIRIES && inquiry->ask)
        inquiry++;
    if (inquiry == web->inquiries + MAX_INQUIRIES) {
        server_answer(request, STATUS_TOO_MANY, TYPE_JSON,
                      span_of("{\"error\":\"too many look-ups at once; try again\"}"));
    } else if (!read_id(request, inquiry->id)) {
        server_answer(request, HTTP_BADREQUEST, TYPE_JSON,
                      span_of("{\"error\":\"give a task id of 1 to 255 bytes, as ?id=\"}"));
    } else {
        inquiry->feed.fetch = ask_leader;
        inquiry->feed.context = web;
        feed_serve(&inquiry->feed, request);
    }
}

void inquiry_close(struct inquiry *inquiry)
{
    if (inquiry->ask)
        ask_abandon(inquiry->ask);
    feed_close(&inquiry->feed);
}
