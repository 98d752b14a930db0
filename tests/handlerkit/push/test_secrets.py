"""Nothing secret is published or printed, and the advice for each stop works when followed."""

import re

import pytest

from handlerkit.hub.receipt import FILENAME as RECEIPT
from support import write_files
from support.tool import git_commit

KEY_LINES = [f"{letter}Q3+" * 16 for letter in "abcdefghijkl"]
KEY = "\n".join(["-----BEGIN OPENSSH PRIVATE KEY-----", *KEY_LINES, "-----END OPENSSH PRIVATE KEY-----\n"])
ADDRESS = "postgres://app:hunter2@db.example.invalid/main"


@pytest.fixture
def folder(workspace):
    return workspace / "handlers/one"


def name_in(folder, key, name):
    write_files(folder, {"endpoint.toml": f'repo = "acme/one"\n[bundle]\n{key} = ["{name}"]'})


def test_what_git_ignores_stays_on_the_machine(push, repo, hub, workspace, folder):
    private = {"id_rsa": KEY, "credentials.json": "hunter2", "prod.env.bak": "hunter2", "modeling_x.py": "hunter2"}
    git_commit(write_files(workspace, {".gitignore": "\n".join([*private, "*.safetensors"])}))
    write_files(folder, private | {"mine.safetensors": "hunter2"})

    result = push("one")

    assert result.code == 0 and not repo.files.keys() & private.keys()
    assert all(name in result.err for name in ("id_rsa", "credentials.json", "prod.env.bak", "mine.safetensors"))
    assert repo.head.title.split()[-2] == "from"


@pytest.mark.parametrize(("key", "stays"), [("include", True), ("exclude", False)])
def test_an_ignored_file_that_was_pushed_stops_the_push_until_it_is_named(push, repo, folder, key, stays):
    write_files(folder, {"labels.json": "hunter2"})
    push("one")
    before = repo.head
    write_files(folder, {".gitignore": "labels.json"})

    for flags in ([], ["--adopt", "labels.json"]):
        result = push("one", *flags)
        assert result.code == 1 and "conflict: labels.json" in result.err and repo.head is before

    name_in(folder, key, "labels.json")
    assert "hunter2" not in push("one", "--dry-run").out
    assert push("one").code == 0 and ("labels.json" in repo.files) == stays


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (KEY, "private-key"),
        (KEY.replace("\n", "\r\n").encode("utf-16"), "private-key"),
        (repr({"private_key": KEY.replace("OPENSSH ", "")}), "private-key"),
        (f"Private-Lines: 1\n{KEY_LINES[0]}\nPrivate-MAC: 0", "private-key"),
        (f"--index-url {ADDRESS}", "password"),
        ("url = 'redis://:pa$$hunter2@cache'", "password"),
    ],
    ids=range(6),
)
def test_a_key_or_a_password_stops_even_an_unchecked_push(push, repo, folder, content, code):
    write_files(folder, {"extra.txt": content})
    result = push("one", "--dry-run")
    assert result.code == push("one").code == 1 and f"[{code}]" in result.err and RECEIPT not in repo.files
    assert not re.search("hunter2|Q3", result.out + result.err)


def test_placeholders_are_no_secrets(push, repo, folder):
    logins = ["u:${PASSWORD}", "{user}:{token}", "u:$TOKEN", "u:<password>", "%s:%s", "u:***", "user:password", "git"]
    logins += [
        "${U:-a}:${P:-b}",
        "u:{{ secret }}",
        "u:YOUR_TOKEN",
        "u:{os.environ['P']}",
        "'+u+':'+p+'",
        "host:80?to=a",
    ]
    lines = [f"https://{login}@example.invalid" for login in logins]
    lines += ["docker://python:3.11@sha256:0a", 'startswith("-----BEGIN PRIVATE KEY-----")']
    write_files(folder, {"links.txt": "\n".join(lines), "cert.pem": KEY.replace("PRIVATE", "PUBLIC")})
    result = push("one")
    assert result.code == 0, result.err


def test_include_lets_a_key_through_but_never_a_token(push, repo, folder):
    name_in(folder, "include", "test.pem")
    write_files(folder, {"test.pem": KEY + "ghp_" + "aB3d" * 9})
    assert "[token]" in push("one").err and RECEIPT not in repo.files
    write_files(folder, {"test.pem": KEY})
    assert push("one").code == 0 and repo.files["test.pem"] == KEY.encode()


@pytest.mark.parametrize(("choice", "ships"), [(0, False), (1, True)])
def test_the_advice_for_a_plain_folder_works(tool, hub, tmp_path, choice, ships):
    name = 'keys/[ප] "a"*.pem'
    code = "import demo\nclass EndpointHandler:\n def __init__(self, path): ...\n def __call__(self, data): ..."
    plain = write_files(tmp_path / "plain", {"handler.py": code, "demo.py": "", name: KEY})
    command = ["push", plain, "--repo", "acme/plain", "--create"]

    line = re.findall(r"with the line `(.*?)`", tool(*command).err)[choice]
    write_files(plain, {"endpoint.toml": line})

    assert tool(*command).code == 0
    assert "demo.py" in hub.repos["acme/plain"].files and (name in hub.repos["acme/plain"].files) == ships


def test_nothing_is_published_while_the_manifest_is_broken(push, tool, repo, folder, tmp_path):
    write_files(folder, {"endpoint.toml": '[bundle]\nexclude = ["notes.txt"', "private.txt": ""})
    assert push("one", "--repo", repo.id).code == tool("build", "one", "--out", tmp_path / "out").code == 1
    assert RECEIPT not in repo.files


def test_a_link_loop_stops_the_push(push, repo, folder):
    (folder / "loop").symlink_to("loop")
    result = push("one")
    assert result.code == 1 and "loop is a link" in result.err


def test_a_diff_shows_no_secret(push, repo, folder):
    theirs = f"ghp_{'aB3d' * 9}\n{ADDRESS}\npassword = 'hunter2'\nDB_PASSWORD=hunter2\n  api_key: hunter2\nvisible\n"
    repo.commit({"settings.txt": theirs, "test.pem": KEY.replace(KEY_LINES[6], KEY_LINES[0])})
    write_files(folder, {"settings.txt": "", "test.pem": KEY})
    name_in(folder, "include", "test.pem")

    shown = push("one").out

    assert "-visible" in shown and "hub/test.pem" in shown and not re.search("aB3d|hunter2|Q3", shown)


@pytest.mark.parametrize("pattern", ["*", "*.json", "data/", "/data/*"])
def test_only_a_files_own_name_lets_a_private_key_through(push, repo, folder, pattern):
    name_in(folder, "include", pattern)
    write_files(folder, {"data/account.json": KEY})
    assert "[private-key]" in push("one").err and RECEIPT not in repo.files


def test_a_providers_key_stops_a_push_and_a_build_whatever_is_included(push, tool, repo, folder, tmp_path):
    key = "sk-proj-" + "aB3dE5gH7j" * 8
    name_in(folder, "include", "/settings.json")
    write_files(folder, {"settings.json": f'{{"openai": "{key}"}}', ".gitignore": "settings.json"})

    for result in (push("one", "--dry-run"), push("one"), tool("build", "one", "--out", tmp_path / "out")):
        assert result.code == 1 and "settings.json:1" in result.err and "aB3d" not in result.out + result.err
    assert RECEIPT not in repo.files and not (tmp_path / "out").exists()


def test_replies_and_their_journal_stay_on_the_machine(push, tool, repo, folder, tmp_path):
    name_in(folder, "include", "data/")
    write_files(tmp_path, {"requests.jsonl": '{"inputs": "private"}\n'})
    write_files(folder, {"data/labels.txt": "a"})
    ran = tool("run", "one", tmp_path / "requests.jsonl", "--out", folder / "data/replies.jsonl")
    assert ran.code == 0, ran.err

    result = push("one")

    assert [name for name in repo.files if name.startswith("data/")] == ["data/labels.txt"]
    assert "data/replies.jsonl" in result.err
    name_in(folder, "include", "/data/replies.jsonl")
    assert push("one").code == 0
    assert sorted(name for name in repo.files if name.startswith("data/")) == ["data/labels.txt", "data/replies.jsonl"]
