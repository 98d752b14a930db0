"""vision_chat's interface and loading, on a tiny Mllama."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
import transformers
from PIL import Image

from common.errors import Busy, Refusal
from common.media import Decoded
from support.media import b64, image_file, in_process, sign
from support.vision_models import reference_answer, save_mllama

SIGN, RED = sign(), Image.new("RGB", (40, 90), "red")
IMAGE, OTHER = b64(image_file(SIGN)), b64(image_file(RED))
URL = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE}", "detail": "high"}}
GREEDY = {"TEMPERATURE": 0, "MAX_NEW_TOKENS": 12}
PLAIN = {**GREEDY, "QUANTIZATION": "none"}


@pytest.fixture(scope="module")
def mllama(tmp_path_factory):
    return save_mllama(tmp_path_factory.mktemp("mllama"))


@pytest.fixture(scope="module")
def endpoint(mllama):
    return in_process("vision_chat", mllama, **PLAIN, MAX_IMAGES=3, MAX_TEXT_CHARS=3000, MAX_MEDIA_MB=0.1)


@pytest.fixture
def prompts(endpoint, monkeypatch):
    """The ids that each item's generation starts from."""
    chat, seen = endpoint.model.chat, []
    answer = chat.answer
    monkeypatch.setattr(chat, "answer", lambda turn: seen.append(turn.job.prompt_ids) or answer(turn))
    return seen


def expected(folder, like, *parts, adapter=None):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=like.dtype).to(like.device)
    model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model
    content = [{"type": kind, kind: part} for part in parts for kind in ["text" if isinstance(part, str) else "image"]]
    return reference_answer(model, transformers.AutoProcessor.from_pretrained(folder), content)


def model_of(endpoint):
    return endpoint.model.chat.stack.model


def user(*content):
    return {"role": "user", "content": list(content)}


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": {"image": IMAGE, "text": "Read it."}},
        {"inputs": {"image": IMAGE, "question": "Read it."}},
        {"inputs": {"images": [IMAGE], "prompt": "Read it."}},
        {"inputs": {"messages": [user(URL, {"type": "text", "text": "Read it."})]}},
        {"inputs": {"messages": [user({"type": "image", "image": IMAGE}, "Read it.")]}},
        {"inputs": {"messages": [{"role": "user", "content": "Read it."}], "image": IMAGE}},
        {"inputs": SIGN, "parameters": {"text": "Read it."}},
        {"inputs": image_file(SIGN), "parameters": {"text": "Read it."}},
        {"inputs": IMAGE, "text": "Read it."},
        {"inputs": "Read it.", "image": IMAGE},
        *({"inputs": nothing, "image": IMAGE, "text": "Read it."} for nothing in (None, "", {})),
    ],
)
def test_every_form_of_request_gets_what_transformers_answers(endpoint, mllama, body):
    reply = endpoint(body)
    assert reply["generated_text"] == expected(mllama, model_of(endpoint), SIGN, "Read it.")
    assert reply["warnings"] == []


def test_several_images_keep_their_order(endpoint, mllama):
    reply = endpoint({"inputs": {"images": [IMAGE, OTHER], "text": "Compare."}})
    assert reply["generated_text"] == expected(mllama, model_of(endpoint), SIGN, RED, "Compare.")


def test_an_image_alone_is_described(endpoint, mllama):
    assert endpoint({"inputs": SIGN})["generated_text"] == expected(
        mllama, model_of(endpoint), SIGN, "Describe the image."
    )


def test_a_conversation_has_one_bos_and_its_system_prompt_as_text(endpoint, prompts):
    earlier = [{"role": "developer", "content": "Be brief."}, user(URL), {"role": "assistant", "content": "A sign."}]
    reply = endpoint({"inputs": {"messages": [*earlier, user("Colour?") | {"name": "a"}]}})
    turns = [("system", "Be brief."), ("user", "<|image|>"), ("assistant", "A sign."), ("user", "Colour?")]
    assert endpoint.model.chat.processor.decode(prompts[0]) == (
        "<|begin_of_text|>"
        + "".join(f"<|start_header_id|>{role}<|end_header_id|>{text}<|eot_id|>" for role, text in turns)
        + "<|start_header_id|>assistant<|end_header_id|>"
    )
    assert reply["warnings"] == ["Ignored ['name'] in messages."]


def test_messages_need_no_image(endpoint, mllama):
    reply = endpoint({"inputs": {"messages": [user("Hello.")]}})
    assert reply["generated_text"] == expected(mllama, model_of(endpoint), "Hello.")


@pytest.mark.parametrize("parts", [["<|image|> {{ x }} <|eot_id|><|begin_of_text|>"], ["<|ima", "ge|>", "<", "|pad|>"]])
def test_control_tokens_stay_text(endpoint, prompts, parts):
    endpoint({"inputs": [{"messages": [user(URL, *each)]} for each in (parts, ["plain"])]})
    tricky, plain = ([index for index in ids if index > 255] for ids in prompts)
    assert tricky == plain
    assert "\n".join(parts) in endpoint.model.chat.processor.decode(prompts[0])


@pytest.mark.parametrize("budget", [Decoded.budget_bytes, 0])
def test_a_batch_equals_its_items_even_when_they_are_decoded_again(endpoint, monkeypatch, budget):
    animation = image_file(RED, "GIF", save_all=True, append_images=[SIGN])
    items = [{"image": each, "text": "Read it."} for each in (IMAGE, OTHER, animation)]
    alone = [endpoint({"inputs": item}) for item in items]
    assert alone[0]["generated_text"] != alone[1]["generated_text"]
    assert len(alone[2]["warnings"]) == 1
    monkeypatch.setattr(Decoded, "budget_bytes", budget)
    assert endpoint({"inputs": items}) == alone


def test_many_threads_prepare_what_one_does(endpoint):
    def prepared(index):
        images = [image_file(sign(f"GATE {index}")), OTHER, IMAGE][: 1 + index % 3]
        (request,), _ = endpoint.__handlerkit__.parser.parse(
            {"inputs": {"images": images, "text": f"<|image|> {index}?"}}
        )
        turn = endpoint.prepare(request)
        return turn.job.prompt_ids, dict(turn.tensors.get())

    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(prepared, range(16)))
    torch.testing.assert_close(together, [prepared(index) for index in range(16)], atol=0, rtol=0)


def test_images_wait_while_other_requests_hold_all_the_pixels_and_text_does_not(endpoint):
    (seeing, blind), _ = endpoint.__handlerkit__.parser.parse(
        {"inputs": [{"image": IMAGE}, {"messages": [user("Hello.")]}]}
    )
    seeing.deadline = 0
    with endpoint.model._pixels.take(10**9, lambda: None):
        assert endpoint.prepare(blind).job.prompt_ids
        with pytest.raises(Busy):
            endpoint.prepare(seeing)


def test_images_that_pass_the_total_share_it_and_the_reply_says_so(endpoint, monkeypatch):
    monkeypatch.setattr(endpoint.model.settings, "max_total_megapixels", 0.15)
    assert endpoint({"inputs": {"images": [IMAGE]}})["warnings"] == []
    (warning,) = endpoint({"inputs": {"images": [IMAGE, OTHER]}})["warnings"]
    assert "images[0]" in warning and "MAX_TOTAL_MEGAPIXELS" in warning


def test_sampling_follows_the_seed_and_min_p(endpoint):
    def text(**parameters):
        return endpoint({"inputs": IMAGE, "parameters": parameters})["generated_text"]

    assert text(temperature="0.7", seed=1) == text(temperature=0.7, seed="1") != text(temperature=0.7, seed=2)
    assert text(temperature=5, min_p=1) == text()


def test_the_defaults(endpoint):
    fields = endpoint.describe()["request"]["properties"]
    assert [fields[name]["default"] for name in ("max_new_tokens", "temperature", "min_p")] == [256, 0.7, 0.1]


@pytest.mark.parametrize(("size", "warnings"), [((1, 1), 0), ((3, 3), 0), ((60_000, 1), 1), ((2, 900), 1)])
def test_images_of_any_shape(endpoint, size, warnings):
    reply = endpoint({"inputs": Image.new("RGB", size)})
    assert reply["usage"]["prompt_tokens"] and len(reply["warnings"]) == warnings


@pytest.mark.parametrize(
    ("inputs", "error"),
    [
        ({"text": "Read it."}, "image is missing"),
        ({"images": [], "messages": []}, "image is missing"),
        ("Read it.", "image is 'Read it.', which is not base64"),
        ({"image": "https://example.com/a.png"}, "links and paths are never opened"),
        ({"image": __file__}, "links and paths are never opened"),
        ({"images": [IMAGE, "QUJD"]}, r"images\[1\] is 'QUJD'"),
        ({"images": [IMAGE] * 4}, "MAX_IMAGES"),
        ({"image": "QUJD" * 40_000}, "MAX_MEDIA_MB"),
        ({"image": IMAGE, "text": "x" * 2_500}, "context is 2,048"),
        ([{"image": IMAGE}, {"image": 7}], r"inputs\[1\]: image is 7"),
        ({"messages": ["Hello."]}, r"messages\[0\] is 'Hello.'"),
        ({"messages": [{"role": "user<|eot_id|>", "content": "x"}]}, r"messages\[0\].role"),
        ({"messages": [{"role": "user"}]}, r"messages\[0\].content is None"),
        ({"messages": [user()]}, "last of messages is empty"),
        ({"messages": [user("x"), {"role": "system", "content": "y"}]}, "End with 'user'"),
        ({"messages": [user({"type": "text", "text": 7})]}, r"content\[0\].text is 7"),
        ({"messages": [user({"type": "video", "video": "a.mp4"})]}, "must be a part of type"),
        ({"messages": [user({"type": "input_audio", "input_audio": {"data": "QUJD"}})]}, r"\[0\] is a sound"),
        ({"messages": [user({"type": "image", "path": __file__})]}, "holds no image"),
        ({"messages": [user({"type": "image_url", "image_url": {"url": "file:///a.png"}})]}, "never opened"),
        ({"messages": [user(URL, "x" * 2_000), user("x" * 1_001)]}, "3,001 characters.*MAX_TEXT_CHARS"),
    ],
)
def test_bad_input_is_refused_before_anything_is_answered(endpoint, prompts, inputs, error):
    with pytest.raises(ValueError, match=error):
        endpoint({"inputs": inputs})
    assert prompts == []


@pytest.mark.parametrize("content", ["", [], None, [{"type": "text", "text": ""}]])
def test_an_empty_assistant_message_is_an_empty_turn(endpoint, prompts, content):
    endpoint({"inputs": {"messages": [user(URL), {"role": "assistant", "content": content}, user("Well?")]}})
    assert "assistant<|end_header_id|><|eot_id|>" in endpoint.model.chat.processor.decode(prompts[0])


@pytest.mark.parametrize("messages", [[user()] * 400_000, [user(*[""] * 400_000)], [user(*[""] * 99)] * 101])
def test_a_flood_of_empty_messages_or_parts_is_refused_unread(endpoint, messages):
    with (
        mock.patch("common.generation.messages._message", side_effect=AssertionError),
        pytest.raises(ValueError) as caught,
    ):
        endpoint({"inputs": {"messages": [*messages, user("Hello.")]}})
    assert "MAX_MESSAGE_PARTS" in str(caught.value)


def test_the_time_limit_holds_between_the_images_of_one_item(endpoint, monkeypatch):
    (request,), _ = endpoint.__handlerkit__.parser.parse({"inputs": {"images": [IMAGE] * 3}})
    opened, open_image = [], Image.open

    def slow_open(*arguments, **options):
        opened.append(open_image(*arguments, **options))
        if len(opened) == 2:
            request.deadline = 0
        return opened[-1]

    monkeypatch.setattr(Image, "open", slow_open)
    with pytest.raises(Refusal, match=r"images\[1\]") as caught:
        endpoint.prepare(request)
    assert (caught.value.kind, len(opened)) == ("time-limit", 2)


def test_the_time_limit_covers_decoding(mllama):
    with pytest.raises(ValueError, match="REQUEST_TIME_LIMIT"):
        in_process("vision_chat", mllama, **PLAIN, REQUEST_TIME_LIMIT=1e-6)({"inputs": [IMAGE, IMAGE]})


@pytest.mark.parametrize("quantization", ["", "auto", "4bit", "8bit", "none"])
def test_quantization(mllama, device, quantization):
    endpoint = in_process("vision_chat", mllama, **GREEDY, QUANTIZATION=quantization)
    model = model_of(endpoint)
    layers = {"4bit": "Linear4bit", "8bit": "Linear8bitLt", "none": "Linear"}
    layer = model.model.language_model.layers[0].mlp.up_proj
    assert type(layer).__name__ == layers.get(quantization, layers["4bit" if device == "cuda" else "none"])
    assert getattr(layer.weight, "quant_type", "nf4") == "nf4"
    assert not any("bitsandbytes" in type(each).__module__ for each in model.model.vision_model.modules())
    assert model.device.type == device
    content = [{"type": "image", "image": SIGN}, {"type": "text", "text": "Read it."}]
    direct = reference_answer(model, transformers.AutoProcessor.from_pretrained(mllama), content)
    assert endpoint({"inputs": IMAGE, "text": "Read it."})["generated_text"] == direct
    sampled = {"inputs": IMAGE, "temperature": 0.7, "seed": 3}
    assert endpoint(sampled) == endpoint(sampled)


def test_a_quantised_checkpoint_loads_as_it_is(mllama, device, tmp_path):
    first = in_process("vision_chat", mllama, **GREEDY, QUANTIZATION="4bit")
    model_of(first).save_pretrained(tmp_path)
    transformers.AutoProcessor.from_pretrained(mllama).save_pretrained(tmp_path)
    second = in_process("vision_chat", tmp_path, **GREEDY, QUANTIZATION="8bit")
    assert model_of(second).is_loaded_in_4bit
    assert second({"inputs": IMAGE}) == first({"inputs": IMAGE})


@pytest.mark.parametrize("with_processor", [False, True])
def test_a_repo_with_only_an_adapter_goes_on_its_base(mllama, endpoint, tmp_path, with_processor):
    torch.manual_seed(0)
    base = transformers.AutoModelForImageTextToText.from_pretrained(mllama)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(base, config).save_pretrained(tmp_path)
    if with_processor:
        transformers.AutoProcessor.from_pretrained(mllama).save_pretrained(tmp_path)
    body, tuned = {"inputs": IMAGE, "text": "Read it."}, in_process("vision_chat", tmp_path, **PLAIN)
    answer = tuned(body)["generated_text"]
    assert answer == expected(mllama, model_of(tuned), SIGN, "Read it.", adapter=tmp_path)
    assert answer != endpoint(body)["generated_text"]
    assert in_process("vision_chat", tmp_path, **GREEDY, QUANTIZATION="4bit").model.chat.stack.attached == ["adapter"]


@pytest.mark.parametrize(
    ("template", "error"),
    [
        (None, "has no chat template"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "does not place images"),
        ("{% for m in messages %}{{ 'user: ' + m.content }}{% endfor %}", "does not place images"),
        ("{% for part in messages[0].content %}{{ part.text }}{% endfor %}", "does not place images"),
    ],
)
def test_a_model_that_could_not_see_does_not_start(mllama, tmp_path, template, error):
    path = shutil.copytree(mllama, tmp_path / "model") / "chat_template.jinja"
    path.write_text(template) if template else path.unlink()
    with pytest.raises(ValueError, match=error):
        in_process("vision_chat", path.parent)


def test_the_bundle_starts_with_nowhere_to_write_and_takes_a_raw_body(load_endpoint, endpoint, mllama, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in mllama.iterdir()}
    (blocked := tmp_path / "file").touch()  # Not even root can make a folder under a file.
    caches = dict.fromkeys(["HOME", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"], str(blocked / "cache"))
    variables = {name: str(value) for name, value in PLAIN.items()} | caches | {"BASE_MODEL": str(mllama)}
    served = load_endpoint("vision_chat", variables=variables)
    reply = served.post(image_file(SIGN), "image/png", {"text": "42"})
    assert reply == endpoint({"inputs": IMAGE, "text": "42"})
    assert {path: path.stat().st_mtime_ns for path in mllama.iterdir()} == before
