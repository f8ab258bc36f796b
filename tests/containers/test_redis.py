"""A cluster of local processes whose Redis comes from testcontainers."""

import pytest

from support.cluster import running_cluster
from support.containers import redis_container
from support.traffic import steady_traffic

pytestmark = [pytest.mark.containers, pytest.mark.usefixtures("tools")]


def test_the_ordinary_test_clusters_get_their_redis_from_a_container(tiny):
    with running_cluster(model=f"tiny={tiny}") as cluster, cluster.redis() as client:
        server = client.info("server")
        assert server["redis_version"].startswith("7.0.") and server["process_id"] == 1
        assert not cluster.stack.children("redis")
        assert len(cluster.client.complete([5, 6, 7], max_tokens=4, ignore_eos=True).token_ids) == 4
        cluster.assert_clean()


def test_streams_go_on_through_a_restart_of_the_container(tiny, answers):
    with redis_container() as (container, url), running_cluster(model=f"tiny={tiny}", redis_url=url) as cluster:
        with steady_traffic(cluster.address, cluster.url, answers) as traffic:
            members = set(cluster.stack.snapshot().cluster.members)
            container.restart(timeout=0)
        assert not traffic.errors and members.isdisjoint(cluster.stack.snapshot().cluster.members)
        cluster.assert_clean()
