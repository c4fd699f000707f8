"""A private certificate authority."""
import subprocess


class Authority:
    def __init__(self, directory, name="ca"):
        self.directory = directory
        self.cert, self.key = self._make(name, "-addext", "keyUsage=keyCertSign")

    def _make(self, name, *more):
        cert, key = self.directory / f"{name}.pem", self.directory / f"{name}.key"
        subprocess.run(["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                        "ec_paramgen_curve:P-256", "-nodes", "-days", "2", "-subj", f"/CN={name}",
                        "-out", cert, "-keyout", key, *more], check=True, capture_output=True)
        return cert, key

    def issue(self, name, valid_for="DNS:localhost"):
        """Return the files of a certificate and of its key."""
        return self._make(name, "-CA", self.cert, "-CAkey", self.key,
                          "-addext", "basicConstraints=CA:false",
                          "-addext", f"subjectAltName={valid_for}")
