import os
import signal

import pytest

from tokenmill.errors import use_flags

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt, for which they would wait.
signal.signal(signal.SIGINT, signal.default_int_handler)
use_flags()  # Tests match messages as the source has them. test_wording.py covers what Python callers see.


@pytest.fixture(scope="session", autouse=True)
def kernels_get_the_types_that_they_declare():
    """Any other type would be compiled in the middle of a job, even with a wheel or after `tokenmill compile`."""
    yield
    from tokenmill.execution.compiling import all_kernels

    assert {each.name: other for each in all_kernels() if (other := each.called_with - {each.signature})} == {}


def pytest_collection_modifyitems(items):
    """The longest test goes first, or one worker would wait for it at the end."""
    items.sort(key=lambda item: item.path.name != "test_install.py")
