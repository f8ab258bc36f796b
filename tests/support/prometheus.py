"""A real Prometheus over real clusters, and what the HPA makes of its answers."""

import json
import math
import urllib.parse
from contextlib import contextmanager, suppress

import yaml

from foretype.protocol.names import Role
from foretype.stack.processes import ProcessGroup
from support.cluster import eventually, fetch
from support.deployment import ROOT

MONITORING = ROOT / "deploy/monitoring"
HPA_TOLERANCE = 0.1


def targets_of(cluster):
    """The address of each service's /metrics."""
    return sorted({status.metrics for status in cluster.statuses(*Role)})  # a gateway's processes share one


class Prometheus:
    def __init__(self, address):
        self._api = f"http://{address}/api/v1"

    def query(self, text):
        return json.loads(fetch(f"{self._api}/query?query={urllib.parse.quote(text)}"))["data"]["result"]

    def value(self, text):
        """As KEDA reads a query. Anything but one number is an error."""
        [series] = self.query(text)
        value = float(series["value"][1])
        assert math.isfinite(value), text
        return value

    def rules(self):
        return [rule for group in json.loads(fetch(f"{self._api}/rules"))["data"]["groups"] for rule in group["rules"]]

    def alerts(self):
        """The labels of each alert that is pending or firing."""
        return [alert["labels"] for rule in self.rules() for alert in rule["alerts"]]


@contextmanager
def running_prometheus(clusters):
    """With the project's configuration and rules, and shorter intervals. It yields once rates can be computed.

    `clusters` are by the namespace that their series get. Prometheus takes an empty one for none.
    """
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    [job] = config["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [
        {"targets": targets_of(cluster), "labels": {"namespace": namespace}} for namespace, cluster in clusters.items()
    ]
    target_count = sum(len(each["targets"]) for each in job["static_configs"])

    def has_scraped_all_twice():
        assert server.is_running
        with suppress(OSError):
            return len(prometheus.query("sum_over_time(up[20s]) >= 2")) == target_count

    with ProcessGroup() as group:
        (group.folder / "prometheus.yml").write_text(yaml.dump(config))
        address = f"127.0.0.1:{group.reserve_port()}"
        flags = [
            f"--config.file={group.folder}/prometheus.yml",
            f"--storage.tsdb.path={group.folder}/data",
            f"--web.listen-address={address}",
        ]
        server = group.spawn("prometheus", ["prometheus", "--log.level=warn", *flags])
        prometheus = Prometheus(address)
        eventually(has_scraped_all_twice)
        yield prometheus


def triggers_by_role(scaled_objects):
    return {
        each["spec"]["scaleTargetRef"]["name"].removesuffix("-worker"): each["spec"]["triggers"]
        for each in scaled_objects
    }


def replicas_wanted(trigger, value, replicas):
    """The HPA's formula for one trigger, with all pods ready. It takes the highest, and then applies its limits."""
    ratio = value / float(trigger["metadata"]["threshold"])
    ratio /= {"AverageValue": replicas, "Value": 1}[trigger["metricType"]]
    return replicas if abs(ratio - 1) <= HPA_TOLERANCE else math.ceil(ratio * replicas)
