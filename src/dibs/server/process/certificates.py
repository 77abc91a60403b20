"""Creates the site's TLS certificate, which tokens pin, and signs a certificate for each server with it."""

import ipaddress
import ssl
from collections.abc import Iterable
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from dibs.model.access.tokens import SITE_NAME
from dibs.system.home import Home, save

_PEM = serialization.Encoding.PEM
_FROM, _UNTIL = datetime(1970, 1, 2, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
"""Certificates are valid for all time. Trust rests on the fingerprint, so a wrong clock cannot break it."""


def _make(name: str, hosts: Iterable[str], site: bytes | None) -> bytes:
    """Returns a new key and certificate in PEM, signed by `site`, or self-signed if that is None."""
    key, subject = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]),
    )
    signer = serialization.load_pem_private_key(site, None) if site else key
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    usage = x509.KeyUsage(True, False, False, False, False, site is None, False, False, False)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(x509.load_pem_x509_certificate(site).subject if site else subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_FROM)
        .not_valid_after(_UNTIL)
        .add_extension(x509.BasicConstraints(site is None, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
        .add_extension(x509.SubjectAlternativeName(map(_name, dict.fromkeys(hosts))), critical=False)
        .sign(signer, hashes.SHA256())
    )
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + certificate.public_bytes(_PEM)


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def new_site() -> bytes:
    return _make("dibs site", [SITE_NAME], None)


def for_builds(site: bytes, hosts: Iterable[str]) -> tuple[bytes, str]:
    """Returns the key and certificate with which this server serves builds, and the site's certificate."""
    own = _make("dibs server", [SITE_NAME, *(host for host in hosts if host.isascii())], site)
    return own, x509.load_pem_x509_certificate(site).public_bytes(_PEM).decode()


def install(home: Home, site: bytes, hosts: Iterable[str]) -> tuple[ssl.SSLContext, bytes]:
    """Writes this server's TLS files. Returns the context to serve with and the site's certificate in DER."""
    certificate = x509.load_pem_x509_certificate(site)
    save(home.certificate, certificate.public_bytes(_PEM))
    pinned = _context(home, site)
    own = _context(home, _make("dibs server", [host for host in hosts if host.isascii()], site))

    def choose(connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object) -> None:
        if name == SITE_NAME:
            connection.context = pinned

    own.sni_callback = choose
    return own, certificate.public_bytes(serialization.Encoding.DER)


def _context(home: Home, pair: bytes) -> ssl.SSLContext:
    save(home.tls_key, pair)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # Send no session tickets: a client takes any data on an idle connection to mean that it has closed.
    context.num_tickets = 0
    context.load_cert_chain(home.tls_key)
    return context
