"""An authority for tests, and one certificate of it that serves a server and a client alike."""

import trustme


class Certificates:
    """`ca`, `cert` and `key` are the paths of PEM files. Each instance is its own authority."""

    def __init__(self, folder, names=("localhost", "127.0.0.1", "::1")):
        folder.mkdir(parents=True, exist_ok=True)
        self.ca, self.cert, self.key = (str(folder / f"{n}.pem") for n in ("ca", "cert", "key"))
        authority = trustme.CA()
        issued = authority.issue_cert(*names)
        authority.cert_pem.write_to_path(self.ca)
        issued.cert_chain_pems[0].write_to_path(self.cert)
        issued.private_key_pem.write_to_path(self.key)
