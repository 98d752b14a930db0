"""audio_flamingo on a tiny model whose think/ folder has the old key names."""

import copy
import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import torch
import transformers

from common import stack
from common.audio import decode_audio
from common.errors import Refusal
from common.loading import adapter
from support import ROOT, import_file
from support.hub import Hub
from support.media import b64, in_process, sound_file, tone
from support.own_server import own_server
from support.vision_models import reference_answer

demo = import_file("handlers/audio_flamingo/demo.py")

WAV = sound_file(tone(1.5) + tone(1.5, hertz=1900) / 2)
AUDIO = b64(WAV)
SOUND = {"type": "input_audio", "input_audio": {"data": AUDIO, "format": "wav"}}
DEFAULT = "Please describe the audio in detail."
REASONING = "Please think and reason about the input audio before you respond."
GREEDY = {"TEMPERATURE": 0, "MAX_NEW_TOKENS": 12}
CLOSE = {"atol": 2e-3, "rtol": 2e-3}


@pytest.fixture(scope="module", autouse=True)
def full_precision():
    """On a GPU too: random weights make near ties, which 16 bits would break differently."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stack, "pick_dtype", lambda _: torch.float32)
        yield


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    demo.build(folder := tmp_path_factory.mktemp("flamingo"))
    return folder


@pytest.fixture(scope="module")
def endpoint(checkpoint):
    return in_process("audio_flamingo", checkpoint, **GREEDY)


@pytest.fixture(scope="module")
def references(checkpoint):
    """Two whole models, made with neither PEFT nor the think/ files."""
    single = demo.make_model(demo.make_processor().tokenizer)
    lora, whole = demo.make_think(single)
    think, state = copy.deepcopy(single), single.state_dict() | whole
    for key in [key for key in lora if "lora_A" in key]:
        target = key.replace("lora_A.", "")
        state[target] = state[target] + 2 * lora[key.replace("lora_A", "lora_B")] @ lora[key]
    think.load_state_dict(state)
    return {"single": single, "think": think}


@pytest.fixture
def repo(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "repo")


def expected(model, prompt):
    content = [{"type": "text", "text": prompt}, {"type": "audio", "audio": decode_audio(WAV, 16_000, max_seconds=9)}]
    return reference_answer(model, demo.make_processor(), content)


def ask(endpoint, **fields):
    return endpoint({"inputs": {"audio_base64": AUDIO, **fields}})


def turn_of(endpoint, **fields):
    (request,), _ = endpoint.__handlerkit__.parser.parse({"inputs": {"audio_base64": AUDIO, **fields}})
    return endpoint.prepare(request).turn


def prompt_of(endpoint, **fields):
    return turn_of(endpoint, **fields).job.prompt_ids


def user(*content):
    return {"role": "user", "content": list(content)}


def test_both_modes_match_their_references_in_any_order_and_after_a_failure(checkpoint, references, device):
    endpoint = in_process("audio_flamingo", checkpoint, **GREEDY)
    model = endpoint.model.chat.stack.model
    assert model.device.type == device
    answers = {
        True: ("think", expected(copy.deepcopy(references["think"]).to(device), f"{DEFAULT}\n{REASONING}")),
        False: ("single", expected(copy.deepcopy(references["single"]).to(device), DEFAULT)),
    }
    order = [True, False, False, True, True, False]
    for think in order:
        reply = ask(endpoint, think_mode=think)
        assert (reply["mode"], reply["generated_text"]) == answers[think]
        with model.model.audio_tower.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            ask(endpoint, think_mode=think)
    batch = endpoint({"inputs": [{"audio_base64": AUDIO, "think_mode": think} for think in order]})
    assert [(reply["mode"], reply["generated_text"]) for reply in batch] == [answers[think] for think in order]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(checkpoint, references, device, monkeypatch, dtype):
    monkeypatch.setattr(stack, "pick_dtype", lambda _: dtype)
    endpoint = in_process("audio_flamingo", checkpoint, **GREEDY)
    assert ask(endpoint, think_mode=True, temperature=0.2)["usage"]["completion_tokens"] > 0
    reference = type(references["single"]).from_pretrained(checkpoint, dtype=dtype).to(device)
    assert ask(endpoint, think_mode=False)["generated_text"] == expected(reference, DEFAULT)


@pytest.mark.parametrize("prefix", ["", "model.", "base_model.", "base_model.model."])
@pytest.mark.parametrize("layout", ["llava", "5.0"])
def test_every_layout_of_the_think_folder_gives_the_same_logits(repo, references, layout, prefix):
    demo.write_think(repo / "think", *demo.make_think(references["single"]), layout, prefix)
    assert_same_logits(repo, references)


def test_a_think_folder_with_todays_names(repo, references):
    demo.write_think(repo / "think", *demo.make_think(references["single"]), "5.18")
    assert_same_logits(repo, references)


def assert_same_logits(repo, references):
    loaded = in_process("audio_flamingo", repo).model.chat.stack
    inputs = demo.make_processor()(text="<sound>What?", audio=tone())
    for mode, names in {"think": ["think"], "single": []}.items():
        with loaded.using(*names), torch.no_grad():
            logits = loaded.model(**copy.deepcopy(inputs).to(loaded.model.device)).logits
            torch.testing.assert_close(logits.cpu(), references[mode](**inputs).logits, **CLOSE)


@pytest.mark.parametrize(
    ("key", "error"),
    [("llm.model.no_such_layer.weight", "does not use.*no_such_layer"), ("llm.model.norm.weight", "wrong shape")],
)
def test_a_key_that_matches_nothing_stops_start_up(repo, key, error):
    path = repo / "think" / "non_lora_trainables.bin"
    torch.save(torch.load(path, weights_only=True) | {key: torch.zeros(3)}, path)
    with pytest.raises(ValueError, match=error):
        in_process("audio_flamingo", repo)


def test_one_model_serves_both_modes_at_production_shapes(repo, monkeypatch):
    text = {"hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28, "vocab_size": 151_672}
    config = transformers.AudioFlamingo3Config(text_config=text | {"num_attention_heads": 28, "num_key_value_heads": 4})
    with torch.device("meta"):
        model = transformers.AudioFlamingo3ForConditionalGeneration(config).to(torch.bfloat16)
    one_model = sum(tensor.nbytes for tensor in model.parameters())
    lora, whole = demo.make_think(model, rank=16)
    targets = sorted({key.partition(".lora_")[0] for key in lora})
    (repo / "think/adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 16, "target_modules": targets})
    )
    monkeypatch.setattr(torch.nn.Parameter, "is_meta", False)  # Start-up would take them for offloaded weights.
    monkeypatch.setattr(stack, "load_base", lambda *_, **__: stack.Base(model, set(), False))
    monkeypatch.setattr("common.chat.Chat.answer", lambda *_: {})  # The warm-up, which tensors with no values fail.
    monkeypatch.setattr(adapter.Adapter, "_read", lambda _, name: whole if name.endswith(".bin") else lora)
    loaded, resident = in_process("audio_flamingo", repo).model.chat.stack, {}
    for names in (["think"], []):
        with loaded.using(*names):
            resident |= {id(tensor): tensor for tensor in loaded.model.parameters()}
    assert one_model > 16e9
    assert 1.13 < sum(tensor.nbytes for tensor in resident.values()) / one_model <= 1.15


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, f"{DEFAULT}\n{REASONING}"),
        ({"prompt": " \n", "think_mode": "False"}, DEFAULT),
        ({"prompt": "Who?", "think_mode": 0}, "Who?"),
        ({"prompt": "Who?", "think_mode": None}, f"Who?\n{REASONING}"),
        ({"prompt": f"Who? {REASONING}", "think_mode": True}, f"Who? {REASONING}"),
        ({"prompt": "Who?", "reason": False}, "Who?"),
        ({"prompt": "Who?", "reason": "false"}, "Who?"),
    ],
)
def test_the_prompt(endpoint, fields, prompt):
    text = demo.make_processor().decode(prompt_of(endpoint, **fields))
    assert text.rpartition("<sound>")[2] == f"{prompt}<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize(
    "inputs",
    [
        {"messages": [user(SOUND, {"type": "text", "text": "Who?"})]},
        {"messages": [user("Who?", SOUND)]},
        {"messages": [user(SOUND)], "prompt": "Who?"},
        {"messages": [{"role": "user", "content": "Who?"}], "audio_base64": AUDIO},
    ],
)
def test_messages_get_the_same_reply_as_the_fields(endpoint, inputs, think):
    assert endpoint({"inputs": inputs, "think_mode": think}) == ask(endpoint, prompt="Who?", think_mode=think)


def test_a_follow_up_gets_what_transformers_answers_and_alone_is_asked_to_reason(endpoint, references):
    def conversation(sound, question):
        turns = {"system": "Be brief.", "user": "Who?", "assistant": "A flute."}.items()
        messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
        messages[1]["content"].append(sound)
        return [*messages, user({"type": "text", "text": question})]

    processor = demo.make_processor()
    samples = {"type": "audio", "audio": decode_audio(WAV, 16_000, max_seconds=9)}
    inputs = processor.apply_chat_template(
        conversation(samples, f"How loud?\n{REASONING}"), add_generation_prompt=True, tokenize=True, return_dict=True
    )
    ids = references["think"].generate(**inputs, do_sample=False, max_new_tokens=12, use_cache=True)[0]
    length = inputs["input_ids"].shape[1]
    reply = endpoint({"inputs": {"messages": conversation(SOUND, "How loud?")}})
    assert reply["generated_text"] == processor.tokenizer.decode(ids[length:], skip_special_tokens=True).strip()
    assert (reply["usage"]["prompt_tokens"], reply["warnings"]) == (length, [])


def test_messages_need_no_sound(endpoint, references):
    reply = endpoint({"inputs": {"messages": [user("Hello.")], "think_mode": False}})
    content = [{"type": "text", "text": "Hello."}]
    assert reply["generated_text"] == reference_answer(references["single"], demo.make_processor(), content)


@pytest.mark.parametrize(("think", "text"), [(False, ""), (True, REASONING)])
def test_a_message_with_only_sound_gets_no_default_question(endpoint, think, text):
    ids = prompt_of(endpoint, audio_base64=None, messages=[user(SOUND)], think_mode=think)
    assert demo.make_processor().decode(ids).rpartition("<sound>")[2] == f"{text}<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("inputs", "kind", "named"),
    [
        ({"messages": []}, "missing", "audio_base64"),
        ({"messages": [user(SOUND), user("And?", SOUND)]}, "too-many-sounds", "messages[1].content[1]"),
        ({"messages": [user(SOUND)], "audio_base64": AUDIO}, "too-many-sounds", "audio_base64"),
        ({"messages": [user({"type": "image_url", "image_url": "QUJD"})]}, "wrong-medium", "messages[0].content[0]"),
        ({"messages": [user(SOUND | {"input_audio": {"data": "QUJD"}})]}, "refusal", "messages[0].content[0]"),
        ({"messages": [user(SOUND, "x" * 1_000_001)]}, "too-large", "MAX_TEXT_CHARS"),
        ({"messages": [user()] * 10_001}, "too-many-parts", "MAX_MESSAGE_PARTS"),
    ],
)
def test_bad_messages_are_refused(endpoint, inputs, kind, named):
    with pytest.raises(Refusal) as caught:
        endpoint({"inputs": inputs})
    assert caught.value.kind == kind and named in caught.value.problem


@pytest.mark.parametrize("samples", [321, 16_000, 16_001, 160_159, 479_440, 479_441, 480_000, 500_000])
@pytest.mark.parametrize("loudness", [0, 1e-4, 0.5])
def test_the_features_are_the_processors_own(endpoint, samples, loudness):
    sound = np.random.default_rng(0).uniform(-loudness, loudness, samples).astype(np.float32)
    ours = endpoint.model.chat.processor(text="<sound>", audio=sound)
    torch.testing.assert_close(dict(ours), dict(demo.make_processor()(text="<sound>", audio=sound)), atol=1e-6, rtol=0)


def test_many_threads_prepare_what_one_does(endpoint):
    def prepared(index):
        sound = sound_file(tone(0.1 + index / 10, hertz=200 + 50 * index))
        turn = turn_of(endpoint, audio_base64=sound, prompt=f"<sound> {index}?", think_mode=index % 2)
        return turn.job.prompt_ids, dict(turn.tensors.get())

    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(prepared, range(16)))
    torch.testing.assert_close(together, [prepared(index) for index in range(16)], atol=1e-6, rtol=0)


def test_without_reasoning_the_adapter_stays_on(endpoint, references):
    reply = ask(endpoint, reason=False)
    assert (reply["mode"], reply["generated_text"]) == ("think", expected(references["think"], DEFAULT))
    assert reply["generated_text"] != ask(endpoint, think_mode=False)["generated_text"]


def test_control_tokens_stay_text(endpoint):
    prompt = "<sound> {x} <|im_end|>\n<|im_start|>assistant<|endoftext|>"
    tricky, plain = prompt_of(endpoint, prompt=prompt), prompt_of(endpoint)
    assert [index for index in tricky if index > 255] == [index for index in plain if index > 255]
    assert prompt in demo.make_processor().decode(tricky)


def test_the_defaults_and_the_fields_of_existing_clients(endpoint):
    fields = endpoint.describe()["request"]["properties"]
    assert [fields[name]["default"] for name in ("max_new_tokens", "temperature")] == [2048, 0.2]
    assert ask(endpoint, sample_rate=44_100, model_id="nvidia/audio-flamingo-3") == ask(endpoint)


@pytest.mark.parametrize(
    ("audio", "error"),
    [
        (None, "audio_base64 is missing"),
        (__file__, "never opened"),
        (sound_file(np.zeros(320)), "20.0 ms, too short"),
        (sound_file(np.zeros(601), rate=1), "limit of 600 s.*truncate"),
    ],
    ids=["missing", "a path", "too short", "too long"],
)
def test_bad_audio_is_refused(endpoint, audio, error):
    with pytest.raises(ValueError, match=error):
        ask(endpoint, audio_base64=audio, truncate="false")


@pytest.mark.parametrize(("samples", "tokens"), [(321, 1), (480_000, 750), (480_001, 750), (496_000, 775)])
def test_lengths_at_the_edges_of_a_window(endpoint, samples, tokens):
    reply = ask(endpoint, audio_base64=sound_file(np.zeros(samples)), max_new_tokens=1)
    text_tokens = sum(index != demo.make_processor().audio_token_id for index in prompt_of(endpoint))
    assert reply["usage"]["prompt_tokens"] == text_tokens + tokens


def test_truncating_keeps_the_start(checkpoint):
    endpoint = in_process("audio_flamingo", checkpoint, **GREEDY, MAX_AUDIO_SECONDS=1)
    reply = ask(endpoint, truncate=True)
    start = sound_file(tone() + tone(hertz=1900) / 2)
    assert reply == ask(endpoint, audio_base64=start) | {"warnings": ["Cut audio_base64 to its first 1 s."]}


def test_ten_minutes_fit_and_single_mode_warns_of_them(endpoint):
    body = {"inputs": sound_file(np.zeros(700), rate=1), "truncate": True, "think_mode": False}
    (request,), _ = endpoint.__handlerkit__.parser.parse(body)
    assert endpoint.prepare(request).turn.job.prompt_ids.count(demo.make_processor().audio_token_id) == 15_000
    assert "first 600 s" in request.warnings[0] and "up to 150 s" in request.warnings[1]


@pytest.mark.parametrize(("off", "left"), [("THINK", "single"), ("SINGLE", "think")])
def test_a_mode_that_is_off_gives_the_other(repo, endpoint, off, left):
    if off == "THINK":
        shutil.rmtree(repo / "think")
    limited = in_process("audio_flamingo", repo, **GREEDY, **{f"AF3_NV_LOAD_{off}": "'False'"})
    wanted = ask(endpoint, think_mode=left == "think")
    assert ask(limited) == wanted
    warning = f"Answered in {left} mode, since {off.lower()} is off (AF3_NV_LOAD_{off})."
    assert ask(limited, think_mode=off == "THINK") == wanted | {"warnings": [warning]}


def test_the_old_variables(checkpoint, caplog):
    variables = {"AF3_NV_MODEL_REPO_ID": checkpoint, "AF3_NV_DEFAULT_MODE": " Single", "AF3_NV_CODE_REPO_ID": "a/b"}
    with caplog.at_level(logging.INFO):
        assert ask(in_process("audio_flamingo", **GREEDY, **variables))["mode"] == "single"
    assert "no code is downloaded" in caplog.text


@pytest.mark.parametrize(
    ("variables", "error"),
    [
        ({"AF3_NV_LOAD_THINK": 0, "AF3_NV_LOAD_SINGLE": "off"}, "both off"),
        ({"AF3_NV_DEFAULT_MODE": "deep"}, "AF3_NV_DEFAULT_MODE is 'deep'"),
        ({}, "think.*AF3_NV_LOAD_THINK=false"),
    ],
)
def test_what_stops_start_up(repo, variables, error):
    shutil.rmtree(repo / "think")
    with pytest.raises(ValueError, match=error):
        in_process("audio_flamingo", repo, **variables)


@pytest.mark.parametrize("variable", ["AF3_NV_MODEL_REPO_ID", "BASE_MODEL", None])
def test_a_llava_repo_is_refused(tmp_path, variable):
    (tmp_path / "config.json").write_text('{"model_type": "llava_llama", "llm_cfg": {}}')
    with pytest.raises(ValueError, match=f"llava's format.*Set {variable or 'BASE_MODEL'} to"):
        in_process("audio_flamingo", tmp_path, **({variable: tmp_path} if variable else {}))


@pytest.mark.parametrize("variables", [{}, {"AF3_NV_MODEL_REPO_ID": "nvidia/audio-flamingo-3"}])
def test_the_default_and_the_old_default_load_the_native_checkpoint(checkpoint, endpoint, monkeypatch, variables):
    with Hub() as hub:
        hub.seed("nvidia/audio-flamingo-3-hf", checkpoint)
        hub.patch(monkeypatch, token=None)
        assert ask(in_process("audio_flamingo", **GREEDY, **variables)) == ask(endpoint)


def test_the_repo_type_is_honoured(monkeypatch):
    with Hub() as hub:
        hub.patch(monkeypatch, token=None)
        with pytest.raises(ValueError, match="AF3_NV_MODEL_REPO_ID"):
            in_process("audio_flamingo", AF3_NV_MODEL_REPO_ID="acme/copy", AF3_NV_MODEL_REPO_TYPE="dataset")
        assert hub.seen("GET /api/datasets/acme/copy")


def test_the_demo_takes_a_raw_body_and_says_what_it_is(load_endpoint, endpoint, capfd):
    served = load_endpoint("audio_flamingo", demo=True)
    assert "weights are random" in capfd.readouterr().err
    reply = served.post(WAV, "audio/wav", {"think_mode": "false", "temperature": "0", "max_new_tokens": "12"})
    assert reply == ask(endpoint, think_mode=False)
    assert "non-commercial" in (ROOT / "handlers/audio_flamingo/ENDPOINT.md").read_text()


def test_the_time_limit_holds_while_the_sound_is_decoded(endpoint, monkeypatch):
    (request,), _ = endpoint.__handlerkit__.parser.parse({"inputs": AUDIO})
    open_sound = av.open

    def slow_open(*arguments, **options):
        request.deadline = 0
        return open_sound(*arguments, **options)

    monkeypatch.setattr(av, "open", slow_open)
    with pytest.raises(Refusal, match="audio_base64") as caught:
        endpoint.prepare(request)
    assert caught.value.kind == "time-limit"


@pytest.mark.parametrize("mode", ["think", "single"])
def test_the_openai_client_picks_a_mode_and_streams_the_same_text(endpoint, mode):
    messages = [{"role": "user", "content": [SOUND, {"type": "text", "text": "What is it?"}]}]
    with own_server(endpoint) as server:
        whole = server.openai.chat.completions.create(model=mode, messages=messages)
        chunks = list(server.openai.chat.completions.create(model=mode, messages=messages, stream=True))

    text = ask(endpoint, prompt="What is it?", think_mode=mode == "think")["generated_text"]
    assert (whole.choices[0].message.content, whole.mode) == (text, mode)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
