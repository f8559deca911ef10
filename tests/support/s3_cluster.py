"""The fixture `cluster`, for a module whose workers use its S3 server."""

import pytest
from support.cluster import running_cluster


@pytest.fixture(scope="module")
def cluster(s3_server):
    """Started after the server, whose address and keys the workers find in their environment."""
    with running_cluster() as client:
        yield client
