/* One run of the autoscaling provider: a program, started with no shell, that never blocks us. */
#pragma once

#include "lib/base/span.h"
#include "proxy/net/loop.h"

enum {
    PROVIDER_MAX_OUTPUT = 1024 * 1024,
    PROVIDER_MAX_ERRORS = 2000, /* the end of its standard error is kept */
};

/* Borrowed for the callback. */
struct provider_result {
    bool ok;
    const char *ending; /* "exited with status 3" */
    struct span output;
    struct span errors;
};

struct provider_run;

/* `argv` ends with NULL, and starts with the program's path. `done` is called once, and not before
 * this returns; the run is then freed. At the time-out, the program and its children are killed. */
struct provider_run *provider_start(struct loop *loop, const char *const *argv, int64_t timeout_ms,
                                    void (*done)(void *context, const struct provider_result *),
                                    void *context);

/* Stop waiting, with no call of `done`. The program goes on: cutting `up` short could leave half a
 * machine that no list shows. */
void provider_abandon(struct provider_run *run);
