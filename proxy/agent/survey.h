/* Keeps a watch up to date from /proc. Cheap files are read at every call, dear ones rarely. */
#pragma once

#include "lib/agent/watch.h"

struct survey;

/* The clock that processes' start times are on. */
int64_t clock_boot_ms(void);

/* `watch` is borrowed. NULL if /proc is not that of the agent's own pid namespace. */
struct survey *survey_open(struct watch *watch, struct error *err);
void survey_close(struct survey *survey);

/* Stands for this boot and this pid namespace. */
int64_t survey_space(struct survey *survey);

/* Find the processes that have begun and ended, verify workers, and link the watch. */
void survey_processes(struct survey *survey);

/* Measure the workers' processes, and total the watch. */
void survey_memory(struct survey *survey);

/* Whether the pid is still this process's. Ask just before touching it. */
bool survey_confirm(struct survey *survey, const struct proc *process);

/* SIGKILL a task's whole tree. False, with errno set, if its pool child could not be signalled. */
bool survey_kill(struct survey *survey, const struct watched_task *task);
