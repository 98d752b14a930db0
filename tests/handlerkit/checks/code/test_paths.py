import pytest

FILES = {"data/labels.json": "[]", "lib/mine.py": ""}


@pytest.mark.parametrize(
    "code",
    [
        "import os\nopen('data/labels.json')",
        "import os\nopen(os.path.join('.', 'data', 'labels.json'), 'rb')",
        "from pathlib import Path\n(Path('data') / 'labels.json').read_text()",
        "NAME = './data/labels.json'; import torch\ntorch.load(NAME)",
        "import transformers\ntransformers.AutoModel.from_pretrained('.')",
        "import transformers\ntransformers.pipeline(task, model='data')",
        "import sys\nsys.path.append('lib')",
        "FOLDER = 'data'\nopen(f'{FOLDER}/labels.json')",
        "FOLDER = './data/'\nopen(FOLDER + 'labels.json')",
        "import joblib\njoblib.load(filename='data/labels.json')",
        "from PIL import Image\nImage.open('data/labels.json')",
        "from pathlib import Path\nPath('data/labels.json').open('rb')",
    ],
)
def test_a_relative_path_to_a_file_of_the_repo_fails(check, code):
    [finding] = check(code, FILES)
    assert (finding.severity, finding.code, finding.place) == ("error", "relative-path", "handler.py:2")


@pytest.mark.parametrize(
    "code",
    [
        "import os\nopen(os.path.join(path, 'data/labels.json'))",
        "from pathlib import Path\n(Path(__file__).parent / 'data' / 'labels.json').read_text()",
        "open('/repository/data/labels.json')",
        "import os\nos.chdir(path)\nopen('data/labels.json')",
        "open('data/labels.json', 'w'); open('scratch.txt')",
        "name = 'data/labels.json'\nname = path + name\nopen(name)",
        "name = 'data'\ndef read(name):\n    open(name)",
        "print('data')",
        "open(f'{path}/data/labels.json'); open(path + 'data')",
        "from pathlib import Path\nPath('data/labels.json').open('w')",
        "import gzip\ngzip.open('data/labels.json', 'wt')",
        "import zipfile\narchive = zipfile.ZipFile(path)\narchive.open('data/labels.json')",
        "name = 'data'\nname, size = find(path)\nopen(name)",
        "name = 'data'\nwith scratch() as name:\n    open(name)",
    ],
)
def test_raises_no_false_alarm(check, code):
    assert check(code, FILES) == []


def test_a_relative_folder_on_sys_path_only_warns_beside_one_that_may_work(check):
    code = "import sys\nsys.path.append('./lib')\nsys.path.append('/repository/lib')\nimport mine"
    assert [(each.severity, each.place) for each in check(code, FILES)] == [("warning", "handler.py:2")]
