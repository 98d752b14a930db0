"""What the checks believe about the container, compared with the replica."""

import json
import subprocess

import pytest
from packaging.utils import canonicalize_name
from packaging.version import Version

from handlerkit.checks.model.architecture import MODEL_TYPES, class_is_too_new
from handlerkit.checks.packages.import_names import provided
from handlerkit.container import CONTAINER
from handlerkit.container.facts import EXPORTS_FILE
from handlerkit.container.replica import is_left_out
from support.survey import exports_text

pytestmark = pytest.mark.container

PACKAGES = {name: version for name, version in CONTAINER.packages.items() if not is_left_out(name)}

SURVEY = """
import json, transformers
from importlib import metadata
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
print(json.dumps({
    "versions": {each.name: each.version for each in metadata.distributions()},
    "modules": metadata.packages_distributions(),
    "types": list(CONFIG_MAPPING_NAMES),
    "exports": dir(transformers),
}))
"""


@pytest.fixture(scope="module")
def survey(container):
    return json.loads(subprocess.check_output([container.replica, "-I", "-c", SURVEY]))


def test_the_replica_has_the_listed_versions(survey):
    found = {canonicalize_name(name): Version(version).release for name, version in survey["versions"].items()}
    assert {name: found.get(name) for name in PACKAGES} == {k: Version(v).release for k, v in PACKAGES.items()}


def test_each_package_is_known_by_a_module_that_it_has(survey):
    modules = [module for module in survey["modules"] if module.isidentifier()]
    unknown = {name for name in PACKAGES if not any(provided(module, [name]) for module in modules)}
    assert unknown <= {"protobuf"}  # It has only a part of `google`, so the checks know it by its dotted name.


def test_the_architectures_on_record_are_those_of_its_transformers(survey):
    version = Version(CONTAINER.packages["transformers"])
    assert MODEL_TYPES[version] == set(survey["types"])
    assert [name for name in survey["exports"] if class_is_too_new(name, version)] == []


def test_the_names_on_record_are_those_of_its_libraries():
    assert EXPORTS_FILE.read_text() == exports_text()
