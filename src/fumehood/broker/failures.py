"""What is logged and answered when a call to a service fails."""

import ssl

from fumehood.broker.dial import DialError, cause
from fumehood.broker.exchange import UpstreamError
from fumehood.errors import DeniedError, FumehoodError
from fumehood.policy.patterns import UnreadableError
from fumehood.protocols import http, scrub


class NoSecret(FumehoodError):
    pass


def explain(error: Exception) -> tuple[int, str, str, str]:
    """The status, code, reason and remedy. An unknown error's text could hold a secret, so it is left out."""
    if isinstance(error, http.Unacceptable):
        remedy = "no rule can allow this: send a plain request, to a path under the service's url"
        return error.status, error.code, error.reason, error.remedy or remedy
    if isinstance(error, UnreadableError):
        return 403, "unreadable", "the path takes too long to judge", "send a shorter path with fewer escapes"
    if isinstance(error, DeniedError):
        return 403, "address_refused", error.message, error.remedy
    if isinstance(error, FumehoodError):
        code = "secret_unavailable" if isinstance(error, NoSecret) else "gateway_error"
        return 502, code, error.message, error.remedy
    if isinstance(error, DialError):
        return 502, error.code, str(error), error.remedy
    if isinstance(error, scrub.Unscrubbable):
        reason = f"the response cannot be checked for the secret: {error}"
        return 502, "unreadable_response", reason, "have the server send it whole and uncompressed"
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = f"the server's certificate is not trusted: {error.verify_message}"
        remedy = "check the service's url, or set network.ca_file to its CA"
        return 502, "upstream_certificate", reason, remedy
    if isinstance(error, UpstreamError):
        why = str(error)
    elif isinstance(error, ssl.SSLError):
        why = f"TLS failed ({error.reason})"
    elif isinstance(error, OSError):
        why = cause(error) if error.errno else "the TLS handshake was not completed"
    else:
        return 502, "gateway_error", f"the gateway failed: {type(error).__name__}", "try again"
    remedy = "check the service's url, and that the server answers from this machine"
    return 502, "upstream_failed", f"the call to the server failed: {why}", remedy
