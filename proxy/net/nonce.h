/* Names that no other process, here or elsewhere, will choose. */
#pragma once

struct nonce {
    char text[17];
};

struct nonce nonce_new(void);
