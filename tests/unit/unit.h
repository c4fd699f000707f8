/* What every unit test program shares. Tests run from the top of the checkout. */
#pragma once

#include <check.h>
#include <stdint.h>

/* Each test file defines this: it adds its tests to `tests`. */
void unit_add_tests(TCase *tests);

/* A number below `bound`, from a generator seeded by $SEED or the clock. The seed is printed. */
uint64_t unit_random(uint64_t bound);
