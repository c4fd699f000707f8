#include "proxy/cli/command.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    LINE_SIZE = 4096
};

const char *cli_option(const struct invocation *call, const char *name)
{
    const struct command_option *options = call->command->options;
    for (size_t i = 0; i < MAX_OPTIONS && options[i].name; i++)
        if (text_equals(options[i].name, name))
            return call->values[i];
    return NULL;
}

static void print_line(FILE *stream, const char *prefix, const char *text)
{
    struct buf line = { 0 };
    text_add_printable(&line, span_of(text));
    (void)fprintf(stream, "%s%s\n", prefix, buf_text(&line));
    buf_free(&line);
}

int cli_fail(const char *format, ...)
{
    (void)fflush(stdout);
    char text[LINE_SIZE];
    TEXT_FORMAT(text, sizeof text, format);
    print_line(stderr, "headroom: ", text);
    return EXIT_FAILURE;
}

int cli_usage_error(const struct invocation *call, const char *format, ...)
{
    char text[LINE_SIZE];
    TEXT_FORMAT(text, sizeof text, format);
    print_line(stderr, "headroom: ", text);
    (void)fprintf(stderr, "Try: headroom %s --help\n", call->command->name);
    return EXIT_USAGE;
}

void cli_print(const char *format, ...)
{
    char text[LINE_SIZE];
    TEXT_FORMAT(text, sizeof text, format);
    print_line(stdout, "", text);
}

void cli_print_json(json_t *value)
{
    (void)json_dumpf(value, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15));
    putchar('\n');
    json_decref(value);
}

struct config_source cli_config_source(const struct invocation *call)
{
    return (struct config_source){
        .path = call->config_path,
        .broker = cli_option(call, "broker"),
        .listen = cli_option(call, "listen"),
        .state = cli_option(call, "state"),
    };
}

struct config *cli_load_config(const struct invocation *call)
{
    struct config_source source = cli_config_source(call);
    struct error err;
    struct config *config = config_files_load(&source, &err);
    if (!config)
        cli_fail("%s", err.text);
    return config;
}
