import pytest
from PIL import Image

from common.chat import Chat
from common.chat_request import ReplyRequest
from common.errors import Refusal
from common.manifest import Model
from common.request import GenerationRequest
from common.sources import plan_stack
from support.vision_models import LLAMA_TEMPLATE, save_mllama

ASK = {"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (9, 9))}]}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = save_mllama(tmp_path_factory.mktemp("mllama"))
    # Like SmolVLM's template, it looks at each message's first part.
    peek = "{% for m in messages %}{% if m.role != 'system' and m.content[0].type == 'audio' %}!{% endif %}{% endfor %}"
    (folder / "chat_template.jinja").write_text(LLAMA_TEMPLATE + peek)
    model = Model(auto_class="AutoModelForImageTextToText")
    return Chat(model, plan_stack(model, folder))


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
@pytest.mark.parametrize("content", [[], "", None])
def test_a_message_with_no_content_is_an_empty_turn(chat, role, content):
    ids, _ = chat.encode([{"role": role, "content": content}, ASK])
    assert f"{role}<|end_header_id|><|eot_id|>" in chat.processor.decode(ids)


def test_the_template_is_not_rendered_again_for_each_message(chat, monkeypatch):
    render, calls = chat.processor.apply_chat_template, []
    monkeypatch.setattr(chat.processor, "apply_chat_template", lambda *a, **k: calls.append(a) or render(*a, **k))
    chat.encode([{"role": "system", "content": [{"type": "text", "text": "a"}]}] * 20 + [ASK])
    assert len(calls) <= 2


def test_media_that_took_all_the_time_is_not_processed(chat):
    request = GenerationRequest()

    def decode(warnings):
        request.deadline = 0
        return [ASK]

    with pytest.raises(Refusal) as raised:
        chat.prepare(request, decode)
    assert raised.value.kind == "time-limit"


def test_running_out_of_time_while_decoding_again_is_a_reply(chat, monkeypatch):
    request = GenerationRequest()
    turn = chat.prepare(request, lambda warnings: [ASK])

    def decode_again():
        request.deadline = 0
        request.require_time("Decoding")

    monkeypatch.setattr(turn.tensors, "get", decode_again)
    assert chat.answer(turn)["finish_reason"] == "time_limit"


def test_stop_and_top_k_are_honoured(chat):
    def answer(**fields):
        return chat.answer(chat.prepare(ReplyRequest(max_new_tokens=24, **fields), lambda warnings: [ASK]))

    whole = answer()["generated_text"]
    stop = [character for character in whole if character.isalnum()][1]
    cut = answer(stop=stop, temperature=9, top_k=1)
    assert (cut["generated_text"], cut["finish_reason"]) == (whole.partition(stop)[0].strip(), "stop")
