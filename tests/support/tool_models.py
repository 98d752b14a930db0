"""Tiny chat models that mark calls and reasoning as the real families do, and a way to put words in their mouths."""

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from common.chat_request import ChatRequest, ChatSettings
from common.hosting.parser import Parser
from common.manifest import Model
from common.stack import load_stack
from common.text_chat import TextChat

TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
OPENING = "{% if add_generation_prompt %}(assistant){% endif %}"
JSON_CALL = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}'


def template(calls, tools=TOOLS, opening=OPENING):
    """`calls` writes those of the message `m`."""
    result = "<tool_response>{{ m.content }}</tool_response>"
    turn = "{{ m.content }}{% if 'tool_calls' in m %}" + calls + "{% endif %}"
    body = "{% if m.role == 'tool' %}" + result + "{% else %}" + turn + "{% endif %}"
    return tools + "{% for m in messages %}({{ m.role }})" + body + "</s>{% endfor %}" + opening


def each_call(body, between=""):
    return "{% for c in m.tool_calls %}" + body + "{% if not loop.last %}{{ '" + between + "' }}{% endif %}{% endfor %}"


NINE = "{% if c.id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}"
ONE = "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}"
THINKING = OPENING + "{{ '<think></think>' if enable_thinking is false }}{{ '<think>\\n' if must_think }}{{ note }}"
TEMPLATES = {
    "qwen": template(each_call("<tool_call>\n" + JSON_CALL + "}\n</tool_call>", "\\n"), opening=THINKING),
    "smollm3": template("", "{% for tool in tools or [] %}{{ tool }} Use <tool_call></tool_call>.{% endfor %}"),
    "llama": template(ONE + each_call(JSON_CALL.replace('"arguments"', '"parameters"') + "}")),
    "mistral": template("[TOOL_CALLS] [" + each_call(NINE + JSON_CALL + ', "id": "{{ c.id }}"}', ", ") + "]"),
    "tekken": template(each_call("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}")),
    "xml": template(each_call("<tool_call><function={{ c.function.name }}>{{ c.function.arguments }}</tool_call>")),
    "python": template(each_call("{{ c.function.name }}(**{{ c.function.arguments }})")),
    "no tools": "{% for m in messages %}({{ m.role }}){{ m.content }}</s>{% endfor %}" + OPENING,
}
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]


def tokenizer(markers):
    """`markers` is "special", "added" or "plain". `>` merges with what follows, so a token can run past a marker."""
    merges = [(">", "Ċ"), (">", "x"), ("Ċ", "Ċ")]
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    made = transformers.TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    if markers != "plain":
        made.add_tokens([AddedToken(marker, special=markers == "special", normalized=False) for marker in MARKERS])
    return made


def text_chat(folder, source, markers="special", response_template=None, **settings):
    words = tokenizer(markers)
    words.chat_template = source
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(**sizes, vocab_size=len(words), eos_token_id=1, max_position_embeddings=4096)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words.save_pretrained(folder)
    stack = load_stack(Model(base=str(folder), device_map="cpu"), folder, {})
    stack.tokenizer.response_template = response_template
    return TextChat(stack, ChatSettings(engine="torch", **settings))


def prepare(chat, **fields):
    body = fields if "messages" in fields else {"prompt": "Hi"} | fields
    (request,), _ = Parser(ChatRequest, ChatSettings(), {}).parse({"inputs": body})
    return chat.prepare(request, request.conversation(ChatSettings()))


def steer(job, tokenizer, text):
    """The model writes this text and ends, as far as the masks let it. Where they do not, it goes its own way."""
    script = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]

    def constrain(ids, scores):
        scores[script[min(len(ids), len(script) - 1)]] += 1000

    job.constrain = constrain


def drain(stream):
    """The pieces and the reply."""
    pieces = []
    while True:
        try:
            pieces.append(next(stream))
        except StopIteration as end:
            return pieces, end.value
