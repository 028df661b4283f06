"""Configuration of the Hugging Face Hub client."""

_MAX_TIMEOUT_SECONDS = 24 * 3600


def clamp_hub_timeout() -> int:
    """Clamp the client's metadata timeout to `_MAX_TIMEOUT_SECONDS`, and return it in seconds.

    Behind a mirror, HF_HUB_ETAG_TIMEOUT may be set to decades to mean "no limit". That overflows the socket timeout.
    """
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    return constants.HF_HUB_ETAG_TIMEOUT
