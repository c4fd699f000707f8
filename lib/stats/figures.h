/* Numbers in the stats JSON, by a path such as "memory.reserved". */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* False if it is absent, or neither a number nor a boolean. `value` may be NULL. */
bool figure_find(const json_t *value, const char *path, double *figure);

/* 0 if figure_find() finds none. */
double figure_of(const json_t *value, const char *path);

/* Over the members of `object`. */
double figure_sum(const json_t *object, const char *path);

bool figure_host_is(const json_t *host, const char *state);

/* How many of `hosts` are in `state`. */
int figure_hosts_in(const json_t *hosts, const char *state);
