"""The Endpoints API's routes for hardware and logs, which `Endpoints` mixes in. The prices are made up."""

from .hub import account
from .loopback import Refusal, Response, route

# Accelerator, type, sizes, and for one unit: gigabytes and dollars an hour.
CATALOGUE = [
    ("cpu", "intel-spr", (1, 2, 4, 8, 16), 2, 0.033),
    ("gpu", "nvidia-t4", (1, 4), 16, 0.5),
    ("gpu", "nvidia-l4", (1, 4), 24, 0.8),
    ("gpu", "nvidia-l40s", (1, 4), 48, 1.8),
    ("gpu", "nvidia-a100", (1, 2, 4, 8), 80, 2.5),
]
QUOTA = {"cpu": 60, "gpu": 8}


class Operations:
    """`computes["nvidia-l4-x1"]` is that instance's entry, for a test to edit. Running endpoints use up quota."""

    def __init__(self):
        super().__init__()
        self.computes = {}
        for accelerator, kind, sizes, gigabytes, price in CATALOGUE:
            for units in sizes:
                self.computes[f"{kind}-x{units}"] = _compute(accelerator, kind, units, gigabytes, price)

    @route("GET", "/v2/compute/([^/]+)")
    def _computes(self, request, namespace):
        user, orgs, _ = account(request, required=True)
        if namespace not in (user, *orgs):
            raise Refusal(403, f"Forbidden: you are not a member of {namespace}")
        listed = []
        for compute in self.computes.values():
            used = compute["quota"]["usedAccelerators"] + self._used(namespace, compute["instanceType"])
            listed.append(compute | {"quota": compute["quota"] | {"usedAccelerators": used}})
        return {"computes": listed}

    @route("GET", "/v2/endpoint/([^/]+)/([^/]+)/logs")
    def _logs(self, request, namespace, name):
        lines = "\n".join(self._open(request, namespace, name).log).splitlines()
        text = "".join(f"{line}\n" for line in lines[-int(request.query.get("tail", 0)) :])
        return Response(text.encode(), headers={"Content-Type": "text/plain; charset=utf-8"})

    def _used(self, namespace, kind):
        used = 0
        for endpoint in self.endpoints.values():
            compute = endpoint.settings["compute"]
            running = endpoint.state not in ("paused", "scaledToZero", "failed")
            if running and endpoint.namespace == namespace and compute["instanceType"] == kind:
                used += int(compute["instanceSize"][1:]) * max(compute["scaling"]["minReplica"], 1)
        return used


def _compute(accelerator, kind, units, gigabytes, price):
    return {
        "accelerator": accelerator,
        "instanceType": kind,
        "instanceSize": f"x{units}",
        "architecture": kind,
        "numAccelerators": units,
        "numCpus": units,
        "memoryGb": gigabytes * units,
        "gpuMemoryGb": gigabytes * units if accelerator == "gpu" else None,
        "pricePerHour": price * units,
        "geoRegions": [{"geoRegionName": name, "computeStatus": "available"} for name in ("us", "eu")],
        "deprecated": False,
        "reserved": False,
        "quota": {"maxAccelerators": QUOTA[accelerator], "usedAccelerators": 0},
    }
