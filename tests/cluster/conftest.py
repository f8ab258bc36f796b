import pytest

from support.cluster import Cluster


@pytest.fixture(autouse=True)
def nothing_left_behind(request):
    """After any test on a shared cluster, no block is in use and no entry is left."""
    clusters = [request.getfixturevalue(name) for name in request.fixturenames if name == "cluster"]
    yield
    for cluster in clusters:
        assert isinstance(cluster, Cluster)
        cluster.assert_clean()
