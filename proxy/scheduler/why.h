/* Why tasks wait, in words. */
#pragma once

#include "proxy/scheduler/lookup.h"

/* The stats' "waiting": the `most` classes whose first task has waited longest. */
json_t *why_lines(struct scheduler *scheduler, size_t most, int64_t now_ms);

/* Append why the head of `line` waits. */
enum wait_reason why_head(struct line *line, int64_t now_ms, struct buf *out);

/* Each as `headroom why ID --json` prints it. The last is NULL if the id has no known ending. */
json_t *why_waiting(struct scheduler *scheduler, const struct whereabouts *found, int64_t now_ms);
json_t *why_running(const struct lease *lease);
json_t *why_ended(struct scheduler *scheduler, const char *id, int64_t now_ms);
