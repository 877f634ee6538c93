"""Reading tool calls in each model's own format."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import real_templates
from real_templates import Model, model
from rollwise import RollwiseError
from rollwise.data.messages import from_openai
from rollwise.rollout.call_formats import FALLBACK, FORMATS
from rollwise.rollout.call_readers import FormatReader

TEMPLATES = {
    "qwen2_5": "Hermes",
    "qwen3": "Hermes",
    "qwen3_5_think": "Qwen XML",
    "qwen3_coder": "Qwen XML",
    "nemotron_3_nano": "Qwen XML",
    "llama3_1": "Llama",
    "glm4moe": "GLM",
    "glm4_7": "GLM",
    "gemma4": "Gemma 4",
    "gemma4_v10": "Gemma 4",
    "gptoss": "Harmony",
    "mistral_nemo": "Mistral",
    "mistral_medium_3_5": "Mistral",
    "lfm2_2_5_v5": "LFM2",
    "olmo3_instruct": "OLMo",
}
CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HERMES = CHATML.replace("CALL", "<tool_call>{{ c.function | tojson }}</tool_call>")
UNKNOWN = CHATML.replace("CALL", "<run>{{ c.function.name }} {{ c.function.arguments.a }}</run>")
USER = {"role": "user", "content": "How many?"}
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
JSON_TYPES |= {list: "array", dict: "object", type(None): "null"}


def tool(name="f", **properties):
    described = {key: {"description": "It."} | schema for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": []}
    function = {"name": name, "description": "Look.", "parameters": parameters}
    return {"type": "function", "function": function}


def call(name, arguments, call_id="abcdefgh1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def written(speaker, turn, tools):
    """What a model says that writes `turn` just as its template does, and the tag left open."""
    prompt = speaker.encode(speaker.served([USER], tools))
    whole = speaker.encode(speaker.served([USER, turn], tools, prompts=False))
    start = 0
    while prompt[start : start + 1] == whole[start : start + 1]:
        start += 1
    ends = (i + 1 for i in range(start, len(whole)) if whole[i] in speaker.eos_ids)
    return whole[start : next(ends, None)], speaker.parser.opened(whole[:start])


def round_trip(speaker, calls, tools, **fields):
    turn = {"role": "assistant", "content": "", "tool_calls": calls} | fields
    ids, opened = written(speaker, turn, [tool()])
    return speaker.parser.parse(ids, tools, opened)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_templates_own_call_is_read_and_typed(name):
    speaker = model(name)
    speaker.parser.check()
    assert speaker.parser.format == TEMPLATES[name]
    arguments = {"code": "007", "n": 3, "on": True, "from": None, "deep": {"k": ["a", 1.5]}}
    tools = [tool("get-stock", **{k: {"type": JSON_TYPES[type(v)]} for k, v in arguments.items()})]
    reply = round_trip(speaker, [call("get-stock", arguments)], tools)
    assert [(c.name, c.arguments, c.error) for c in reply.tool_calls] == [
        ("get-stock", arguments, "")
    ]
    message = reply.message()
    assert message["content"] is None
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == arguments


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4_7", "mistral_medium_3_5"])
def test_reasoning_content_and_several_calls_come_apart(name):
    calls = [call("f", {}), call("g", {"a": 1}, "abcdefgh2")]
    reply = round_trip(model(name), calls, [tool()], content="Wait.", reasoning_content="Hm.")
    assert (reply.reasoning, reply.content) == ("Hm.", "Wait.")
    assert [(c.name, c.arguments) for c in reply.tool_calls] == [("f", {}), ("g", {"a": 1})]
    assert len({c.id for c in reply.tool_calls}) == 2


AWKWARD = ["<think>", "</think>", "<tool_call>", "</tool_call>", "\\", "\\n", "'", '"', "\n", " "]
AWKWARD += ["}", "]", ")", ",", ":", "null", "1", "😀", "</function>", "</function_calls>"]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=4), max_size=5).map("".join)
KEYS = st.text("abc_-1 ", min_size=1, max_size=4).map(lambda key: f"k{key}k")
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize("name", sorted({f: n for n, f in TEMPLATES.items()}.values()))
@settings(max_examples=40)
@given(arguments=st.dictionaries(KEYS.map(lambda key: key.replace(" ", "")), VALUES, max_size=3))
def test_any_arguments_come_back_as_they_were_rendered(name, arguments):
    speaker = model(name)
    tools = [tool(**{k: {"type": JSON_TYPES[type(v)]} for k, v in arguments.items()})]
    (read,) = round_trip(speaker, [call("f", arguments)], tools).tool_calls
    assert json.dumps(read.arguments, sort_keys=True) == json.dumps(arguments, sort_keys=True)


def reader(name):
    call_format = next((f for f in FORMATS if f.name == name), FALLBACK)
    return FormatReader(real_templates.tokenizer_for(""), call_format)


READERS = {name: reader(name) for name in [*(f.name for f in FORMATS), "fallback"]}
JSON_CALL = '{"name": "f", "arguments": {"a": 1}}'
SAID = {
    "Hermes": f"<tool_call>{JSON_CALL}</tool_call>",
    "Qwen XML": "<tool_call><function=f><parameter=a>1</parameter></function></tool_call>",
    "GLM": "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>",
    "Gemma 4": "<|tool_call>call:f{a:1}<tool_call|>",
    "Harmony": '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}',
    "Mistral": '[TOOL_CALLS]f[CALL_ID]abcdefgh1[ARGS]{"a": 1}',
    "LFM2": "<|tool_call_start|>[f(a=1)]<|tool_call_end|>",
    "OLMo": "<function_calls>f(a=1)</function_calls>",
    "Llama": f"<|python_tag|>{JSON_CALL}",
    "fallback": JSON_CALL,
}


def calls_in(name, text, tools=()):
    return [(c.name, c.arguments) for c in READERS[name].read(text, tools).calls]


@pytest.mark.parametrize("name", SAID)
def test_a_call_counts_only_outside_the_reasoning(name):
    said, opening, closing = SAID[name], "<think>", "</think>"
    if name == "Harmony":
        opening, closing = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
    assert calls_in(name, said) == [("f", {"a": 1})]
    assert READERS[name].read(f"{opening}Hm.{closing}{said}", [])[:2] == ("Hm.", "")
    assert calls_in(name, f"{opening}Hm.{closing}{said}") == [("f", {"a": 1})]
    assert calls_in(name, f"{opening}{said}") == []
    assert calls_in(name, f"{opening}{said}{closing}No.") == []
    if name != "Harmony":
        assert calls_in(name, f"{said}{closing}No.") == []


@pytest.mark.parametrize("name", SAID)
def test_a_call_that_is_cut_off_is_never_taken_for_another(name):
    said = SAID[name]
    for end in range(len(said)):
        assert calls_in(name, said[:end]) in ([], [(None, {})], [("f", {"a": 1})])
    turn = READERS[name].read(said[: said.rindex("1")], [])
    assert turn.calls[0].error.startswith("the call cannot be read: ")
    assert "f" in turn.content


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("fallback", "Nothing.", []),
        ("fallback", '{"name": "Ada"}', []),
        ("fallback", "[]", []),
        ("fallback", '[{"name": "f", "arguments": "{\\"x\\": 1}"}]', [("f", {"x": 1})]),
        ("fallback", SAID["Qwen XML"], [("f", {"a": 1})]),
        ("fallback", f"So {SAID['Hermes']}\n<tool_call>{JSON_CALL}", [("f", {"a": 1})] * 2),
        ("Hermes", JSON_CALL, []),
        ("Hermes", f"{SAID['Hermes']}<tool_call>oops", [("f", {"a": 1}), (None, {})]),
        ("Hermes", SAID["Hermes"].replace("1", "NaN"), [(None, {})]),
        ("Hermes", SAID["Hermes"].replace("1", '"\\ud800"'), [(None, {})]),
        ("Hermes", SAID["Hermes"].replace("1", "[" * 99 + "]" * 99), [(None, {})]),
        ("Llama", f"{JSON_CALL}; {JSON_CALL}", [("f", {"a": 1})] * 2),
        ("Harmony", " to=functions.f<|channel|>commentary json<|message|>{}", [("f", {})]),
        ("Harmony", "<|channel|>final<|message|>Go to=functions.f", []),
        ("Mistral", f"[TOOL_CALLS] [{JSON_CALL}]", [("f", {"a": 1})]),
        ("LFM2", f"<|tool_call_start|>[{JSON_CALL}]", [("f", {"a": 1})]),
        ("LFM2", "<|tool_call_start|>[]<|tool_call_end|>", [(None, {})]),
        ("OLMo", '<function_calls>f(a="\\ud83d\\ude00")\ng()', [("f", {"a": "😀"}), ("g", {})]),
        ("OLMo", "<function_calls>f(1)</function_calls>", [(None, {})]),
        ("OLMo", "<function_calls>f(a=g())</function_calls>", [(None, {})]),
    ],
    ids=lambda value: str(value)[:16],
)
def test_what_is_a_call(name, text, calls):
    assert calls_in(name, text) == calls


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a']", ["a"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "null"]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/text"}, "12", "12"),
        ({"$ref": "#/properties/a", "type": 5, "anyOf": "x"}, "12", 12),
        ({}, "12", 12),
    ],
)
def test_the_schema_types_an_argument_that_is_written_as_text(schema, text, value):
    tools = [tool(a=schema, text={"type": "string"})]
    assert calls_in("GLM", SAID["GLM"].replace("1", text), tools) == [("f", {"a": value})]


def test_a_quoted_argument_is_converted_only_if_the_schema_takes_no_text():
    said = SAID["Llama"].replace("1", '"1"')
    assert calls_in("Llama", said, [tool(a={"type": "integer"})]) == [("f", {"a": 1})]
    for schema in ({}, {"type": ["integer", "string"]}):
        assert calls_in("Llama", said, [tool(a=schema)]) == [("f", {"a": "1"})]


PIECES = sorted({marker for f in FORMATS for marker in f.markers} | {*AWKWARD, *SAID.values()})
PIECES += [
    "<|start|>assistant",
    "<|channel|>",
    "<|message|>",
    " to=",
    "call:",
    "f",
    "(a=",
    "{",
    "[",
]
PIECES += [
    "<function=f>",
    "<parameter=a>",
    "</parameter>",
    '{"name": "f", "arguments":',
    "\\U99999999",
]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join))
def test_any_text_is_read(text):
    for each in READERS.values():
        for read in each.read(text, [tool(a={"type": "array"})]).calls:
            assert bool(read.name) != bool(read.error)
            json.dumps(read.arguments, allow_nan=False, ensure_ascii=False).encode()


@pytest.mark.parametrize("name", SAID)
def test_long_hostile_text_is_read_in_one_pass(name):
    """A reader that went back over the text would run into the suite's timeout here."""
    said = SAID[name]
    value = said[: said.rindex("1")]
    for filler in [" ", "[", "{a:", "'", "\\", "1", '<|"|>', "<think>", "</think>", said[:14]]:
        for opening in ("", value):
            calls = READERS[name].read(opening + filler * (100_000 // len(filler)), []).calls
            assert all(read.error for read in calls)
    assert len(READERS[name].read(said * 2000, []).calls) in (1, 2000)


def test_a_malformed_call_stays_in_the_content_and_is_reported():
    reply = Model(HERMES).read("So <tool_call>{oops</tool_call><|im_end|>", [tool()])
    assert reply.message() == {"role": "assistant", "content": "So <tool_call>{oops</tool_call>"}
    assert "invalid JSON" in reply.tool_calls[0].error


def test_stop_strings_and_ids():
    speaker = Model(HERMES)
    reply = speaker.read("<think>Hm.</think>It is 5.\nUser: ", [tool()], stop=["r: ", "\nUser: "])
    assert (reply.reasoning, reply.content, reply.text[-2:]) == ("Hm.", "It is 5.", ": ")
    replies = [
        speaker.read(SAID["Hermes"], [tool()], stop=["</tool_call>"], seed=seed)
        for seed in (1, 1, 2)
    ]
    assert replies[0].tool_calls[0].arguments == {"a": 1}
    assert replies[0] == replies[1] != replies[2]
    assert speaker.read(SAID["Hermes"], []).tool_calls == ()


def test_an_unknown_format_and_a_dropped_result_are_refused_at_the_start():
    with pytest.raises(RollwiseError, match=r"cannot read: '<run>look_up.* Set episode.parser"):
        Model(UNKNOWN).parser.check()
    dropping = HERMES.replace("m in messages", "m in messages if m.role != 'tool'")
    with pytest.raises(RollwiseError, match="drops the result of a tool call"):
        Model(dropping).parser.check()


def read_run(text):
    content, found, rest = text.partition("<run>")
    if not found:
        return {"content": content}
    name, argument = rest.removesuffix("</run>").split(" ", 1)
    return {"content": content, "tool_calls": [{"name": name, "arguments": {"a": argument}}]}


def test_a_users_parser_reads_any_format():
    speaker = Model(UNKNOWN, ["<run>"], parser="test_tool_calls:read_run")
    speaker.parser.check()
    tools = [tool(a={"type": "integer"})]
    reply = speaker.read("Wait.<run>f 12</run><|im_end|>", tools)
    assert (reply.content, reply.tool_calls[0].arguments) == ("Wait.", {"a": 12})
    assert "cannot be read" in speaker.read("<run>f</run>", tools).tool_calls[0].error


@pytest.mark.parametrize(
    ("parser", "message"),
    [
        (lambda text, tools: tools[5], "(?s)episode.parser failed.*IndexError"),
        (lambda text: sys.exit(0), "(?s)episode.parser failed.*SystemExit"),
        (lambda text: text, "episode.parser returns a dict"),
    ],
)
def test_a_mistake_in_a_users_parser_is_named(parser, message):
    with pytest.raises(RollwiseError, match=message):
        Model(UNKNOWN, parser=parser).read("Hi", [tool()])


def test_a_tokenizers_response_template_reads_other_formats():
    pytest.importorskip("transformers.utils.chat_parsing", reason="needs transformers 5.13")
    speaker = Model(HERMES.replace("tool_call>", "run>"))
    calls = {"open": "<run>", "close": "</run>", "content": "json", "repeats": True}
    speaker.tokenizer.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"tool_calls": calls, "content": {"content": "text"}},
    }
    assert speaker.parser.format == "response_template"
    reply = speaker.read(f"Wait.<run>{JSON_CALL}</run><|im_end|>", [tool()])
    assert (reply.content, reply.tool_calls[0].arguments) == ("Wait.", {"a": 1})
    assert speaker.read("<run>{oops</run>", [tool()]).tool_calls[0].error


@pytest.mark.parametrize(
    ("name", "said"), [("lfm2", "LFM2"), ("smollm3", "Hermes"), ("smollm2", "Hermes")]
)
def test_a_template_that_writes_no_calls_is_given_them_as_text(name, said):
    speaker, tools = model(name), [tool(a={"type": "integer"})]
    speaker.parser.check()
    reply = speaker.read(SAID[said], tools)
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "731"}
    messages = from_openai("", [USER, reply.message(), result])
    text = speaker.tokenizer.decode(speaker.chat.conversation(messages, speaker.frame(tools)))
    assert text.index("Look.") < text.index(SAID[said]) < text.index("731")
    assert ("You can call these functions" in text) == (name == "smollm2")
