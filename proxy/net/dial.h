/* Outgoing connections: DNS, IPv6, TLS, alternatives and Sentinel. */
#pragma once

#include "lib/config/url.h"
#include "proxy/net/loop.h"
#include "proxy/net/socket.h"

struct dialer;
struct dial;

/* Dials the server that `url`, which is copied, names. NULL if its TLS files cannot be used. */
struct dialer *dialer_new(struct loop *loop, const struct url *url, struct error *err);

/* Only once its dials are done or cancelled. NULL is allowed. */
void dialer_free(struct dialer *dialer);

/* Call `moved` when the sentinels name a new master: links to the old one must be dropped, since
 * it may go on accepting writes that will be thrown away. */
void dialer_watch(struct dialer *dialer, void (*moved)(void *context), void *context);

/* The server that was last reached is of no use: start the next dial at the alternative after it.
 */
void dialer_skip(struct dialer *dialer);

/* Append the address that was last reached. */
void dialer_describe(const struct dialer *dialer, struct buf *out);

/* `socket` is connected, past any TLS handshake but not logged in, and now the callee's to close.
 * Or it is NO_SOCKET, and `why` names the address, the cause and the remedy. */
typedef void dial_done(void *context, struct socket socket, const char *why);

/* Try each alternative once, starting from the last that worked. `done` is called once, within a
 * bounded time, and never before this returns. */
struct dial *dial_start(struct dialer *dialer, dial_done *done, void *context);

/* Only before `done`, which is then not called. */
void dial_cancel(struct dial *dial);
