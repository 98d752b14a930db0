from handlerkit.hub.endpoints import own_endpoint
from support.serving import PLAIN


def test_an_endpoint_on_a_later_page_is_the_users_own(cloud):
    cloud.page_size = 1
    cloud.hub.seed("tester/plain", PLAIN)
    hardware = {"accelerator": "cpu", "instance_size": "x1", "instance_type": "intel-spr", "region": "us"}
    for name in ("a", "b", "c"):
        cloud.hub.api().create_inference_endpoint(name, repository="tester/plain", framework="custom", **hardware)

    assert own_endpoint(cloud["tester/c"].url).name == "c"
    assert own_endpoint(cloud.url) is None
