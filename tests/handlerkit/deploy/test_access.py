"""Who may call an endpoint, and what `deploy` finds out before it bills or undoes anything."""

import httpx2
import pytest

from support.hub import MANAGER_TOKEN, READ_TOKEN, STRANGER_TOKEN

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("access", "statuses"),
    [(None, [200, 403, 401]), ("authenticated", [200, 200, 401]), ("public", [200, 200, 200])],
)
def test_who_is_admitted(project, access, statuses):
    project.push(1, f'[deploy]\naccess = "{access}"' if access else "")
    result = project.deploy()
    assert result.out.splitlines()[1].split()[:2] == ["access", access or "private"]
    callers = [{"Authorization": f"Bearer {READ_TOKEN}"}, {"Authorization": f"Bearer {STRANGER_TOKEN}"}, {}]
    replies = [httpx2.post(project.endpoint.url, json={"inputs": "X"}, headers=each) for each in callers]
    assert [reply.status_code for reply in replies] == statuses


def test_an_update_cannot_open_an_endpoint(project):
    project.ship(1)
    assert "warning" not in project.deploy("--dry-run").err
    project.push(2, '[deploy]\naccess = "public"')
    result = project.deploy("--dry-run")
    assert "stays private" in result.err and result.out.splitlines()[1].split()[:2] == ["access", "private"]


def test_a_service_that_refuses_private_gets_nothing_more_open(project, cloud):
    cloud.types = ("authenticated", "public")
    project.push(1)
    result = project.deploy()
    assert result.code == 1 and 'access = "authenticated" under [deploy]' in result.err and not cloud.endpoints


@pytest.mark.parametrize("asleep", [False, True])
def test_a_token_that_may_not_call_undoes_nothing(project, cloud, monkeypatch, asleep):
    project.ship(1)
    revision = project.push(2)
    if asleep:
        project.endpoint.sleep()
    cloud.patch(monkeypatch, MANAGER_TOKEN)
    result = project.deploy("--timeout", "30")
    assert result.code == 1 and "inference.endpoints.infer.write" in result.err
    assert project.model["revision"] == revision and len(cloud.seen("^PUT")) == 1 and project.ask() == (2, None)


@pytest.mark.parametrize(
    ("image", "url", "code"),
    [
        ("vLLM", "", 1),
        ("tgi", "", 1),
        ("custom", "vllm/vllm-openai", 1),
        ("hfServe", "", 0),
    ],
)
def test_an_image_that_does_not_load_the_handler_is_refused(project, cloud, image, url, code):
    project.ship(1)
    project.model["image"] = {image: {"url": url}}
    project.push(2)
    result = project.deploy()
    assert (result.code, len(cloud.seen("^PUT"))) == (code, 1 - code)
    assert (f"runs the {image} image" in project.rollback("--dry-run").err) == bool(code)


def test_an_unknown_image_is_kept_only_where_the_manifest_names_it(project):
    project.ship(1)
    project.ship(2)
    project.model["image"] = {"custom": {"url": "acme/toolkit"}}
    project.push(3)
    result = project.deploy()
    assert result.code == 1 and 'image = "acme/toolkit"' in result.err
    assert project.rollback("--dry-run").code == 0

    project.push(3, 'deploy.image = "acme/toolkit"')
    result = project.deploy()
    assert result.code == 0 and "warning" not in result.err
    assert project.model["image"] == {"custom": {"url": "acme/toolkit"}}


@pytest.mark.parametrize(("region", "other"), [("eu", "us"), ("us", "eu-west-1"), ("eu-west-1", "us")])
def test_an_endpoint_is_made_in_its_region_and_gets_no_release_meant_for_another(project, cloud, region, other):
    project.ship(1, f'hardware.region = "{region}"')
    assert project.endpoint.settings["provider"]["region"].startswith(region)
    assert "warning" not in project.deploy("--dry-run").err
    project.push(2, f'hardware.region = "{other}"')
    result = project.deploy()
    assert result.code == 1 and f"Only a new one can go to {other}" in result.err.replace("aws ", "")
    assert not cloud.seen("^PUT")


@pytest.mark.parametrize(("minutes", "code"), [(14, 1), (2880, 0), (2881, 1)])
def test_the_idle_limit(project, cloud, minutes, code):
    project.push(1, f"hardware.scale_to_zero_minutes = {minutes}")
    result = project.deploy()
    assert (result.code, "15 to 2,880" in result.err) == (code, bool(code)) and "warning" not in result.err
    assert len(cloud.seen("^POST")) == 1 - code


def test_a_long_name_is_found_before_the_question(project, cloud):
    project.push(1)
    result = project.tool("deploy", "my_model", "--endpoint", "a" * 33, stdin="y\n")
    assert result.code == 2 and "33 characters" in result.err and "Go ahead" not in result.err
    result = project.deploy("--endpoint", "a" * 32, "--dry-run")
    assert result.code == 0 and not cloud.seen("^POST")


def test_an_api_that_lists_no_secrets_does_not_fail_the_read_back(project, monkeypatch):
    project.ship(1)
    describe = project.endpoint.describe

    def without_secrets():
        described = describe()
        del described["model"]["secrets"]
        return described

    monkeypatch.setattr(project.endpoint, "describe", without_secrets)
    monkeypatch.setenv("API_KEY", "s3cret")
    project.ship(2, '[deploy]\nsecrets = ["API_KEY"]')
