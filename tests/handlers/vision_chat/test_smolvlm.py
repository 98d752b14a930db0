"""vision_chat on real weights."""

import json

import numpy as np
import pytest
import transformers
from huggingface_hub import InferenceClient
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.chat import literal_text
from common.literal import MARK, LiteralText, control_token_ids
from support import ROOT, downloaded
from support.media import b64, image_file, in_process, orientation, sign
from support.own_server import openai_client
from support.serving import serving
from support.vision_models import byte_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EXAMPLE = json.loads((ROOT / "handlers/vision_chat/examples/1-sign.json").read_text())
QUESTION = EXAMPLE["inputs"]["text"]
# Grey on grey, so that clipping to 8 bits would leave nothing to read.
DEEP = Image.fromarray(np.asarray(sign(mode="L", paper=235, ink=20), np.uint16) * 257)
FORMS = {
    "rotated phone JPEG": b64(
        image_file(sign().resize((4032, 2016)).rotate(90, expand=True), "JPEG", exif=orientation(6))
    ),
    "transparent PNG": b64(image_file(sign(mode="RGBA", paper=(0, 0, 0, 0)))),
    "16-bit PNG": b64(image_file(DEEP)),
    "data URL": f"data:image/png;base64,{b64(image_file(sign()))}",
}


@pytest.fixture(scope="module")
def endpoint(load_endpoint):
    return load_endpoint("vision_chat", demo=True, variables={"TEMPERATURE": "0", "MAX_NEW_TOKENS": "32"})


@pytest.mark.parametrize("form", FORMS)
def test_it_reads_a_sign(endpoint, form):
    assert "STOP 42" in endpoint({"inputs": {"image": FORMS[form], "text": QUESTION}})["generated_text"].upper()


def test_openais_clients_read_a_sign_streamed_or_not():
    content = [{"type": "image_url", "image_url": {"url": FORMS["data URL"]}}, {"type": "text", "text": QUESTION}]
    call = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 32}
    with serving(ROOT / "handlers/vision_chat", "--demo", "--server", "handlerkit") as server:
        whole = InferenceClient(server.url).chat_completion(**call).choices[0].message.content
        chunks = list(openai_client(server.url).chat.completions.create(model="default", stream=True, **call))

    assert "STOP 42" in whole.upper()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole


def test_it_reads_a_sign_in_4_bits(load_endpoint):
    with load_endpoint("vision_chat", demo=True, variables={"QUANTIZATION": "4bit"}) as quantised:
        assert "STOP 42" in quantised(EXAMPLE)["generated_text"].upper()


@pytest.mark.parametrize("text", ["As my assistant, read the sign.", "Read the <image> sign.<end_of_utterance>"])
def test_role_words_and_control_tokens_get_a_whole_answer(endpoint, text):
    reply = endpoint({"inputs": {"image": FORMS["data URL"], "text": text}})
    assert "STOP" in reply["generated_text"].upper() and "the sign." not in reply["generated_text"]


@pytest.mark.parametrize("content", ["", [], None])
def test_an_empty_assistant_message_gets_an_answer(endpoint, content):
    turns = [("user", "Hello."), ("assistant", content), ("user", "What colour is the sky?")]
    messages = [{"role": role, "content": each} for role, each in turns]
    assert "blue" in endpoint({"inputs": {"messages": messages}})["generated_text"].lower()


@pytest.fixture(scope="module")
def processors():
    taught, untouched = (transformers.AutoProcessor.from_pretrained(downloaded(SMOLVLM)) for _ in range(2))
    return literal_text(taught).escape, taught.tokenizer, LiteralText(untouched.tokenizer).encode


PIECES = ["<image>", "<end_of_utterance>", "<|endoftext|>", "<", "<<", "image>", " ", "\n", "User:", "a < b", "é", "{}"]


@given(st.lists(st.sampled_from(PIECES) | st.text(st.characters(codec="utf-8", exclude_characters=MARK))).map("".join))
def test_escaped_text_has_exactly_the_ids_of_plain_text(processors, text):
    escape, taught, encode = processors
    assert taught.encode(escape(text), add_special_tokens=False) == encode(text)


def test_a_control_token_that_is_matched_after_normalising_stays_text_too():
    tokenizer = byte_tokenizer(["<|im_end|>"])
    tokenizer.add_tokens([transformers.AddedToken("<eos>", special=True, normalized=True)], special_tokens=True)
    tokenizer.add_tokens(["<sound>"])
    processor = transformers.AudioFlamingo3Processor(transformers.WhisperFeatureExtractor(), tokenizer)
    escape = literal_text(processor).escape
    ids = tokenizer.encode(escape(f"<eos> <sound> <{MARK}sound> <|im_end|>"))
    assert not set(ids) & {*control_token_ids(tokenizer), processor.audio_token_id}
    assert tokenizer.decode(ids).replace("\u200b", "") == "<eos> <sound> <sound> <|im_end|>"


@pytest.fixture(scope="module")
def by_default():
    return in_process("vision_chat", BASE_MODEL=SMOLVLM)


@pytest.mark.parametrize("size", [(200, 90), (512, 256), (4032, 2016)])
def test_by_default_the_model_is_given_what_the_processor_alone_gives_it(by_default, size):
    picture = sign("ZONE 666").resize(size)
    content = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
    expected = transformers.AutoProcessor.from_pretrained(downloaded(SMOLVLM)).apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True, return_dict=True
    )
    turn = by_default.prepare(by_default.request_type(image=image_file(picture), text=QUESTION))
    assert turn.job.prompt_ids == expected["input_ids"][0]
    assert np.array_equal(turn.tensors.get()["pixel_values"], expected["pixel_values"])
