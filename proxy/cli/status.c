#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "proxy/cli/console.h"
#include "proxy/cli/overview.h"

#define CLEAR_SCREEN "\033[H\033[2J"

static int show(struct console *console, bool clear)
{
    json_t *stats = console_stats(console);
    if (clear)
        (void)fputs(CLEAR_SCREEN, stdout);
    if (!stats)
        return console_no_stats(console);
    if (console->call->json)
        cli_print_json(json_incref(stats));
    else
        overview_print(stats);
    json_decref(stats);
    return EXIT_SUCCESS;
}

static int status(struct console *console)
{
    if (!cli_option(console->call, "watch"))
        return show(console, false);

    /* Until it is interrupted, or its reader has gone. */
    do {
        show(console, isatty(STDOUT_FILENO));
        if (fflush(stdout) != 0)
            return EXIT_SUCCESS;
        console_sleep(console, 1000);
    } while (putchar('\n') != EOF);
    return EXIT_SUCCESS;
}

static int run(const struct invocation *call)
{
    return console_run(call, status);
}

const struct command status_command = {
    .name = "status",
    .summary = "show hosts, queues, roles, what waits, and warnings",
    .prints_json = true,
    .options = { { "watch", NULL, "redraw every second" } },
    .run = run,
};
