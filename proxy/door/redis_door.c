/* The door for Redis: joins a relay to the decisions of lib/door/redis_session.h. */
#include "lib/door/redis_session.h"
#include "proxy/door/relay.h"

static const unsigned char queue_script[] = {
#include "proxy/door/redis_queue.lua.inc"
};

static const struct config *get_config(void *relay)
{
    return relay_settings(relay)->config;
}

static bool get_bypass(void *relay)
{
    return relay_settings(relay)->bypass;
}

static void to_broker(void *relay, struct span bytes)
{
    relay_send(relay, SIDE_BROKER, bytes);
}

static void to_client(void *relay, struct span bytes)
{
    relay_send(relay, SIDE_CLIENT, bytes);
}

static void pause_client(void *relay, bool paused)
{
    relay_pause(relay, SIDE_CLIENT, paused);
}

static void hang_up(void *relay, const char *why)
{
    relay_close(relay, "%s", why);
}

static void diverted(void *relay, const char *queue)
{
    const struct door_settings *door = relay_settings(relay);
    door->hooks.diverted(door->hook_context, queue);
}

static void purged(void *relay, const char *queue)
{
    const struct door_settings *door = relay_settings(relay);
    door->hooks.purged(door->hook_context, queue);
}

static void refused(void *relay, const struct task *task, const char *why)
{
    const struct door_settings *door = relay_settings(relay);
    door->hooks.refused(door->hook_context, task, why);
}

static void relayed(void *relay, const struct task *task)
{
    const struct door_settings *door = relay_settings(relay);
    door->hooks.relayed(door->hook_context, task);
}

static void *open_session(struct relay *relay)
{
    static const struct redis_world world = {
        .queue_script = { (const char *)queue_script, sizeof queue_script - 1 },
        .config = get_config,
        .bypass = get_bypass,
        .to_broker = to_broker,
        .to_client = to_client,
        .pause_client = pause_client,
        .hang_up = hang_up,
        .diverted = diverted,
        .purged = purged,
        .refused = refused,
        .relayed = relayed,
    };
    return redis_session_new(&world, relay, relay_hides_remote_peer(relay));
}

static void close_session(void *session)
{
    redis_session_free(session);
}

static size_t from_client(void *session, struct span bytes)
{
    return redis_session_from_client(session, bytes);
}

static size_t from_broker(void *session, struct span bytes)
{
    redis_session_from_broker(session, bytes);
    return bytes.len;
}

static bool may_close(void *session)
{
    return redis_session_is_at_rest(session);
}

/* kombu notes a popped task in `unacked` over another connection, and loses it if that fails. */
static bool closes_first(void *session)
{
    return redis_session_has_popped(session);
}

/* Clients take these two errors, unlike others, for a lost connection, and so try again. */
const struct door_protocol redis_door_protocol = {
    .open = open_session,
    .close = close_session,
    .receive = { [SIDE_CLIENT] = from_client, [SIDE_BROKER] = from_broker },
    .may_close = may_close,
    .closes_first = closes_first,
    .when_full = "-ERR max number of clients reached\r\n",
    .when_unreachable = "-LOADING headroom cannot reach Redis; its log says why\r\n",
};
