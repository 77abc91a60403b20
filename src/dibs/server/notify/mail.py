"""Sends one mail through the site's SMTP server, from a thread, and names the cause if that fails."""

import asyncio
import smtplib
import socket
import ssl
import threading
from concurrent.futures import Future
from contextlib import closing, suppress
from email.headerregistry import Address
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate

from dibs.config.smtp import SmtpSettings
from dibs.model.monitoring.notifications import DeliveryState
from dibs.model.text.escaping import printable
from dibs.server.monitoring.delivery import TryResult

_TIMEOUT_S = 20
_REPLY_CHARS = 200
_LONGEST_LINE = 998


def compose(
    smtp: SmtpSettings, site: str, recipient: str, message_id: str, subject: str, body: str
) -> EmailMessage:
    # Plain ASCII is left unwrapped, because the library would fold some subjects before their first word.
    line_chars = _LONGEST_LINE if (subject + body).isascii() else SMTP.max_line_length
    message = EmailMessage(SMTP.clone(cte_type="7bit", max_line_length=line_chars))
    message["From"] = Address(f"dibs at {site}", addr_spec=smtp.sender)
    message["To"] = recipient
    # The library decodes text such as =?utf-8?q?=0A?= in a header, which could put a line break there.
    message["Subject"] = printable(subject).replace("=?", "= ?")
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = f"<{message_id}@{smtp.sender.partition('@')[2]}>"
    message["Auto-Submitted"] = "auto-generated"
    message.set_content(body)
    return message


async def send(smtp: SmtpSettings, recipient: str, message: EmailMessage) -> TryResult:
    """Makes one try. The thread is a daemon, since a stopping server would wait for a pool's thread."""
    result: Future[TryResult] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(_send(smtp, recipient, message))
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, name="smtp", daemon=True).start()
    return await asyncio.wrap_future(result)


def _send(smtp: SmtpSettings, recipient: str, message: EmailMessage) -> TryResult:
    server = f"the SMTP server {smtp.host}:{smtp.port}"
    try:
        tls = None if smtp.security == "none" else ssl.create_default_context(cafile=smtp.ca_file)
    except OSError as error:
        return DeliveryState.PENDING, f"smtp_ca_file cannot be read: {error.strerror}"
    try:
        with closing(
            smtplib.SMTP_SSL(smtp.host, smtp.port, timeout=_TIMEOUT_S, context=tls)
            if smtp.security == "tls"
            else smtplib.SMTP(smtp.host, smtp.port, timeout=_TIMEOUT_S)
        ) as connection:
            if smtp.security == "starttls":
                connection.starttls(context=tls)
            if smtp.login:
                connection.login(*smtp.login)
            connection.send_message(message, smtp.sender, [recipient])
            with suppress(OSError):  # The mail has been accepted, whatever happens to the goodbye.
                connection.quit()
    except smtplib.SMTPRecipientsRefused as error:
        return _refusal(f"{server} refused the address", *error.recipients[recipient])
    except smtplib.SMTPDataError as error:
        return _refusal(f"{server} refused the message", error.smtp_code, error.smtp_error)
    except (OSError, UnicodeError) as error:
        # These are faults of the site, which an admin may yet put right.
        return DeliveryState.PENDING, f"{server} {_fault(error)}"
    return DeliveryState.DELIVERED, f"{server} accepted it"


def _refusal(what: str, code: int, reply: bytes | str) -> TryResult:
    return DeliveryState.FAILED if code >= 500 else DeliveryState.PENDING, f"{what}: {_reply(code, reply)}"


def _reply(code: int, reply: bytes | str) -> str:
    text = reply.decode(errors="replace") if isinstance(reply, bytes) else reply
    return f"{code} {printable(' '.join(text.split())[:_REPLY_CHARS])}"


def _fault(error: Exception) -> str:
    if isinstance(error, TimeoutError) or isinstance(error.__context__, TimeoutError):
        return f"did not answer within {_TIMEOUT_S} s"
    match error:
        case smtplib.SMTPAuthenticationError():  # The reply is left out, since it might quote the password.
            return f"refused smtp_user and smtp_password, with the code {error.smtp_code}"
        case smtplib.SMTPSenderRefused():
            return f"refused the sender {error.sender}: {_reply(error.smtp_code, error.smtp_error)}"
        case smtplib.SMTPResponseException():
            return f"answered {_reply(error.smtp_code, error.smtp_error)}"
        case smtplib.SMTPNotSupportedError() if "STARTTLS" in str(error):
            return "does not offer STARTTLS; check smtp_security"
        case smtplib.SMTPNotSupportedError():
            return "does not offer a login; check smtp_user and smtp_security"
        case smtplib.SMTPServerDisconnected():
            return "closed the connection"
        case smtplib.SMTPException():
            return f"cannot be used: {error}"
        case ssl.SSLCertVerificationError():
            return f"has a certificate that is not trusted: {error.verify_message}"
        case ssl.SSLError():
            return f"failed the TLS handshake ({error.reason}); check smtp_security"
        case socket.gaierror() | UnicodeError():
            return "has a host name that cannot be resolved"
    return f"cannot be reached: {getattr(error, 'strerror', None) or error}"
