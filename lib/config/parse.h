/* From the text of headroom.conf to a config. Errors read "file:line: what; the remedy". */
#pragma once

#include "lib/config/settings.h"

struct config_text {
    const char *path; /* NULL, with no text, when there is no file */
    struct span text;
    environment_lookup *environment; /* may be NULL: nothing is set */
};

/* From the command line. Each may be NULL. */
struct config_overrides {
    const char *broker;
    const char *listen;
    const char *state; /* where no broker is named, it is the broker too */
};

/* `overrides` may be NULL. Returns NULL on an error. */
struct config *config_parse(const struct config_text *file,
                            const struct config_overrides *overrides, struct error *err);
