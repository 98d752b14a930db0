import pytest
from PIL import Image

from common.chat import Chat
from common.chat_request import ReplyRequest
from common.errors import Refusal
from common.manifest import Model
from common.request import GenerationRequest
from common.sources import plan_stack
from support.tool_models import JSON_CALL, drain, each_call, steer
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


def test_tools_and_reasoning_beside_an_image(tmp_path):
    folder = save_mllama(tmp_path)
    calls = "{% if m.tool_calls %}" + each_call("<tool_call>" + JSON_CALL + "}</tool_call>") + "{% endif %}<|eot_id|>"
    (folder / "chat_template.jinja").write_text("{{ tools | tojson }}" + LLAMA_TEMPLATE.replace("<|eot_id|>", calls))
    model = Model(auto_class="AutoModelForImageTextToText")
    chat = Chat(model, plan_stack(model, folder))
    tools = [{"type": "function", "function": {"name": "zoom", "description": "<|image|>"}}]
    call = '<tool_call>{"name": "zoom", "arguments": {}}</tool_call>'

    def reply(*later, **fields):
        turn = chat.prepare(ReplyRequest(tools=tools, details=True, **fields), lambda warnings: [ASK, *later])
        assert turn.job.prompt_ids.count(chat.processor.image_token_id) == 1
        steer(turn.job, chat.processor.tokenizer, f"<think>Hm.</think>Wait.{call}")
        return drain(chat.stream(turn))[1], chat.processor.decode(turn.job.prompt_ids)

    first, _ = reply(separate_reasoning=True)
    assert (first["reasoning_content"], first["generated_text"]) == ("Hm.", "Wait.")
    assert first["tool_calls"][0]["function"] == {"name": "zoom", "arguments": "{}"}
    assert len(first["details"]["tokens"]) == first["usage"]["completion_tokens"] + 1

    calling = {"role": "assistant", "content": [], "tool_calls": first["tool_calls"]}
    second, prompt = reply(calling, {"role": "tool", "content": [{"type": "text", "text": "A cat."}]})
    assert second["generated_text"] == "<think>Hm.</think>Wait."
    assert call in prompt
    assert "A cat." in prompt


def test_a_long_text_is_refused_before_the_processor_reads_it(chat, monkeypatch):
    monkeypatch.setattr(chat, "encode", None)
    with pytest.raises(Refusal, match="over 2,048 tokens"):
        chat.prepare(GenerationRequest(), lambda warnings: [{"role": "user", "content": "word " * 200_000}])
