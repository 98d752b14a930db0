"""The starters on their real models, behind the bundle's own server, through the `openai` and Hub clients."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from huggingface_hub import InferenceClient
from sentence_transformers import SentenceTransformer

from handlerkit.workspace.packaged import TEMPLATES
from support.own_server import openai_client
from support.serving import serving
from support.starters import copy_starter

pytestmark = pytest.mark.model

MINI = "sentence-transformers/all-MiniLM-L6-v2"


@contextmanager
def served(folder):
    with serving(folder, "--server", "handlerkit") as server:
        server.openai = openai_client(server.url)
        yield server


def asking(text):
    return [{"role": "user", "content": text}]


class TestChat:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        with served(TEMPLATES / "starter") as running:
            yield running

    def test_every_client_gets_the_same_text_streamed_or_not(self, server):
        question, hub = "What is the capital of France?", InferenceClient(server.url)
        chunks = server.openai.chat.completions.create(model="default", messages=asking(question), stream=True)
        texts = [
            server.openai.chat.completions.create(model="default", messages=asking(question))
            .choices[0]
            .message.content,
            "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
            hub.chat_completion(asking(question)).choices[0].message.content,
            "".join(
                chunk.choices[0].delta.content or "" for chunk in hub.chat_completion(asking(question), stream=True)
            ),
            hub.text_generation(question),
            "".join(hub.text_generation(question, stream=True)),
        ]
        assert set(texts) == {"The capital of France is Paris."}

    def test_samples_streamed_together_equal_those_made_alone(self, server):
        def options(seed):
            messages = asking("Write a line of emoji and Chinese: 你好 😀")
            sampling = {"seed": seed, "temperature": 1.5, "max_tokens": 16, "stop": ["e t", "。"]}
            return {"model": "default", "messages": messages, **sampling}

        def streamed(seed):
            chunks = server.openai.chat.completions.create(**options(seed), stream=True)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        with ThreadPoolExecutor(8) as pool:
            together = list(pool.map(streamed, range(8)))
        alone = [server.openai.chat.completions.create(**options(seed)).choices[0].message.content for seed in range(8)]
        assert together == alone and len(set(alone)) > 4

    def test_a_reply_parses_into_the_callers_class(self, server):
        class City(pydantic.BaseModel):
            name: Literal["Paris", "Rome"]
            big: bool

        reply = server.openai.chat.completions.parse(model="default", messages=asking("A city?"), response_format=City)
        assert isinstance(reply.choices[0].message.parsed, City)


def test_embeddings_are_those_of_sentence_transformers(tmp_path):
    texts = ["Bees make honey.", "long " * 600]
    with served(copy_starter("embeddings", tmp_path / "mine", MINI, "feature-extraction", "AutoModel")) as server:
        call = {"model": "default", "input": texts, "dimensions": 128}
        with pytest.raises(openai.BadRequestError, match=r"602 tokens.*TRUNCATE"):
            server.openai.embeddings.create(**call)
        reply = server.openai.embeddings.create(**call, extra_body={"truncate": True})

    expected = SentenceTransformer(MINI).encode(texts, truncate_dim=128, normalize_embeddings=True)
    np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-5)
    assert reply.usage.prompt_tokens == 6 + 256 and reply.warnings[0].startswith("input[1]")
