/* One attempt to reach one host and port: look the name up, try each of its addresses, shake
 * hands. Each step has a few seconds. */
#pragma once

#include "proxy/net/loop.h"
#include "proxy/net/socket.h"

struct connect_target {
    struct address address;
    SSL_CTX *tls; /* borrowed, or NULL */
    bool check_hostname;
};

/* `socket` is the callee's to close; or it is NO_SOCKET, and `why` gives the cause and remedy. */
typedef void connect_done(void *context, struct socket socket, const char *why);

/* `done` is called once, and never before this returns. */
struct connect *connect_start(struct loop *loop, const struct connect_target *target,
                              connect_done *done, void *context);

/* Only before `done`, which is then not called. NULL is allowed. */
void connect_cancel(struct connect *attempt);
