/* What the files of the AMQP door share: one client's connection, frame by frame.
 *
 * Frames pass as they are, but for a few methods on the configured vhost. The door keeps the
 * highest channel number from the client, and runs its own errands there, on the client's login. */
#pragma once

#include <sys/queue.h>

#include "lib/base/map.h"
#include "lib/wire/amqp_content.h"
#include "lib/wire/amqp_topology.h"
#include "proxy/door/relay.h"

enum session_state {
    SESSION_NEW,        /* waits for the client's greeting */
    SESSION_LOGGING_IN, /* waits for connection.open-ok */
    SESSION_OPEN,
    SESSION_DISMISSED, /* the door is draining: waits for what the client had already sent */
    SESSION_LEAVING,   /* waits for the broker's connection.close-ok */
    SESSION_OVER,
};

/* What becomes of a frame. */
enum fate {
    FATE_PASS,
    FATE_TAKEN, /* dropped, or sent in another form */
    FATE_WAIT,  /* offer it again later */
};

struct lane {
    /* A publish that has begun. Nothing may be put between its frames. */
    bool awaits_header;
    uint64_t body_left;

    bool closing;
    bool confirms;
    bool drops_next_ack;
    bool acks; /* the client is to acknowledge what it gets */
    uint64_t published;
    uint64_t confirmed;
    uint64_t last_delivered;
    uint64_t unacked; /* at most */
};

enum errand_kind {
    ERRAND_NONE,
    ERRAND_FIND_ORIGINAL,
    ERRAND_FIND_INBOX,
    ERRAND_DECLARE_INBOX,
    ERRAND_LENGTH,
    ERRAND_PURGE,
};

/* One at a time; the client is not read meanwhile. */
struct errand {
    enum errand_kind kind;
    char *queue;
    struct place
        place; /* what is being asked about; an original, while the client's own request is */
    uint16_t channel; /* the client's */
    bool wants_reply;
    bool resting; /* between the two rounds of a purge */
    bool repeated;
    uint64_t messages;
    uint32_t consumers;
};

struct session {
    struct relay *relay;
    const struct door_settings *door;
    enum session_state state;
    bool awaits_vhost; /* the client has asked for one, and is not read until it is let in */
    bool is_managed_vhost;
    bool is_py_amqp;
    size_t frame_max;
    amqp_connection_tune_t offer; /* the broker's */
    amqp_pool_t pool;
    struct buf out;
    struct timer *timer;

    struct lane *lanes; /* by channel number */
    size_t lane_count;

    uint16_t own_channel;
    bool own_channel_is_open;
    struct errand errand;
    struct map inboxes;

    LIST_HEAD(, consumer) consumers; /* of managed queues */
    size_t consumer_bytes;
    bool consumers_lag; /* behind the bypass switch */
    char *fence;
};

/* amqp_door.c */
void session_send(struct session *session, enum side to, uint16_t channel, uint32_t method,
                  const void *fields);
void session_send_out(struct session *session, enum side to); /* and empty `out` */

/* Go on with an errand, or with leaving. */
void session_wake_after(struct session *session, int64_t ms);

/* Tell the client why, and close. Returns FATE_TAKEN. */
enum fate session_refuse(struct session *session, uint16_t code, const char *why);

/* NULL, with the session refused, if the method is malformed. Lasts until the next call. */
void *session_decode(struct session *session, const struct amqp_frame *frame);

/* True, with a copy in `queue`, if `name` is a managed queue of this connection's vhost. */
bool session_manages(const struct session *session, amqp_bytes_t name, char queue[NAME_SIZE]);

/* amqp_login.c: channel 0. */
size_t login_greet(struct session *session, struct span bytes);
enum fate login_from_client(struct session *session, const struct amqp_frame *frame);
enum fate login_from_broker(struct session *session, const struct amqp_frame *frame);
void login_dismiss(struct session *session);
void login_leave(struct session *session);

/* amqp_lanes.c: what is under way on each of the client's channels. */
struct lane *lane_of(struct session *session, uint16_t channel);
void lane_note(struct session *session, enum side from, const struct amqp_frame *frame);
bool lane_is_publishing(const struct lane *lane);
bool lanes_are_publishing(const struct session *session);
bool lanes_are_at_rest(const struct session *session);

/* amqp_publish.c. `after` is what has arrived behind the frame. */
enum fate publish_divert(struct session *session, const struct amqp_frame *frame,
                         struct span after);
enum fate publish_explain_return(struct session *session, const struct amqp_frame *frame);
void publish_note_inbox(struct session *session, const char *queue, bool exists);

/* amqp_fence.c */
enum fate fence_consume(struct session *session, const struct amqp_frame *frame);
enum fate fence_get(struct session *session, const struct amqp_frame *frame);
void fence_cancel(struct session *session, const struct amqp_frame *frame);
void fence_forget_channel(struct session *session, uint16_t channel);
void fence_follow_bypass(struct session *session);
void fence_note_original(struct session *session, const char *queue, bool exists);
void fence_free(struct session *session);

/* amqp_errand.c */
void errand_find_original(struct session *session, const char *queue);
void errand_find_inbox(struct session *session, const char *queue);
enum fate errand_length(struct session *session, const struct amqp_frame *frame);
enum fate errand_purge(struct session *session, const struct amqp_frame *frame);
enum fate errand_from_broker(struct session *session, const struct amqp_frame *frame);
void errand_go_on(struct session *session);
void errand_end(struct session *session);
