/* `headroom run`: a door, a candidate for scheduler and the web server, with signals and reload. */
#pragma once

#include "proxy/daemon/config_files.h"

struct daemon_options {
    struct config_source source;
    bool door;
    bool scheduler;
    bool bypass;
};

/* Serve until told to stop. False, with `err`, if it cannot start. */
bool daemon_run(const struct daemon_options *options, struct error *err);
