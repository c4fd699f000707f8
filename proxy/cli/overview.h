/* The stats, for a person at a terminal. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

void overview_print(json_t *stats);

/* The stats' "waiting". Returns false, printing nothing, if it is empty. */
bool overview_print_waiting(const json_t *waiting, size_t most);
