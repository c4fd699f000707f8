/* Outgoing connections: DNS, IPv6, TLS, alternatives and Sentinel. */
#pragma once

#include <event2/bufferevent.h>

#include "lib/config/url.h"
#include "proxy/net/loop.h"

struct dialer;
struct dial;

/* Dials the server that `url`, which is copied, names. NULL if its TLS files cannot be used. */
struct dialer *dialer_new(struct loop *loop, const struct url *url, struct error *err);
void dialer_free(struct dialer *dialer);

/* `link` is connected, past any TLS handshake but not logged in, and now the callee's to free.
 * Or it is NULL, and `why` names the address, the cause and the remedy. */
typedef void dial_done(void *context, struct bufferevent *link, const char *why);

/* Try each alternative once, starting from the last that worked. `done` is called once, within a
 * bounded time, and never before this returns. */
struct dial *dial_start(struct dialer *dialer, dial_done *done, void *context);

/* Only before `done`, which is then not called. */
void dial_cancel(struct dial *dial);
