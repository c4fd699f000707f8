#include <stdlib.h>

#include "proxy/cli/command.h"
#include "proxy/daemon/daemon.h"
#include "proxy/net/log.h"

static int run(const struct invocation *call)
{
    const char *only = cli_option(call, "only");
    struct daemon_options options = {
        .source = cli_config_source(call),
        .door = !only || text_equals(only, "door"),
        .scheduler = !only || text_equals(only, "scheduler"),
        .bypass = cli_option(call, "bypass") != NULL,
    };
    if (!options.door && !options.scheduler)
        return cli_usage_error(call, "--only takes door or scheduler, not \"%s\"", only);
    if (cli_option(call, "verbose"))
        log_set_level(LOG_LEVEL_DEBUG);
    struct error err;
    return daemon_run(&options, &err) ? EXIT_SUCCESS : cli_fail("%s", err.text);
}

const struct command run_command = {
    .name = "run",
    .summary = "run the daemon, in the foreground",
    .options = { { "broker", "URL", "the broker, spelt as for Celery" },
                 { "state", "URL", "the Redis for the ledger, if the broker is RabbitMQ" },
                 { "listen", "ADDR", "where clients connect, such as 127.0.0.1:6380" },
                 { "only", "door|scheduler", "run one half" },
                 { "bypass", NULL, "turn the bypass on before serving" },
                 { "verbose", NULL, "log each admission and each ending" } },
    .run = run,
};
