"""Sends mail to a real SMTP server on loopback."""

import asyncio
import socket

import pytest
from aiosmtpd.smtp import AuthResult

from dibs import InvalidError
from dibs.config.settings import parse_settings
from dibs.model.subscriptions import check_address
from dibs.server.notify import mail
from dibs.server.process import certificates
from dibs.system.home import Home

LOGIN = {"user": "dibs", "password": "sesame"}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:aiosmtpd", "ignore:Requiring AUTH")


def settings(server, **keys):
    keys = {"server": server, "from": "dibs@lab.test", **keys}
    return parse_settings({f"smtp_{key}": value for key, value in keys.items() if value is not None}).smtp


def send(server, subject="Hello", **keys):
    smtp = settings(server, **keys)
    message = mail.compose(smtp, "lab", "ada@lab.test", "abc", subject, f"{subject}\n.\nend")
    return asyncio.run(mail.send(smtp, "ada@lab.test", message))


def authenticate(server, session, envelope, mechanism, login):
    return AuthResult(success=tuple(login) == (b"dibs", b"sesame"), handled=False)


@pytest.fixture
def tls(tmp_path):
    """A server's TLS context that is valid for 127.0.0.1, and the file of the authority that signed it."""
    (home := Home(str(tmp_path / "tls"))).create()
    return certificates.install(home, certificates.new_site(), ["127.0.0.1"])[0], home.certificate


def test_starttls_verifies_the_certificate_before_the_login(mail_server, tls):
    server = mail_server(
        tls_context=tls[0], require_starttls=True, authenticator=authenticate, auth_required=True
    )
    secure = {"security": "starttls", "ca_file": tls[1]}
    for address, keys, cause in [
        (server.address, LOGIN | {"security": "starttls"}, "has a certificate that is not trusted"),
        (f"localhost:{server.port}", LOGIN | secure, "not trusted: Hostname mismatch"),
        (server.address, LOGIN | secure | {"password": "sesame2"}, "refused smtp_user and smtp_password"),
        (server.address, secure, "refused the sender dibs@lab.test: 530"),
        (server.address, LOGIN, "does not offer a login"),
        (server.address, {"security": "tls"}, "failed the TLS handshake"),
        (server.address, secure | {"ca_file": f"{tls[1]}.absent"}, "smtp_ca_file cannot be read: No such"),
    ]:
        state, detail = send(address, **keys)
        assert state == "pending" and cause in detail and "sesame" not in detail
    assert not server.mails
    assert send(server.address, **LOGIN, **secure)[0] == "delivered" and len(server.mails) == 1


def test_tls_from_the_first_byte(mail_server, tls):
    server = mail_server(ssl_context=tls[0], authenticator=authenticate, auth_require_tls=False)
    assert "not trusted" in send(server.address, security="tls", **LOGIN)[1]
    assert send(server.address, security="tls", ca_file=tls[1], **LOGIN)[0] == "delivered"
    assert len(server.mails) == 1


def test_a_failure_names_its_cause_and_only_a_permanent_one_is_final(mail_server, monkeypatch):
    server = mail_server()
    named = f"the SMTP server {server.address}"
    server.refusals = ["450 try later", "550 no such user"]
    assert send(server.address) == ("pending", f"{named} refused the address: 450 try later")
    assert send(server.address) == ("failed", f"{named} refused the address: 550 no such user")
    assert "does not offer STARTTLS" in send(server.address, security="starttls")[1] and not server.mails
    server.close()
    assert send(server.address) == ("pending", f"{named} cannot be reached: Connection refused")
    monkeypatch.setattr(mail, "_TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert send(f"127.0.0.1:{silent.getsockname()[1]}")[1].endswith("did not answer within 0.1 s")


def test_a_subject_that_nearly_fills_a_line_arrives_unchanged(mail_server):
    server, subject = mail_server(), "word " * 14 + "end"
    send(server.address, subject)
    assert server.mails[0]["Subject"] == subject


def test_a_subject_cannot_add_a_header(mail_server):
    server = mail_server()
    for subject in ("a\r\nBcc: eve@lab.test", "=?utf-8?q?a=0D=0ABcc:_eve@lab.test?=", "é\u2028" * 90):
        assert send(server.address, subject)[0] == "delivered"
        received = server.mails[-1]
        assert "Bcc" not in received and received["Subject"].isprintable()
        assert server.envelopes[-1].rcpt_tos == ["ada@lab.test"] and server.envelopes[-1].content.isascii()
        assert received.get_content().split()[-2:] == [".", "end"]
    assert (received["From"], received["Message-ID"]) == ("dibs at lab <dibs@lab.test>", "<abc@lab.test>")


@pytest.mark.parametrize(
    "address",
    [
        "",
        "ada",
        "a@b.test,c@d.test",
        "Ada <a@b.test>",
        "a@b.test\n",
        "a%c@b.test",
        "é@b.test",
        "a" * 250 + "@b.test",
    ],
)
def test_only_one_plain_address_is_accepted(address):
    check_address("ada.o'neil+dibs@mail.Example.org")
    with pytest.raises(InvalidError, match="is not an email address"):
        check_address(address)


def test_the_connection_is_encrypted_by_default_unless_it_stays_on_the_machine():
    servers = ("smtp.lab.test:587", "smtp.lab.test:25", "smtp.lab.test:465", "localhost:25", "[::1]:25")
    assert [settings(one).security for one in servers] == ["starttls", "starttls", "tls", "none", "none"]
    assert "sesame" not in repr(settings(servers[0], **LOGIN))


@pytest.mark.parametrize(
    ("server", "keys", "cause"),
    [
        ("smtp.lab.test", {}, "is not HOST:PORT"),
        (":25", {}, "is not HOST:PORT"),
        ("smtp://dibs:sesame@smtp.lab.test:25", {}, "not a URL"),
        ("smtp.lab.test:25", {"from": None}, "needs smtp_from"),
        ("smtp.lab.test:25", {"from": "dibs"}, "smtp_from: 'dibs' is not an email address"),
        ("smtp.lab.test:25", {"user": "dibs"}, "needs smtp_password"),
        ("smtp.lab.test:25", {"security": "ssl"}, "is not starttls, tls or none"),
        ("smtp.lab.test:25", LOGIN | {"security": "none"}, "would cross the network unencrypted"),
        ("smtp.lab.test:25", LOGIN | {"password": "sesamé"}, "must be printable ASCII"),
    ],
)
def test_a_wrong_setting_is_refused_without_the_password(server, keys, cause):
    with pytest.raises(InvalidError, match=cause) as refusal:
        settings(server, **keys)
    assert "sesam" not in str(refusal.value)
