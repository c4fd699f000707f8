/* Format 1 of the ledger and of tickets. These texts were written by a release, so every later one
 * must read them: never change them to make a test pass. */
#include "lib/base/json.h"
#include "lib/intake/directives.h"
#include "lib/intake/endings.h"
#include "lib/lease/lease_record.h"
#include "tests/unit/unit.h"

#define TICKET                         \
    "id%09%25\tapp.t\tcelery\tmemory=" \
    "1024B\t3\t1\t2\t1798193051200\t1798193060000\t0\t0\t7\t5\t1\t"
#define LEASE                                                                        \
    "alpha\tw@alpha\theadroom.host.alpha.w@alpha.celery\t2\t100\t1798193061000\t0\t" \
    "memory=1024B;resources=gpu:1\t2-3;1;\t" TICKET

START_TEST(a_ticket_is_read_and_written_as_released)
{
    struct ticket ticket;
    ck_assert(ticket_decode(span_of(TICKET "a later field\t"), &ticket));
    ck_assert_str_eq(ticket.id, "id\t%");
    ck_assert_int_eq(ticket.asked.memory_bytes, 1024);
    ck_assert(ticket.priority == 3 && ticket.retries == 1 && ticket.attempt == 2);
    ck_assert(ticket.arrived_ms == 1798193051200 && ticket.eta_ms == 1798193060000);
    ck_assert_int_eq(ticket.flags, TICKET_REVOKED | TICKET_RETURNED);
    struct buf text = { 0 };
    ticket_encode(&ticket, &text);
    ck_assert_str_eq(buf_text(&text), TICKET);
    buf_free(&text);
}

START_TEST(a_ticket_that_is_cut_short_is_refused)
{
    struct ticket ticket;
    for (size_t len = 0; len < strlen(TICKET) - 1; len++)
        ck_assert(!ticket_decode((struct span){ TICKET, len }, &ticket));
}

START_TEST(a_lease_is_read_and_written_as_released)
{
    struct lease_record record;
    ck_assert(lease_record_decode(span_of(LEASE), &record));
    ck_assert(record.state == LEASE_STARTED && record.pid == 100);
    char *grant = json_take_text(grant_json(&record.grant, &record.request));
    ck_assert_str_eq(grant, "{\"cpus\":[2,3],\"gpu\":[1]}");
    struct buf text = { 0 };
    lease_record_encode(&record, &text);
    ck_assert_str_eq(buf_text(&text), LEASE);
    buf_free(&text);
    free(grant);
}

START_TEST(endings_and_directives_are_read_as_released)
{
    struct endings endings = { 0 };
    endings_restore(&endings, "a", span_of("2\t1\t1798193062000\t" TICKET));
    ck_assert_int_eq(endings_find(&endings, "a")->outcome, OUTCOME_RETRIED);
    ck_assert_str_eq(endings_find(&endings, "a")->ticket, TICKET);
    endings_free(&endings);

    struct directives directives = { 0 };
    directives_restore(&directives, "a", span_of("0\t1798193062000\t"));
    directives_restore(&directives, "b", span_of("2\t1798193062000\tmemory=1024B"));
    ck_assert_int_eq(directives_find(&directives, "a")->kind, DIRECTIVE_REVOKE);
    ck_assert_int_eq(directives_find(&directives, "b")->kind, DIRECTIVE_RETRY);
    directives_free(&directives);
}

void unit_add_tests(TCase *tests)
{
    tcase_add_test(tests, a_ticket_is_read_and_written_as_released);
    tcase_add_test(tests, a_ticket_that_is_cut_short_is_refused);
    tcase_add_test(tests, a_lease_is_read_and_written_as_released);
    tcase_add_test(tests, endings_and_directives_are_read_as_released);
}
