/* OpenSSL contexts and sessions, and words for what goes wrong with them. TLS 1.2 is the oldest
 * version spoken. */
#pragma once

#include <openssl/ssl.h>

#include "lib/config/url.h"

/* Both return NULL, naming the file and the cause, if a file cannot be used. */
SSL_CTX *tls_client_context(const struct tls_options *options, struct error *err);
SSL_CTX *tls_server_context(const char *cert_file, const char *key_file, struct error *err);

/* A session on `fd`, whose handshake is still to come. `host` is a name or an address. */
SSL *tls_client_session(SSL_CTX *context, int fd, const char *host, bool check_hostname);
SSL *tls_server_session(SSL_CTX *context, int fd);

/* Say why the last call on `session` failed, with the remedy where there is a usual one. */
void tls_explain(const SSL *session, struct error *err);
