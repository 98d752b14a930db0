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
        "def read(name='data/labels.json'):\n    open(name)\nread()",
        "NAME = 'data/labels.json'\ndef read(mode, *, name=NAME): open(name, mode)\nread('r')",
        "class Labels:\n    def __init__(self, name='data/labels.json'): self.name = name; open(self.name)\nLabels()",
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
        "def read(name='data/labels.json'): open(name)\nread(path); read(name=path); read(*paths); read(**paths)",
        "def read(name='data/labels.json'):\n    name = path + name\n    open(name)\nread()",
        "class Labels:\n    def read(self, name='data/labels.json'): open(name)\nLabels().read(path)",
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


@pytest.mark.parametrize(("parameters", "count"), [("path='.', name='data/labels.json'", 1), ("name='data'", 0)])
def test_the_server_gives_the_constructor_only_its_first_argument(check, parameters, count):
    code = f"class EndpointHandler:\n  def __init__(self, {parameters}): open(name)\n  def __call__(self, data): pass"
    assert [each.code for each in check(files={"handler.py": code, **FILES})] == ["relative-path"] * count


def test_a_relative_folder_on_sys_path_only_warns_beside_one_that_may_work(check):
    code = "import sys\nsys.path.append('./lib')\nsys.path.append('/repository/lib')\nimport mine"
    assert [(each.severity, each.place) for each in check(code, FILES)] == [("warning", "handler.py:2")]
