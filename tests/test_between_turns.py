"""Conversations in OpenAI's layout, and the tokens between two of the model's turns."""

import copy
import json

import pytest

import scripted
from real_templates import Model, model
from rollwise import RollwiseError
from rollwise.data.messages import from_openai
from test_tool_calls import HERMES, SAID, TEMPLATES, USER, call, tool, written

TOOLS = [tool("stock", item={"type": "string"}), tool("price", item={"type": "string"})]
CALLING = {"role": "assistant", "content": "", "tool_calls": [call("price", {"item": "pen"})]}
RESULT = {"role": "tool", "tool_call_id": "abcdefgh1", "content": "731"}
ANSWER, AGAIN = {"role": "assistant", "content": "Many."}, {"role": "user", "content": "Again."}


def conversation(speaker, messages, tools=TOOLS):
    ids = speaker.chat.conversation(from_openai("request", messages), speaker.frame(tools))
    return speaker.tokenizer.decode(ids).removeprefix("<s>")


def served(speaker, messages):
    return speaker.served(messages, TOOLS).removeprefix("<s>")


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("ending", ["as the template", "stop string"])
def test_a_result_follows_its_call_as_when_served(name, ending):
    speaker = model(name)
    ids, opened = written(speaker, CALLING, TOOLS)
    if name.startswith("glm"):
        ids += speaker.encode("<|observation|>")
    assert ids[-1] in speaker.eos_ids  # so generation has stopped there
    said = speaker.tokenizer.decode(ids if ending == "as the template" else ids[:-1]).rstrip()
    reply = speaker.read(said, TOOLS, opened=opened)
    result = RESULT | {"tool_call_id": reply.tool_calls[0].id}
    text = said + speaker.following([USER, reply.message()], [result], TOOLS, said)
    if name.startswith("olmo"):  # its template closes only the last turn with EOS
        text = text.replace("</s>", "<|im_end|>")
    wanted = served(speaker, [USER, CALLING, RESULT])
    assert text.rpartition("pen")[2] == wanted.rpartition("pen")[2]


def price(item: str, count: int) -> str:
    """What so many cost."""
    return f"{item * count} cost 731"


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_episode_runs_a_call_in_the_models_own_format(name):
    speaker = model(name)
    turn = CALLING | {"tool_calls": [call("price", {"item": "07", "count": 2})]}
    ids, _ = written(speaker, turn, TOOLS)
    said = speaker.tokenizer.decode(ids) + "<|observation|>" * name.startswith("glm")
    if name.startswith("lfm2"):  # its prompt opens reasoning, which the rendered turn leaves out
        said = "</think>" + said
    tokenizer = copy.deepcopy(speaker.tokenizer)
    tokenizer.eos_token = speaker.tokenizer.decode(speaker.encode(said)[-1:])
    settings = {"episode.tools": [price], "data.max_prompt_tokens": 5000}
    group, engine = scripted.play([said, "Done."], tokenizer, settings)
    assert group.samples[0].counts["tool_errors"] == 0
    wanted = served(speaker, [USER, turn, RESULT | {"content": "0707 cost 731"}])
    assert engine.contexts[1].startswith(engine.contexts[0] + said)
    assert engine.contexts[1].endswith(wanted[wanted.index("0707 cost") - 8 :])


@pytest.mark.parametrize("name", [*TEMPLATES, "cohere2", "gemma3", "phi3", "smollm2"])
def test_a_turn_that_was_cut_off_is_closed_as_when_served(name):
    speaker = model(name)
    wanted = served(speaker, [USER, ANSWER, AGAIN]).rpartition("Many.")[2]
    assert speaker.following([USER, ANSWER], [AGAIN], TOOLS, "Many.") == wanted


@pytest.mark.parametrize(
    ("name", "turn", "last", "opening"),
    [
        ("qwen3", ANSWER, "<|im_end|>", "\n<|im_start|>user"),
        ("qwen3", ANSWER, "</s>", "\n<|im_start|>user"),
        ("glm4moe", ANSWER, "</s>", "<|user|>\nAgain."),
        ("glm4moe", CALLING, "</s>", "<|observation|>\n<tool_response>"),
        ("gptoss", ANSWER, "<|return|>", "<|start|>user"),
        ("gptoss", CALLING, "<|return|>", "<|start|>functions.price to=assistant"),
        ("gemma4", CALLING, "<turn|>", "<|tool_response>response:price{"),
        ("gemma4", ANSWER, "<|tool_response>", "<turn|>\n<|turn>user"),
        ("llama3_1", CALLING, "<|eom_id|>", "<|start_header_id|>ipython"),
        ("olmo3_instruct", ANSWER, "</s>", "\n<|im_start|>user"),
        ("cohere2", ANSWER, "<|END_RESPONSE|>", "<|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|>"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_turn_is_closed_once_whichever_token_ended_it(name, turn, last, opening):
    messages = [RESULT if turn is CALLING else AGAIN]
    assert model(name).following([USER, turn], messages, TOOLS, last).startswith(opening)


def test_a_turn_may_end_with_the_next_roles_token():
    speaker = Model(model("glm4moe").tokenizer.chat_template)
    speaker.eos_ids.update(speaker.encode("<|user|>"))
    assert speaker.following([USER, ANSWER], [AGAIN], TOOLS, "<|user|>") == "\nAgain.<|assistant|>"


def test_a_template_may_check_only_the_id_of_a_result():
    check = "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('id') }}"
    speaker = Model(HERMES.replace("{{ m.role }}", check + "{% endif %}{{ m.role }}"))
    result = RESULT | {"tool_call_id": "call_1"}
    assert "tool\n731" in speaker.following([USER, ANSWER], [result], TOOLS, "<|im_end|>")


def test_plain_words_close_a_turn_with_a_call_too():
    speaker = Model(HERMES.replace("<|im_end|>", " END"))
    assert speaker.following([USER, CALLING], [RESULT], TOOLS, ">").startswith(" END\n<|im_start|>")


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_error_for_a_malformed_call_reaches_the_model(name):
    speaker, said = model(name), SAID[TEMPLATES[name]]
    reply = speaker.read(said[: said.rindex("1")], TOOLS)
    error = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Unreadable"}
    assert "Unreadable" in speaker.following([USER, reply.message()], [error], TOOLS, "</s>")
    assert "Unreadable" in conversation(speaker, [USER, reply.message(), error, ANSWER, AGAIN])


@pytest.mark.parametrize("name", TEMPLATES)
def test_openais_shapes_render_as_when_served(name):
    speaker, call_id = model(name), "call_0123_abcdefgh1"
    sent = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": USER["content"]}]},
        {
            "role": "assistant",
            "content": None,
            "refusal": None,
            "reasoning_content": "Hm.",
            "tool_calls": [call("price", json.dumps({"item": "pen"}), call_id)],
        },
        RESULT | {"tool_call_id": call_id},
    ]
    role = "developer" if name.startswith(("gptoss", "gemma4")) else "system"
    reasoned = CALLING | {"reasoning_content": "Hm.", "thinking": "Hm."}
    messages = [{"role": role, "content": "Be brief."}, USER, reasoned, RESULT]
    assert conversation(speaker, sent) == served(speaker, messages)


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_call_or_result_is_lost_whatever_its_id(name):
    calls = [call("stock", {"item": "quill"}, "a"), call("price", {"item": "nib"}, "b")]
    turn = CALLING | {"content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls}
    results = [RESULT | {"tool_call_id": i, "content": f"Result {i}"} for i in "ab"]
    text = conversation(model(name), [USER, turn, *results])
    assert text.rindex("quill") < text.index("Result a") < text.index("Result b")
    assert text.index("nib") < text.index("Result b")


@pytest.mark.parametrize("name", [*TEMPLATES, "smollm2"])
def test_a_result_cannot_inject_special_tokens(name):
    speaker = model(name)
    special = speaker.tokenizer.get_added_vocab()

    def special_ids(text):
        result = RESULT | {"content": text, "name": text}
        messages = from_openai("", [USER, CALLING, result])
        ids = speaker.chat.conversation(messages, speaker.frame(TOOLS))
        ids += speaker.encode(speaker.following([USER, ANSWER], [result], TOOLS, "x"))
        return [token for token in ids if token in special.values()]

    assert special_ids("".join(special) + "\ud800") == special_ids("x")


def test_only_the_ends_of_the_history_are_read():
    speaker, system = model("smollm3"), {"role": "system", "content": "/no_think"}
    text = speaker.following([system, *[None] * 9, ANSWER], [AGAIN], TOOLS, "<|im_end|>")
    assert text.endswith("Again.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n")


def test_a_template_without_tools_gets_results_and_observations_in_one_user_message():
    text = model("gemma3").following([USER, CALLING], [RESULT, AGAIN], TOOLS, "<end_of_turn>")
    assert "user\n<tool_response>731</tool_response>\nAgain.<end_of_turn>" in text


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ([], "at least one message"),
        (["Hi"], "needs a role and text content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "Images"),
        ([USER, CALLING | {"tool_calls": [call("f", "{oops")]}], "JSON object of arguments"),
        ([USER, {"role": "system", "content": "Late."}], "drops a system message"),
    ],
)
def test_a_conversation_that_cannot_be_rendered_is_refused(messages, error):
    with pytest.raises(RollwiseError, match=error):
        conversation(model("gptoss"), messages)
