#include "proxy/net/nonce.h"

#include <event2/util.h>
#include <inttypes.h>
#include <stdio.h>

struct nonce nonce_new(void)
{
    uint64_t bits;
    evutil_secure_rng_get_bytes(&bits, sizeof bits);
    struct nonce nonce;
    (void)snprintf(nonce.text, sizeof nonce.text, "%016" PRIx64, bits);
    return nonce;
}
