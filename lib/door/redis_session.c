/* A command is kept until it is whole, unless it is large and plainly none of the door's business.
 * Where its treatment depends on replies still to come, the client waits for them. */
#include "lib/door/redis_session.h"

#include <stdlib.h>

#include "lib/celery/envelope.h"
#include "lib/door/redis_rewrite.h"
#include "lib/door/verdict.h"

enum {
    SMALL_BYTES = 16 * 1024,   /* the longest word that Redis takes before a login */
    SLACK_BYTES = 1024 * 1024, /* what a kept command may have beyond max_message_size */
    MAX_AWAITED = 4096,
};

enum flow {
    FLOW_KEEP,   /* waits for the rest of a command, or for the next */
    FLOW_PASS,   /* waits for the rest of a command, and passes it on */
    FLOW_DROP,   /* waits for the rest of a refused command */
    FLOW_BLIND,  /* passes everything on, for good */
    FLOW_CLOSED, /* has hung up */
};

struct redis_session {
    const struct redis_world *world;
    void *context;
    enum flow flow;
    bool waiting;       /* the client is paused until every reply has come */
    bool must_be_asked; /* for a login, which Redis has not yet been seen to do */
    bool has_popped;

    struct resp_scan scan;
    size_t scanned; /* of the command that is kept */
    struct redis_replies replies;
    struct redis_rewrite rewrite;
};

static const struct config *config_of(const struct redis_session *session)
{
    return session->world->config(session->context);
}

static void send_command(struct redis_session *session, struct span bytes,
                         enum expectation_kind kind, int64_t number)
{
    session->world->to_broker(session->context, bytes);
    redis_replies_expect(&session->replies, kind, number, (struct span){ 0 });
}

/* Here and below, false means that the client has been paused, and its command is to come again. */
static bool await_replies(struct redis_session *session)
{
    if (session->replies.awaited.count == 0)
        return true;
    session->waiting = true;
    session->world->pause_client(session->context, true);
    return false;
}

static bool learn_login(struct redis_session *session)
{
    const struct redis_replies *replies = &session->replies;
    if (replies->login == LOGIN_ACCEPTED && !replies->moves)
        return true;
    if (replies->login == LOGIN_UNKNOWN && !replies->awaited.count)
        send_command(session, span_of("*1\r\n$4\r\nPING\r\n"), EXPECT_PROBE, 0);
    return await_replies(session);
}

static void hang_up(struct redis_session *session, const char *code, const char *why)
{
    if (code && !session->replies.reply.type) {
        char *error = xasprintf("-%s %s\r\n", code, why);
        session->world->to_client(session->context, span_of(error));
        free(error);
    }
    session->flow = FLOW_CLOSED;
    session->world->hang_up(session->context, why);
}

static void send_refusal(struct redis_session *session, const char *why)
{
    struct buf command = { 0 };
    redis_add_refusal(why, &command);
    send_command(session, buf_span(&command), EXPECT_NOTHING, 0);
    buf_free(&command);
}

static void describe_excess(const struct config *config, struct error *why)
{
    error_set(why, "the message is larger than %s; send less, or raise max_message_size",
              size_text(config->max_message_bytes).text);
}

static enum task_verdict judge(const struct config *config, struct span message, struct task *task,
                               struct error *why)
{
    return door_verdict(config, envelope_read_task(message, task, NULL, why), task, why);
}

static struct resp_words messages_of(const struct redis_command *push)
{
    struct resp_words words = push->arguments;
    struct span key;
    resp_next_word(&words, &key);
    return words;
}

static bool find_refusal(const struct config *config, const struct redis_command *push,
                         struct task *task, struct error *why)
{
    struct span message;
    for (struct resp_words words = messages_of(push); resp_next_word(&words, &message);) {
        if (message.len > (size_t)config->max_message_bytes) {
            *task = (struct task){ 0 };
            describe_excess(config, why);
            return true;
        }
        if (judge(config, message, task, why) == TASK_BAD_REQUEST && task_may_be_refused(task))
            return true;
    }
    return false;
}

static bool refuse(struct redis_session *session, const struct task *task, const char *why)
{
    if (!learn_login(session))
        return false;
    if (session->replies.login == LOGIN_ACCEPTED)
        session->world->refused(session->context, task, why);
    send_refusal(session, why);
    return true;
}

static bool relay_tasks(struct redis_session *session, const struct redis_command *push)
{
    if (!learn_login(session))
        return false;
    send_command(session, push->bytes, EXPECT_NOTHING, 0);
    struct span message;
    struct task task;
    struct error why;
    for (struct resp_words words = messages_of(push); resp_next_word(&words, &message);) {
        if (session->replies.login == LOGIN_ACCEPTED &&
            judge(config_of(session), message, &task, &why) == TASK_GOOD)
            session->world->relayed(session->context, &task);
    }
    return true;
}

static void recycle(struct buf *buf)
{
    if (buf->room > 256)
        buf_free(buf);
    buf_truncate(buf, 0);
}

static void send_rewritten(struct redis_session *session, const struct redis_command *command)
{
    struct redis_rewrite *rewrite = &session->rewrite;
    rewrite->tail = span_of("");
    redis_rewrite(config_of(session), command, session->world->queue_script, rewrite);
    session->world->to_broker(session->context, buf_span(&rewrite->head));
    session->world->to_broker(session->context, rewrite->tail);
    redis_replies_expect(&session->replies, command->verb->expectation, 0,
                         buf_span(&rewrite->queues));
    recycle(&rewrite->head);
    recycle(&rewrite->queues);
}

static bool handle_queue_command(struct redis_session *session, const struct redis_command *command)
{
    const struct config *config = config_of(session);
    bool is_publish = command->verb->treatment == TREAT_PUBLISH;
    bool bypass = session->world->bypass(session->context);
    int64_t database;
    struct task task;
    struct error why;
    if (!redis_replies_database(&session->replies, &database))
        return await_replies(session);

    if (database != config->broker.database || (bypass && !is_publish))
        send_command(session, command->bytes, EXPECT_NOTHING, 0);
    else if (bypass)
        return relay_tasks(session, command);
    else if (is_publish && find_refusal(config, command, &task, &why))
        return refuse(session, &task, why.text);
    else
        send_rewritten(session, command);
    return true;
}

/* If Redis itself fell silent, we could not tell which later commands it had accepted. */
static void handle_client(struct redis_session *session, const struct redis_command *command)
{
    static const char *const modes[] = { "ON", "OFF", "SKIP" };
    static const char reply_on[] = "*3\r\n$6\r\nCLIENT\r\n$5\r\nREPLY\r\n$2\r\nON\r\n";
    struct resp_words words = command->arguments;
    struct span word;
    if (words.left == 2 && resp_next_word(&words, &word) && span_is_nocase(word, "REPLY") &&
        resp_next_word(&words, &word)) {
        for (unsigned i = 0; i < COUNT_OF(modes); i++) {
            if (span_is_nocase(word, modes[i])) {
                send_command(session, span_of(reply_on), EXPECT_REPLY_ON + i, 0);
                return;
            }
        }
    }
    send_command(session, command->bytes, EXPECT_NOTHING, 0);
}

static void follow(struct redis_session *session, const struct redis_command *command)
{
    enum expectation_kind kind = command->verb->expectation;
    struct resp_words words = command->arguments;
    int64_t number = (int64_t)words.left;
    struct span word;
    if (kind == EXPECT_SELECT &&
        !(resp_next_word(&words, &word) && resp_to_int(word, &number) && number >= 0))
        kind = EXPECT_NOTHING;
    send_command(session, command->bytes, kind, number);
    if (kind == EXPECT_ANYTHING)
        session->flow = FLOW_BLIND;
}

static bool handle(struct redis_session *session, struct span bytes)
{
    struct redis_command command = redis_command_of(bytes);
    session->has_popped |= command.verb && command.verb->treatment == TREAT_POP;
    if (command.verb && command.verb->treatment == TREAT_FOLLOW)
        follow(session, &command);
    else if (command.verb && command.verb->treatment == TREAT_CLIENT)
        handle_client(session, &command);
    else if (command.verb && redis_names_queue(config_of(session), &command))
        return handle_queue_command(session, &command);
    else if (command.verb || resp_words_of(bytes).left) /* Redis does not answer an empty one */
        send_command(session, bytes, EXPECT_NOTHING, 0);
    return true;
}

/* Choose the flow for a large command, of which `bytes` is the start. */
static void handle_large(struct redis_session *session, struct span bytes)
{
    const struct config *config = config_of(session);
    struct redis_command command = redis_command_of(bytes);
    bool is_publish = command.verb && command.verb->treatment == TREAT_PUBLISH;
    bool matters = is_publish ? redis_names_queue(config, &command) : command.verb != NULL;
    bool too_large =
        (int64_t)bytes.len + session->scan.bytes_left > config->max_message_bytes + SLACK_BYTES;
    int64_t database = 0;
    if (matters && !learn_login(session))
        return;
    redis_replies_database(&session->replies, &database);
    if (is_publish && (database != config->broker.database ||
                       (too_large && session->world->bypass(session->context))))
        matters = false;

    if (!matters) {
        send_command(session, bytes, EXPECT_NOTHING, 0);
        session->flow = FLOW_PASS;
    } else if (session->replies.login != LOGIN_ACCEPTED) {
        hang_up(session, "NOAUTH", "Authentication required.");
    } else if (too_large) {
        struct error why;
        describe_excess(config, &why);
        refuse(session, &(struct task){ 0 }, why.text);
        session->flow = FLOW_DROP;
    }
}

/* Redis answers the commands before a bad one. */
static void end_for(struct redis_session *session, const struct error *err)
{
    if (await_replies(session))
        hang_up(session, "ERR", err->text);
}

/* An inline command goes on as an array, so that Redis cannot split it otherwise than we did. */
static size_t take_command(struct redis_session *session, struct span bytes)
{
    struct error err;
    struct buf array = { 0 };
    bool is_array = bytes.data[0] == '*';
    enum resp_status status = is_array
                                  ? resp_scan_array(&session->scan, bytes, &session->scanned, &err)
                                  : resp_read_inline(bytes, &session->scanned, &array, &err);
    struct span scanned = { bytes.data, session->scanned };
    bool taken = false;
    if (status == RESP_DONE) {
        taken = handle(session, is_array ? scanned : buf_span(&array));
    } else if (status == RESP_BAD) {
        end_for(session, &err);
    } else if (is_array && scanned.len > SMALL_BYTES) {
        handle_large(session, scanned);
        taken = session->flow != FLOW_KEEP;
    }
    buf_free(&array);
    if (status != RESP_MORE)
        session->scan = (struct resp_scan){ 0 };
    if (status != RESP_MORE || taken)
        session->scanned = 0;
    return taken ? scanned.len : 0;
}

static size_t take_rest(struct redis_session *session, struct span bytes)
{
    struct error err;
    size_t at = 0;
    enum resp_status status = resp_scan_array(&session->scan, bytes, &at, &err);
    if (status == RESP_BAD) {
        hang_up(session, session->replies.awaited.count > 1 ? NULL : "ERR", err.text);
        return 0;
    }
    if (session->flow == FLOW_PASS)
        session->world->to_broker(session->context, (struct span){ bytes.data, at });
    if (status == RESP_DONE)
        session->flow = FLOW_KEEP;
    return at;
}

/* The broker's own rule for loopback would let this peer in, and it cannot tell that it should not.
 */
static bool check_asked_for_login(struct redis_session *session)
{
    if (!learn_login(session))
        return false;
    session->must_be_asked = session->replies.login != LOGIN_WANTED;
    if (session->must_be_asked)
        hang_up(session, "DENIED",
                "headroom lets no other machine into a Redis that it reaches on loopback and that "
                "needs no password; set requirepass in Redis, and put the password in the URLs");
    return !session->must_be_asked;
}

static size_t take(struct redis_session *session, struct span bytes)
{
    if (session->waiting || session->flow == FLOW_CLOSED ||
        (session->must_be_asked && !check_asked_for_login(session)))
        return 0;
    if (session->flow == FLOW_BLIND) {
        session->world->to_broker(session->context, bytes);
        return bytes.len;
    }
    if (session->flow != FLOW_KEEP)
        return take_rest(session, bytes);
    if (session->replies.awaited.count >= MAX_AWAITED && !await_replies(session))
        return 0;
    return take_command(session, bytes);
}

size_t redis_session_from_client(struct redis_session *session, struct span bytes)
{
    size_t at = 0;
    for (size_t taken = 1; taken && at < bytes.len; at += taken)
        taken = take(session, (struct span){ bytes.data + at, bytes.len - at });
    return at;
}

void redis_session_from_broker(struct redis_session *session, struct span bytes)
{
    struct error err;
    if (session->flow == FLOW_CLOSED)
        return;
    if (!redis_replies_read(&session->replies, bytes, &err)) {
        hang_up(session, NULL, err.text);
    } else if (session->waiting && session->replies.awaited.count == 0) {
        session->waiting = false;
        session->world->pause_client(session->context, false);
    }
}

bool redis_session_is_at_rest(const struct redis_session *session)
{
    const struct redis_replies *replies = &session->replies;
    if (session->flow == FLOW_BLIND)
        return replies->untracked;
    return session->flow == FLOW_KEEP && !replies->awaited.count && !replies->reply.type &&
           !replies->in_multi && !replies->watching;
}

bool redis_session_has_popped(const struct redis_session *session)
{
    return session->has_popped;
}

struct redis_session *redis_session_new(const struct redis_world *world, void *context,
                                        bool hides_remote_peer)
{
    struct redis_session *session = xmalloc(sizeof *session);
    *session = (struct redis_session){ world, context, .must_be_asked = hides_remote_peer };
    redis_replies_init(&session->replies, world, context);
    return session;
}

void redis_session_free(struct redis_session *session)
{
    redis_replies_free(&session->replies);
    buf_free(&session->rewrite.head);
    buf_free(&session->rewrite.queues);
    free(session);
}
