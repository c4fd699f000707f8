/* Listening on a port that other processes of the same user may share. */
#pragma once

#include "lib/config/url.h"
#include "proxy/net/loop.h"

/* `accepted` owns `fd`. NULL if the address cannot be used. */
struct listener *listener_open(struct loop *loop, const struct address *address,
                               void (*accepted)(void *context, int fd), void *context,
                               struct error *err);

/* Leave the port to the others without resetting a connection, and then call `done`. */
void listener_retire(struct listener *listener, void (*done)(void *context));

/* Safe from `done`. NULL is allowed. */
void listener_close(struct listener *listener);
