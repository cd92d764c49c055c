import contextlib
import errno
import hashlib
import ssl

import aiohttp
import trustme
from support import random_bytes
from websites import Website


def test_a_site_is_read_only_if_its_certificate_is_trusted(reach):
    certificate, tls = trustme.CA().issue_cert("127.0.0.1"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate.configure_cert(tls)
    digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate.cert_chain_pems[0].bytes().decode())).digest()
    data = bytes(random_bytes(100_000))
    with contextlib.closing(Website(tls)) as site:
        site.put("f", data)
        assert reach(site.url).open(b"f") == -errno.EIO
        assert site.log == []
        client = reach(site.url, {"ssl": aiohttp.Fingerprint(digest)})
        assert client.read([(client.open(b"f"), 0, len(data))]) == [data]
