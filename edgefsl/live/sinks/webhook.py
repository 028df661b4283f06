"""A sink that sends one HTTP POST per event."""

import itertools
import ssl

import httpx

from edgefsl.imaging.redaction import redact_credentials
from edgefsl.live.backoff import generate_backoff_delays
from edgefsl.live.events import Event
from edgefsl.live.settings import WebhookSettings
from edgefsl.live.sinks.base import Sink

_RETRY_COUNT, _MAX_RETRY_DELAY_SECONDS = 8, 30.0  # about a minute in total
_TIMEOUT_SECONDS = 10.0
_RETRYABLE_STATUSES = (408, 425, 429)  # besides 5xx


class WebhookSink(Sink):
    kind = "webhook"

    def __init__(self, settings: WebhookSettings) -> None:
        super().__init__(f"the webhook at {redact_credentials(settings.url)}")
        self._url = settings.url
        # The system's trust store, unlike httpx's bundled one, includes a site's private certificate authority.
        tls_context = ssl.create_default_context()
        self._client = httpx.Client(headers=settings.headers, timeout=_TIMEOUT_SECONDS, verify=tls_context)

    def _deliver_event(self, event: Event) -> bool:
        delays = itertools.islice(generate_backoff_delays(_MAX_RETRY_DELAY_SECONDS), _RETRY_COUNT)
        while True:
            error_message, is_retryable = self._post_event(event)
            self._set_error(error_message)
            if not error_message:
                return True
            delay = next(delays, None)
            if not is_retryable or delay is None or self._aborted.wait(delay):
                return False

    def _post_event(self, event: Event) -> tuple[str | None, bool]:
        """Return the error message, or None on success, and whether a retry may succeed."""
        try:
            with self._client.stream("POST", self._url, json=event) as response:  # the body is unused and unbounded
                status = response.status_code
        except (httpx.HTTPError, httpx.InvalidURL) as error:  # its text may quote the URL
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                return "its certificate is not trusted.", True
            return f"no answer ({type(error).__name__}).", True
        if response.is_success:
            return None, False
        return f"it answered {status}.", status >= 500 or status in _RETRYABLE_STATUSES

    def _release_resources(self) -> None:
        self._client.close()
