"""What a request costs the gateway, the scheduler and Redis, for sizing them."""

from figures.servers import Setup
from figures.tables import Figures
from figures.workspace_cost import mean_added_s
from foretype.cli.bench_settings import StudySettings
from foretype.client import Client
from foretype_studies.capacity import measure_gateway, measure_partitions

_SECONDS = 10
_RATE = 1400
_WORKERS = 200
_PARTITIONS = 4
_ROUTES = {"grpc": "over gRPC", "http": "over HTTP", "stream": "on the editing stream"}


def capacity(setup: Setup) -> Figures:
    seconds, rate = _SECONDS * setup.scale, setup.scaled(_RATE)
    gateway = measure_gateway(setup.model, StudySettings(model=setup.model).workloads, seconds, processes=None)
    costs_s = {
        f"A gateway, {label}": 1 / gateway[f"requests_per_core_second_over_{route}"]["gateway"]
        for route, label in _ROUTES.items()
    }
    with setup.foretype() as server, Client(server.grpc_address) as client:
        costs_s["Added to that by a workspace of 2 MB"] = mean_added_s(client, file_count=200, edits=setup.scaled(300))
    workers = max(setup.scaled(_WORKERS), 16)
    for partitions, label in ((1, "of one partition"), (_PARTITIONS, f"that is the busiest of {_PARTITIONS}")):
        busiest_us = measure_partitions(setup.model, partitions, _PARTITIONS, rate, workers, seconds, is_quiet=True)
        costs_s[f"The scheduler {label}"] = busiest_us["scheduler"] / 1e6
        costs_s[f"The Redis {label}"] = busiest_us["redis"] / 1e6
    rows = [[label, f"{1000 * cost:.2f} ms"] for label, cost in costs_s.items()]
    return Figures({"capacity": [["Service", "Processor time for each request"], *rows]})
