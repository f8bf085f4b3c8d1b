"""Serving certificates.

Each pod makes its own key, which never leaves it, and adds the self-signed certificate to the APIService's
`caBundle`. So there is no Secret to guard and no shared authority to rotate. A certificate is used only once
it has stood in the bundle long enough for every API server to have seen it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Final, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from omni_operator.api.names import label_value

_CLOCK_SKEW: Final = timedelta(hours=1)
# Caps the bundle, because the certificate of a deleted pod stays in it until it expires.
MAX_BUNDLE_SIZE: Final = 32


@dataclass(frozen=True, kw_only=True)
class Identity:
    certificate: x509.Certificate
    key_and_certificate: bytes = field(repr=False)
    renew_at: datetime


@dataclass(frozen=True, kw_only=True)
class Issuer:
    pod: str
    host: str
    lifetime: timedelta = timedelta(days=14)
    settling_time: timedelta = timedelta(seconds=3)

    def issue(self, now: datetime) -> Identity:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, label_value(self.pod))])
        certificate = (
            x509.CertificateBuilder()
            .subject_name(name)
            .issuer_name(name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SKEW)
            .not_valid_after(now + self.lifetime)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(self.host)]), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(key, hashes.SHA256())
        )
        key_text = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return Identity(
            certificate=certificate,
            key_and_certificate=key_text + write_bundle([certificate]),
            renew_at=now + self.lifetime / 2,
        )


@dataclass(frozen=True, kw_only=True)
class Keyring:
    serving: Identity
    # The same as `serving`, except during a renewal.
    newest: Identity
    in_bundle_since: datetime | None = None
    # Whether the API servers have had time to learn `serving`.
    trusted: bool = False

    @classmethod
    def start(cls, issuer: Issuer, now: datetime) -> Self:
        identity = issuer.issue(now)
        return cls(serving=identity, newest=identity)

    @property
    def certificates(self) -> list[x509.Certificate]:
        return list(dict.fromkeys([self.serving.certificate, self.newest.certificate]))

    def advance(self, issuer: Issuer, bundle: Sequence[x509.Certificate], now: datetime) -> Self:
        """The next state, given the bundle as the cluster has it."""
        if now >= self.newest.renew_at:
            return replace(self, newest=issuer.issue(now), in_bundle_since=None)
        if self.newest.certificate not in bundle:
            return replace(self, in_bundle_since=None)
        if self.in_bundle_since is None:
            return replace(self, in_bundle_since=now)
        if now >= self.in_bundle_since + issuer.settling_time:
            return replace(self, serving=self.newest, trusted=True)
        return self


def bundle_with(
    own: Sequence[x509.Certificate], bundle: Sequence[x509.Certificate], now: datetime
) -> list[x509.Certificate]:
    """A bundle that holds `own`. It is tidied only when it must be written, so pods never fight over it."""
    if all(certificate in bundle for certificate in own):
        return list(bundle)
    others = [c for c in bundle if c.subject != own[0].subject and c.not_valid_after_utc > now]
    others.sort(key=lambda certificate: certificate.not_valid_after_utc, reverse=True)
    return [*own, *others][:MAX_BUNDLE_SIZE]


def read_bundle(text: bytes) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(text)
    except ValueError:
        # Empty or damaged: every pod adds its own again.
        return []


def write_bundle(bundle: Sequence[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(serialization.Encoding.PEM) for certificate in bundle)
