"""A model that loads but fails when it is run must stop start-up."""

import pytest
import torch

from handlerkit.workspace import find_handler
from handlerkit.workspace.environment import demo_variables
from support import ROOT, import_file
from support.media import in_process
from support.vision_models import save_mllama


@pytest.fixture
def runs():
    """The names of the classes whose `forward` ran. Those in `runs.broken` fail."""

    class Runs(list):
        broken = ()

    def note(module, _):
        seen.append(type(module).__name__)
        if seen[-1] in seen.broken:
            raise RuntimeError("no kernel")

    seen = Runs()
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield seen


def test_vision_chat_looks_at_an_image(tmp_path, runs, device):
    runs.broken = ["MllamaVisionModel"]
    with pytest.raises(RuntimeError, match="no kernel"):
        in_process("vision_chat", save_mllama(tmp_path), QUANTIZATION="none")


@pytest.mark.parametrize(("off", "passes"), [({}, 2), ({"AF3_NV_LOAD_THINK": 0}, 1), ({"AF3_NV_LOAD_SINGLE": 0}, 1)])
def test_audio_flamingo_listens_in_each_mode(tmp_path, runs, device, off, passes):
    import_file("handlers/audio_flamingo/demo.py").build(tmp_path)
    in_process("audio_flamingo", tmp_path, **off)
    assert runs.count("AudioFlamingo3Encoder") == passes
    runs.broken = ["AudioFlamingo3Encoder"]
    with pytest.raises(RuntimeError, match="no kernel"):
        in_process("audio_flamingo", tmp_path, **off)


@pytest.mark.parametrize(
    ("name", "broken", "variables"),
    [
        ("sinllama_mcq", "LlamaModel", {"ENGINE": "torch"}),
        pytest.param("teapot", "T5Stack", {"ENGINE": "torch"}, marks=pytest.mark.model),
    ],
)
def test_the_text_handlers_write(runs, device, name, broken, variables):
    demo = demo_variables(find_handler(name, ROOT))
    runs.broken = [broken]
    with pytest.raises(RuntimeError, match="no kernel"):
        in_process(name, **demo, **variables)


def test_voicechat_runs_an_exchange(tmp_path, runs):
    pytest.importorskip("nemo", reason="needs NeMo (make setup-nemo)")
    from support import voicechat

    variables = import_file(voicechat.FOLDER / "demo.py").build(tmp_path)
    runs.broken = ["NemotronHModel"]
    with pytest.raises(RuntimeError, match="no kernel"):
        voicechat.start(variables)
