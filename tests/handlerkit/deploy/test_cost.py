import json
import struct
from dataclasses import replace

import pytest

from common.manifest import Hardware, Manifest, Model
from handlerkit.deploy.cost import quote
from handlerkit.deploy.settings import Settings
from handlerkit.hub.endpoints import connect, get_endpoint
from handlerkit.hub.prices import dollars

CPU = Settings(
    repository="acme/model",
    revision="main",
    task="custom",
    accelerator="cpu",
    instance_type="intel-spr",
    instance_size="x2",
    min_replica=0,
    max_replica=1,
    scale_to_zero_timeout=15,
)
L4 = replace(CPU, accelerator="gpu", instance_type="nvidia-l4", instance_size="x1")
GPU = '[hardware]\naccelerator = "gpu"\ninstance_type = "nvidia-l4"\ninstance_size = "x1"\n'


def ask(wanted, endpoint=None, **manifest):
    return quote(connect(), "acme", wanted, endpoint, Manifest(**manifest))


def seed_model(cloud, weights):
    """Only the header of its weights, which is all that is read."""
    header = json.dumps({"w": {"dtype": "BF16", "shape": [weights], "data_offsets": [0, 2 * weights]}}).encode()
    files = {"config.json": b'{"model_type": "llama"}', "model.safetensors": struct.pack("<Q", len(header)) + header}
    cloud.hub.seed(f"acme/base-{weights}", files | {"tokenizer.json": b"{}"})
    return f"acme/base-{weights}"


@pytest.mark.parametrize(
    ("least", "most", "month"),
    [
        (0, 1, "$0.00 at 0 replicas, up to $584.00 at 1 replica"),
        (1, 4, "$584.00 at 1 replica, up to $2,336.00 at 4 replicas"),
        (2, 2, "$1,168.00 at 2 replicas"),
    ],
)
def test_a_month_is_priced_at_the_least_and_the_most_replicas(cloud, least, most, month):
    found = ask(replace(L4, min_replica=least, max_replica=most))

    assert found.rows == [("price an hour", "$0.80 a replica"), ("price a month", month)]
    assert not found.fault and not found.warnings


def test_a_small_price_keeps_its_tenth_of_a_cent():
    assert [dollars(each) for each in (0.033, 0.5, 0, 1234.567)] == ["$0.033", "$0.50", "$0.00", "$1,234.57"]


@pytest.mark.parametrize(
    ("wanted", "entry", "kind", "fix"),
    [
        (replace(L4, instance_type="nvidia-14"), {}, "unknown-instance", "Did you mean nvidia-"),
        (replace(L4, instance_size="x3"), {}, "unknown-instance", "x1, x4"),
        (replace(L4, accelerator="cpu"), {}, "wrong-accelerator", 'accelerator = "gpu"'),
        (replace(CPU, accelerator="gpu"), {}, "wrong-accelerator", 'accelerator = "cpu"'),
        (L4, {"deprecated": True}, "unavailable-instance", ""),
        (L4, {"geoRegions": [{"geoRegionName": "us", "computeStatus": "not_available"}]}, "unavailable-instance", ""),
        (L4, {"quota": {"maxAccelerators": 0, "usedAccelerators": 0}}, "no-quota", "Pause"),
        (L4, {"quota": {"maxAccelerators": 2, "usedAccelerators": 2}}, "no-quota", "Pause"),
        (replace(L4, min_replica=9, max_replica=9), {}, "no-quota", "Pause"),
    ],
)
def test_hardware_that_cannot_be_had(cloud, wanted, entry, kind, fix):
    cloud.computes["nvidia-l4-x1"] |= entry

    fault = ask(wanted).fault

    assert fault.kind == kind and fix in fault.fix


@pytest.mark.parametrize(
    ("weights", "quantization", "advice"),
    [
        (100_000_000, "none", '"intel-spr", instance_size = "x2"'),
        (8_000_000_000, "none", '"nvidia-l4", instance_size = "x1"'),
        (14_000_000_000, "none", '"nvidia-l40s", instance_size = "x1"'),
        (14_000_000_000, "4bit", '"nvidia-t4", instance_size = "x1"'),
        (900_000_000_000, "none", "No instance"),
    ],
)
def test_the_cheapest_instance_that_fits_the_weights_is_named(cloud, weights, quantization, advice):
    model = Model(base=seed_model(cloud, weights), quantization=quantization)

    assert advice in ask(replace(L4, instance_type="abacus"), model=model).fault.fix


def test_without_weights_to_read_the_manifests_memory_decides_and_quota_counts(cloud):
    for size in ("x1", "x4"):
        cloud.computes[f"nvidia-l4-{size}"]["quota"]["maxAccelerators"] = 0

    assert '"nvidia-l40s", instance_size = "x1"' in ask(L4, hardware=Hardware(memory_gb=24)).fault.fix
    assert "size is unknown" in ask(L4).fault.fix


def test_an_endpoint_keeps_the_quota_and_the_hardware_that_it_has(project):
    project.ship(1, GPU)
    project.cloud.computes["nvidia-l4-x1"] |= {
        "deprecated": True,
        "quota": {"maxAccelerators": 1, "usedAccelerators": 0},
    }
    endpoint = get_endpoint(connect(), "acme", "my-model")

    found = ask(replace(L4, max_replica=3), endpoint)

    assert not found.fault and found.warnings == ["The quota of acme has room for 1 of the 3 replicas."]


@pytest.mark.parametrize("trouble", [403, 500, "another form"])
def test_prices_that_cannot_be_read_stop_nothing(cloud, trouble):
    if trouble == "another form":
        del cloud.computes["nvidia-l4-x1"]["quota"]["maxAccelerators"]
    else:
        cloud.fail("/compute/", trouble)

    found = ask(replace(L4, instance_type="abacus"))

    assert not found.fault and found.rows == [("price", "unknown")] and "could not be read" in found.warnings[0]
