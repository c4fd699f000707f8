/* A scaler's life, its step, and its log of decisions. */
#include <stdlib.h>

#include "lib/scale/internal.h"

struct scaler *scale_new(const struct config *config, struct sched *sched,
                         const struct scale_hooks *hooks, void *context)
{
    struct scaler *scaler = xmalloc(sizeof *scaler);
    *scaler = (struct scaler){ .config = config,
                               .sched = sched,
                               .hooks = *hooks,
                               .context = context,
                               .changed_ms = INT64_MIN,
                               .short_ms = INT64_MAX };
    return scaler;
}

void scale_free(struct scaler *scaler)
{
    if (!scaler)
        return;
    map_clear(&scaler->machines, free);
    map_clear(&scaler->numbers, free);
    free(scaler);
}

void scale_step(struct scaler *scaler, int64_t now_ms)
{
    const struct autoscale *settings = &scaler->config->autoscale;
    scaler->now_ms = now_ms;
    scale_watch(scaler);
    if (!settings->provider || !scale_elapsed(scaler, scaler->decide_ms, settings->interval_ms) ||
        (!scaler->has_listed && !settings->dry_run))
        return;
    scaler->decide_ms = now_ms;
    scale_grow(scaler);
    scale_shrink(scaler);
}

void scale_decide(struct scaler *scaler, const char *format, ...)
{
    struct scale_decision *newest = scaler->decisions;
    memmove(newest + 1, newest, (SCALE_DECISIONS - 1) * sizeof *newest);
    scaler->decision_count = MIN(scaler->decision_count + 1, SCALE_DECISIONS);
    scaler->changed = true;

    newest->time_ms = scaler->now_ms;
    TEXT_FORMAT(newest->text, sizeof newest->text, format);
    if (scaler->hooks.decided)
        scaler->hooks.decided(scaler->context, newest->text);
}
