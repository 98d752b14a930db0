import pytest

pytestmark = pytest.mark.slow


def summary(findings):
    return [(each.severity, each.code, each.place) for each in findings]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("transformers==5.18.0", "transformers-5"),
        ("Transformers[torch] >= 4.56  # newer models", "transformers-5"),
        ("transformers~=5.1", "transformers-5"),
        ("git+https://github.com/huggingface/transformers", "transformers-5"),
        ("-e git+https://github.com/huggingface/transformers.git@main#egg=transformers", "transformers-5"),
        ("transformers==4.44.2", "server-package"),
        ("diffusers==0.20.0", "server-package"),
        ("torch==2.1.0+cu121", "server-package"),
        ("huggingface_hub>=1", "server-package"),
        ("starlette>=1", "server-package"),
        ("starlette==0.27.0 \\\n  --hash=sha256:00", "server-package"),
        ("pip install timm", "requirements"),
        ("timm=1.0", "requirements"),
        ("-r ../base.txt", "requirements"),
        ('a; "sys_platform" == "linux"', "requirements"),
        ('a; python_version ~= "three"', "requirements"),
        ('a; os_name === "posix"', "requirements"),
    ],
)
def test_rejects_at_sight(check, text, kind):
    assert summary(check(files={"requirements.txt": f"\n{text}\n"})) == [("error", kind, "requirements.txt:2")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_files_as_editors_save_them(check, encoding):
    files = {"requirements.txt": "torch\r\n\r\n-r more.txt\r\n".encode(encoding), "more.txt": "# é\npeft==0.1"}
    assert summary(check(files=files)) == [("error", "server-package", "more.txt:2")]


def test_what_the_container_has_needs_no_index(check, publish):
    text = "torch>=2\ntransformers==4.51.3\nnumpy\ntransformers>=5; sys_platform == 'win32'\nx; platform_release < '3'"
    assert check(files={"requirements.txt": text}, offline=False) == []


def test_the_containers_torch_may_be_named_with_its_build(check, publish):
    publish("extra", "1.0")
    builds = "torch==2.5.1+cu124\ntorchvision==0.20.1+cu124\ntorchaudio===2.5.1+cu124\n"
    index = "--extra-index-url https://download.pytorch.org/whl/cu124\n"
    assert check(files={"requirements.txt": builds}) == []
    assert check(files={"requirements.txt": f"{index}{builds}extra"}, offline=False) == []
    assert summary(check(files={"requirements.txt": "torch==2.5.1+cpu"}))[0][:2] == ("error", "server-package")


def test_a_build_without_its_index_may_stop_the_other_lines(check, publish):
    publish("extra", "1.0")
    findings = check(files={"requirements.txt": "extra\ntorch==2.5.1+cu124"}, offline=False)
    assert summary(findings) == [("warning", "requirements", "requirements.txt:2")]


@pytest.mark.parametrize(("package", "severity"), [("transformers==5.18.0", "error"), ("numpy", "warning")])
def test_runtime_packages_that_nothing_installs(check, package, severity):
    findings = check(files={"endpoint.toml": f'[runtime]\npackages = ["{package}"]'})
    assert summary(findings) == [(severity, "lock", "endpoint.toml")]


def test_transformers_5_by_way_of_another_package(check, publish):
    publish("transformers", "4.51.3")
    publish("transformers", "5.2.0")
    publish("inner", "1.0", "transformers>=4.56")
    publish("outer", "1.0", "inner")
    publish("harmless", "1.0", "transformers")
    files = {"requirements.txt": "harmless\nouter"}

    [finding] = check(files=files, offline=False)
    assert summary([finding]) == [("error", "transformers-5", "requirements.txt:2")]
    assert "`outer` pulls in transformers 5.2.0" in finding.problem
    [finding] = check(files=files, offline=True)
    assert finding.severity == "unchecked"
    assert "--offline" in finding.problem


def test_an_installed_version_that_fits_stays_and_what_is_pulled_in_may_be_imported(check, publish):
    publish("transformers", "4.51.3")
    publish("transformers", "5.2.0")
    publish("extra", "1.0")
    publish("harmless", "1.0", "transformers", "extra")
    assert check("import harmless, extra", {"requirements.txt": "harmless"}, offline=False) == []


@pytest.mark.parametrize(("package", "severity"), [("starlette", "error"), ("fsspec", "warning")])
def test_a_moved_package(check, publish, package, severity):
    publish(package, "0.2")
    publish("old", "1.0", f"{package}<0.3")
    [finding] = check(files={"requirements.txt": "old"}, offline=False)
    assert (finding.severity, finding.code) == (severity, "server-package")
    assert f"{package} 0.2" in finding.problem


def test_a_version_that_does_not_exist(check, publish):
    publish("real", "1.0")
    [finding] = check(files={"requirements.txt": "real==2.0"}, offline=False)
    assert finding.severity == "error"
    assert "real==2.0" in finding.problem


def test_a_package_without_a_wheel_is_not_built(check, publish):
    publish.release("source-only", "source_only-1.0.tar.gz", b"not even an archive")
    [finding] = check(files={"requirements.txt": "source-only"}, offline=False)
    assert finding.severity == "unchecked"
    assert "no wheel" in finding.problem


def test_a_password_in_an_address_is_not_printed(check):
    found = check(files={"requirements.txt": "torch @ https://me:s3cr3t@example.invalid/torch.whl"})
    assert {each.code for each in found} == {"password", "server-package"} and "s3cr3t" not in str(found)


def test_lines_that_move_a_package_only_together(check, publish):
    for version in ("0.2", "0.52.1"):
        publish("starlette", version)
    publish("web", "1.0", "starlette<0.3")
    publish("web", "2.0", "starlette")
    files = {"requirements.txt": "web\n-c limits.txt", "limits.txt": "web<2"}
    assert summary(check(files=files, offline=False)) == [("error", "server-package", "requirements.txt")]


@pytest.mark.parametrize("line", ["transformers==4.57.6", "transformers>=4.56,<5", "transformers==4.46.3", "peft<0.14"])
def test_a_version_that_the_server_starts_with_is_a_warning(check, line):
    [finding] = [each for each in check(files={"requirements.txt": line}) if each.severity != "unchecked"]
    assert summary([finding]) == [("warning", "server-package", "requirements.txt:1")]
    assert "handlerkit rehearse" in finding.fix


@pytest.mark.parametrize(("peft", "severity"), [("", "error"), ("peft==0.22.0", "warning")])
def test_a_version_that_starts_only_beside_another(check, publish, peft, severity):
    publish("diffusers", "0.36.0")
    publish("peft", "0.22.0")
    found = check(files={"requirements.txt": f"diffusers>=0.35\n{peft}"}, offline=False)
    assert {each.severity for each in found} == {severity}
    assert ("Write `diffusers==0.36.0` and `peft==0.22.0`" in found[0].fix) == (severity == "error")


def test_a_package_without_a_wheel_hides_nothing_about_the_others(check, publish):
    publish("transformers", "5.2.0")
    publish("modern", "1.0", "transformers>=5")
    publish.release("source-only", "source_only-1.0.tar.gz", b"not even an archive")
    assert summary(check(files={"requirements.txt": "modern\nsource_only"}, offline=False)) == [
        ("error", "transformers-5", "requirements.txt:1"),
        ("unchecked", "requirements", "requirements.txt:2"),
    ]


def test_what_comes_with_a_package_may_be_imported_though_it_has_no_wheel(check, publish):
    publish("upscaler", "1.0", "source-only", "extra")
    publish("extra", "1.0")
    publish.release("source-only", "source_only-1.0.tar.gz", b"not even an archive")
    found = check("import source_only, extra\nimport cv2", {"requirements.txt": "upscaler"}, offline=False)
    assert summary(found) == [
        ("warning", "undeclared-import", "handler.py:2"),  # source-only might depend on it.
        ("unchecked", "requirements", "requirements.txt"),
    ]


@pytest.mark.parametrize(("declared", "severity"), [(None, "error"), ("opencv-python-headless", "warning")])
def test_the_advice_names_a_version_that_passes(check, publish, declared, severity):
    publish("numpy", "1.26.4")
    publish("numpy", "2.2.0")
    publish("opencv-python-headless", "4.11.0", "numpy")
    publish("opencv-python-headless", "4.12.0", "numpy>=2")
    [finding] = check("import cv2", {"requirements.txt": declared}, offline=False)
    assert finding.severity == severity and "opencv-python-headless==4.11.0" in finding.fix
    assert check("import cv2", {"requirements.txt": "opencv-python-headless==4.11.0"}, offline=False) == []


def test_a_line_that_keeps_a_package_where_it_is_counts_and_is_advised(check, publish):
    publish("numpy", "1.26.4")
    publish("numpy", "2.2.0")
    publish("pictures", "1.0", "numpy")
    publish("pictures", "2.0", "numpy>=2")
    publish("upscaler", "1.0", "pictures")
    [finding] = check(files={"requirements.txt": "upscaler"}, offline=False)
    assert finding.fix.startswith("Write `upscaler==1.0` and `numpy==1.26.4` instead")
    assert check(files={"requirements.txt": "upscaler==1.0\nnumpy==1.26.4"}, offline=False) == []


def test_an_import_is_not_undeclared_where_only_an_old_version_does_without_it(check, publish):
    publish("upscaler", "0.1")
    publish("upscaler", "1.0", "source-only")
    publish.release("source-only", "source_only-1.0.tar.gz", b"not even an archive")
    found = check("import source_only", {"requirements.txt": "upscaler"}, offline=False)
    assert summary(found) == [("unchecked", "requirements", "handler.py:1")]


@pytest.mark.parametrize(
    ("line", "advised"),
    [("numpy==1.24.3", "numpy==1.26.4"), ("transformers<4.40", "transformers==4.51.3"), ("peft==0.3", "peft==0.15.1")],
)
def test_for_a_version_that_is_too_old_the_advice_is_the_containers_own(check, line, advised):
    [finding] = check(files={"requirements.txt": line})
    assert finding.severity == "error" and finding.fix.startswith(f"Write `{advised}` instead")
    assert check(files={"requirements.txt": advised}) == []


@pytest.mark.parametrize(("requirements", "severities"), [("", ["error"]), ("google-cloud-storage", [])])
def test_protobuf_does_not_provide_the_rest_of_its_namespace(check, requirements, severities):
    found = check("import google.protobuf\nfrom google.cloud import storage", {"requirements.txt": requirements})
    assert [each.severity for each in found if each.code == "undeclared-import"] == severities
    assert "protobuf" not in str(found)
