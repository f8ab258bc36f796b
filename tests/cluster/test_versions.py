"""Services of another protocol beside this one's."""

import json
import time

from foretype.protocol.status import THIS_VERSION
from support.cluster import eventually, fetch, running_cluster


def join_as_foreign(client, role, leads=False):
    member = f"{role}-0123456789"
    client.zadd("foretype:leases", {member: (time.time() + 600) * 1000})
    status = {"role": role, "version": {"release": "9.0", "protocol": 99}, "pid": "of another type", "model": ["too"]}
    client.hset("foretype:members", member, json.dumps(status))
    if leads:
        client.set("foretype:leader", member)
    return member


def test_versions_refuse_each_other_by_name(tiny):
    with (
        running_cluster(own_redis=True, start=False, model=f"tiny={tiny}", prefill=0, recovery_s=0) as cluster,
        cluster.redis() as client,
    ):
        scheduler, gateway = join_as_foreign(client, "scheduler", leads=True), join_as_foreign(client, "gateway")
        cluster.stack.start_services()
        refusal = f"{scheduler} runs Foretype 9.0 (protocol 99), which does not mix with this service's {THIS_VERSION}"
        eventually(lambda: cluster.log().count(refusal) == 3, 300)
        eventually(lambda: refusal in cluster.request("/health").raw.decode())
        assert refusal in cluster.post([5]).json["error"]["message"] and client.hlen("foretype:members") == 2

        # While its gateway is there, the other cluster may just be restarting its scheduler.
        client.zrem("foretype:leases", scheduler)
        eventually(lambda: cluster.log().count(f"{gateway} runs Foretype 9.0") == 3)
        client.zrem("foretype:leases", gateway)
        cluster.wait_until_ready()

        worker, gateway = join_as_foreign(client, "decode"), join_as_foreign(client, "gateway")
        for member in (worker, gateway):
            client.xadd(f"foretype:inbox:{member}", {"kind": "none"}, maxlen=0, approximate=False)
        eventually(lambda: f"{worker} is ignored, as it runs Foretype 9.0" in cluster.request("/health").raw.decode())
        assert f"{gateway} is ignored" in cluster.command("status").stdout
        assert all(cluster.post([token], max_tokens=2).status == 200 for token in range(5, 9))
        assert client.xlen(f"foretype:inbox:{worker}") == 0
        assert "ok" in fetch(f"http://{cluster.statuses('scheduler')[0].metrics}/health")
