/* Broker and ledger URLs, spelt as for Celery. */
#pragma once

#include "lib/base/buf.h"
#include "lib/base/error.h"
#include "lib/base/limits.h"

enum {
    MAX_ALTERNATIVES = 16
};

enum url_kind {
    URL_REDIS,
    URL_SENTINEL, /* the addresses are sentinels' */
    URL_AMQP,
};

struct address {
    char host[NAME_SIZE]; /* an IPv6 address has no brackets */
    int port;
};

/* Strings are owned, and NULL if absent. */
struct tls_options {
    bool enabled;
    bool verify;         /* the certificate chain; on unless ssl_cert_reqs says none */
    bool check_hostname; /* on with `verify`, unless ssl_check_hostname says no */
    char *ca_file;
    char *cert_file;
    char *key_file;
};

/* Alternatives (separated by `;`) differ only in their address. */
struct url {
    enum url_kind kind;
    struct address addresses[MAX_ALTERNATIVES];
    size_t address_count;
    char *user;     /* or NULL; guest on AMQP */
    char *password; /* or NULL; guest on AMQP */
    int database;
    char *vhost;
    char *sentinel_master;
    char *sentinel_password;
    struct tls_options tls;
};

/* Errors never repeat the password. Free with url_free(), also after a failure. */
bool url_parse(const char *text, struct url *url, struct error *err);
void url_free(struct url *url);

/* Append the URL with no password, for logs and messages. */
void url_describe(const struct url *url, struct buf *out);

/* "127.0.0.1:6380", "[::1]:6380", or ":6380" for every interface. */
bool address_parse(struct span text, struct address *address, struct error *err);
void address_describe(const struct address *address, struct buf *out);
