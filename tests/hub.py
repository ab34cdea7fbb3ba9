"""For tests that download a model."""

from contextlib import contextmanager

import pytest
from huggingface_hub.errors import HfHubHTTPError


@contextmanager
def skipped_if_refused(name):
    """The hub may withdraw a model. Any other error, a broken connection included, is left to fail the test."""
    try:
        yield
    except Exception as error:
        cause = error
        while cause and not isinstance(cause, HfHubHTTPError):
            cause = cause.__cause__ or cause.__context__
        if cause and cause.response.status_code in (401, 403, 404):
            pytest.skip(f"the hub refuses {name}, with status {cause.response.status_code}")
        raise
