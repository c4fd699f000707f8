#include "tests/unit/config_text.h"

#include "lib/config/capacity_file.h"
#include "tests/unit/unit.h"

struct config *config_from_text(const char *text)
{
    struct error err;
    struct config_text file = { .path = "etc/headroom.conf", .text = span_of(text) };
    struct config *config = config_parse(&file, NULL, &err);
    ck_assert_msg(config, "%s", err.text);
    return config;
}

void config_add_host_text(struct config *config, const char *name, const char *text)
{
    struct error err;
    struct config_text file = { .path = name, .text = span_of(text) };
    ck_assert_msg(config_add_host(config, name, &file, &err), "%s", err.text);
}
