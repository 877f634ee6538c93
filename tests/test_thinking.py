"""Models that reason before they answer."""

import json

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import scripted
import tiny
from rollwise import cli
from rollwise.rewards.built_in import find
from rollwise.utils.reasoning import split, thinks

TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
PLAIN = TURNS + "<|turn|>assistant\n"
OPENS = PLAIN + "<think>\n"
SWITCHED = PLAIN + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
HARMONY = ["<|channel|>", "<|message|>", "<|start|>"]
CALL = '<tool_call>{"name": "count", "arguments": {}}</tool_call>'


def count() -> int:
    """Count the pens."""
    return 3


def byte_tokenizer(template, special=()):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|turn|>", "<|end|>", "<|eos|>", *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|eos|>", chat_template=template
    )


def play(turns, template=PLAIN, special=(), prompt="How many?", **changes):
    """The group of one sample in which the model says `turns`."""
    script, tokenizer = [turn + "<|eos|>" for turn in turns], byte_tokenizer(template, special)
    return scripted.play(script, tokenizer, changes, prompt, {"level": 1})[0]


@pytest.mark.parametrize(
    ("template", "arguments", "expected"),
    [
        (None, {}, False),
        (PLAIN, {}, False),
        (OPENS, {}, True),
        (SWITCHED, {}, True),
        (SWITCHED, {"enable_thinking": False}, False),
        ("Draft in [THINK] and [/THINK] first." + PLAIN, {}, True),
        ("{% if enable_thinking %}<|think|>{% endif %}" + PLAIN, {}, False),
        ("{% if enable_thinking %}<|think|>{% endif %}" + PLAIN, {"enable_thinking": True}, True),
        ("{% if thought %}<|channel|>analysis{% endif %}" + PLAIN, {}, True),
        ("{% set kept = messages[0].content.split('</think>')[-1] %}" + PLAIN, {}, True),
        ("{% if thought %}<think>{{ thought }}</think>{% endif %}" + PLAIN, {}, False),
        ("{{ raise_exception('a system message is required') }}", {}, False),
    ],
)
def test_the_template_tells_whether_a_model_thinks(template, arguments, expected):
    assert thinks(byte_tokenizer(template), arguments) is expected


@pytest.mark.parametrize(
    ("response", "reasoning", "final"),
    [
        (" 5\n", "", " 5\n"),
        ("<think>\na\n</think>\n\n5", "a", "5"),
        ("<think>a", "a", ""),
        ("a</think>5", "a", "5"),
        ("<think>a</think>4<think>b</think>5", "a\n4\nb", "5"),
        ("<think>a</think>4</think>5", "a\n4", "5"),
        ("<think>a</think>5<think>b", "a\n5\nb", ""),
        ("<think>a[/THINK]5", "a\n5", ""),
        ("<seed:think>a</seed:think>5", "a", "5"),
        ("<|channel|>final<|message|>5", "", "5"),
        ("<|channel|>analysis<|message|>5<|end|><|start|>assistant", "5", ""),
    ],
)
def test_a_response_splits_where_its_reasoning_last_closes(response, reasoning, final):
    assert split(response) == (reasoning, final)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["<think>", "</think>", "4", " ", "<", "think>"])).map("".join))
def test_only_what_follows_the_reasoning_is_an_answer(text):
    assert split(f"{text}</think>5").final == "5"
    assert split(f"{text}<think>5").final == ""


@pytest.mark.parametrize(
    ("reward", "form"),
    [
        ("math", r"\boxed{%d}"),
        ("exact", "%d"),
        (r"regex:is (\d+)", "is %d"),
        ("reasoning_gym", "<answer>%d</answer>"),
    ],
)
def test_built_in_rewards_grade_only_the_final_part(reward, form):
    task = {"question": "q", "metadata": {"source_dataset": "gcd"}}

    def grade(response, answer, **parts):
        columns = task if reward == "reasoning_gym" else {}
        return find(reward)(response=response, answer=answer, **columns, **parts)

    response = f"<think>{form % 12}</think>{form % 35}"
    assert (grade(response, "35"), grade(response, "12")) == (1, 0)
    assert grade(f"<think>{form % 12}</think>No idea.", "12") == 0
    assert grade(f"<think>{form % 12}", "12") == 0
    assert grade(form % 12, "12", response_final="") == 0


@pytest.mark.parametrize(
    ("pattern", "response", "expected"),
    [
        (r"\\boxed", r"<think>\boxed{1}</think>1", 0),
        (r".*", "<think>a", 0),
        (r"I think", "<think>I think</think>1", 0),
        (r"^<think>.*</think>", "<think>a</think>1", 1),
        (r"a<\/think>", "a</think>1", 1),
        (r"\[THINK\]a", "[THINK]a[/THINK]1", 1),
    ],
)
def test_only_a_pattern_that_names_the_tags_sees_the_reasoning(pattern, response, expected):
    assert find(f"regex:{pattern}")(response) == expected


@pytest.mark.parametrize(
    ("special", "said"),
    [
        ([], "<think>Easy.</think>Lima"),
        (["<think>", "</think>"], "<think>Easy.</think>Lima"),
        (["[THINK]", "[/THINK]"], "[THINK]Easy.[/THINK]Lima"),
        (["<|channel>", "<channel|>"], "<|channel>thought\nEasy.\n<channel|>Lima"),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Easy.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Lima",
        ),
    ],
)
def test_reasoning_tags_survive_decoding(special, said):
    (sample,) = play([said + "<|turn|>"], special=special).samples
    assert (sample.text, sample.reasoning, sample.final) == (said, "Easy.", "Lima")


def test_another_family_s_end_token_is_still_left_out():
    assert play(["Li<|end|>ma"]).samples[0].text == "Lima"


@pytest.mark.parametrize("special", [[], ["<think>", "</think>"]])
def test_reasoning_that_the_prompt_opens_must_be_closed(special):
    assert play(["12"], OPENS, special).samples[0].final == ""
    assert play(["12</think>15"], OPENS, special).samples[0].final == "15"
    assert play(["12"], PLAIN, special, prompt="Begin with <think>").samples[0].final == "12"


def test_each_turn_has_its_own_reasoning():
    turns = [f"Hm.</think>{CALL}", "So 3"]
    (sample,) = play(turns, OPENS, **{"episode.tools": [count]}).samples
    assert (sample.counts["tool_calls"], sample.reasoning, sample.final) == (1, "So 3", "")


@pytest.mark.parametrize(
    ("template", "said"),
    [(PLAIN, f"<think>{CALL}"), (PLAIN, f"[THINK]{CALL}[/THINK]3"), (OPENS, CALL)],
)
def test_a_call_inside_reasoning_is_not_run(template, said):
    (sample,) = play([said], template, **{"episode.tools": [count]}).samples
    assert (sample.counts["tool_calls"], sample.finish) == (0, "stop")


def test_a_first_observation_keeps_the_prompt_s_text_and_columns():
    class Room:
        def reset(self):
            return "A door."

        def step(self, action):
            return "", 1, True

    prompt = play(["Open it."], **{"episode.environment": Room}).prompt
    assert "A door." in prompt.text
    assert prompt.text == byte_tokenizer(PLAIN).decode(prompt.token_ids)
    assert prompt.columns == {"level": 1}


def test_the_score_command_sees_reasoning_that_a_prompt_opened(tmp_path, capsys):
    rows = [
        {"prompt": prompt, "response": response, "answer": 5}
        for prompt, response in [("q", "5"), ("q <think>\n", "5"), ("q <think>", "4</think>5")]
    ]
    path = tiny.write_rows(tmp_path / "r.jsonl", rows)
    assert cli.main(["score", str(path), "--reward", "exact"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["reward"] for line in lines] == [1, 0, 1]


def test_the_score_command_refuses_a_row_nested_900_deep(tmp_path, capsys):
    path = tmp_path / "r.jsonl"
    path.write_text('{"response": "5", "answer": 5, "notes": ' + "[" * 900 + "]" * 900 + "}")
    assert cli.main(["score", str(path), "--reward", "exact"]) == 1
    assert "line 1: nested more than" in capsys.readouterr().err
