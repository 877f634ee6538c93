"""Chat templates and tokenizer files as models are published, and where a turn ends."""

import asyncio
import importlib.util
import json
import shutil
import types
from pathlib import Path

import pytest
import transformers

import tiny
from rollwise import RollwiseError
from rollwise.data.templates import turn_end
from rollwise.model.loading import ModelFiles
from rollwise.model.saved_config import save_all_but_weights
from rollwise.teachers.vocabulary import served_turn_end
from test_episodes import byte_tokenizer
from test_layouts import AFTER_CALL, CALLED, TEMPLATE, prompts, shown


def each_turn(text, after=""):
    return "{% for m in messages %}" + text + "{% endfor %}" + after


TURN = "<a>{{ m.role }} {{ m.content }}"
THOUGHT = "{% if m.thinking %}<a>analysis {{ m.thinking }}<b>{% endif %}"
ENDINGS = {
    "a line break follows": (each_turn(TURN + "<b>\n"), "<b>"),
    "eos follows the last turn": (each_turn(TURN + "<b>", "<|end|>"), "<b>"),
    "the next turn is always opened": (each_turn(TURN + "<b>", "<a>assistant"), "<b>"),
    "the response closes first": (each_turn(TURN + "<b><|end|>"), "<|end|>"),
    "the last turn has its own": (
        each_turn(THOUGHT + TURN + "{{ '<c>' if loop.last else '<b>' }}"),
        "<c>",
    ),
    "it closes the reasoning too": (each_turn(THOUGHT + TURN + "<b>"), None),
    "only the next role ends it": (each_turn(TURN), None),
    "plain words end it": (each_turn(TURN + " END <b>"), None),
    "no template": (None, None),
}


def marked_tokenizer(template):
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(["<a>", "<b>", "<c>"], special_tokens=True)
    return tokenizer


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_end_of_a_turn_is_read_from_the_template(ending):
    template, token = ENDINGS[ending]
    tokenizer = marked_tokenizer(template)
    assert turn_end(tokenizer) == (token and tokenizer.convert_tokens_to_ids(token))


@pytest.mark.parametrize(
    "tokenizer", [tiny.tokenizer(), marked_tokenizer(each_turn(TURN + "<b>", "<|end|>"))]
)
def test_a_servers_end_of_turn_is_read_alike(tokenizer):
    async def post(path, body):
        return {"tokens": tokenizer.apply_chat_template(body["messages"], return_dict=False)}

    served = asyncio.run(served_turn_end(types.SimpleNamespace(post=post), "m", tokenizer))
    assert served is not None
    assert served == turn_end(tokenizer)


def test_a_template_gets_messages_in_the_form_that_it_needs():
    def text(template, record):
        return shown(record, tokenizer=byte_tokenizer(template))[0]

    record = {"prompt": "Q", "system": "S"}
    parts = each_turn("[{% for part in m.content %}{{ part.text }}{% endfor %}]")
    assert text(parts, record) == "[S][Q]"
    refusing = "{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}[{{ m.content }}]"
    assert text(each_turn(refusing), record) == "[S\n\nQ]"
    joining = TEMPLATE.replace("c.function.arguments | tojson", "'' + c.function.arguments")
    assert text(joining, {"prompt": CALLED}) == AFTER_CALL


def test_a_template_that_drops_a_message_is_refused():
    template = each_turn("{% if m.role != 'tool' %}{{ m.content }}{% endif %}")
    with pytest.raises(RollwiseError, match=r"row 1: .* drops this prompt's tool message"):
        prompts([{"prompt": CALLED}], byte_tokenizer(template))


def saved_again(folder, out):
    files = ModelFiles.open(str(folder))
    out.mkdir()
    save_all_but_weights(files, tiny.model(), "float32", out)
    return files, transformers.AutoTokenizer.from_pretrained(out)


@pytest.mark.parametrize(
    ("file", "template"),
    [
        ("chat_template.json", tiny.TEMPLATE),
        ("processor_config.json", tiny.TEMPLATE),
        ("tokenizer_config.json", tiny.TEMPLATE),
        (
            "tokenizer_config.json",
            [{"name": "rag", "template": "x"}, {"name": "default", "template": tiny.TEMPLATE}],
        ),
    ],
    ids=["processor's", "processor's config", "tokenizer's config", "named"],
)
def test_the_template_is_found_and_saved_whichever_file_holds_it(
    tiny_model, tmp_path, file, template
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    content = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(content | {"chat_template": template}))
    files, saved = saved_again(folder, tmp_path / "out")
    for tokenizer in (files.tokenizer, saved):
        assert shown({"prompt": "w10"}, tokenizer=tokenizer)[0] == "<user> w10 <end> <assistant>"
    assert files.template_is_processors == (file != "tokenizer_config.json")


def test_generation_stops_at_the_token_that_ends_a_call(tmp_path):
    transformers.Qwen2Config().save_pretrained(tmp_path)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|call|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    assert tokenizer.convert_tokens_to_ids("<|call|>") in ModelFiles.open(str(tmp_path)).eos_ids


def test_a_vocabulary_and_merges_are_enough(tmp_path):
    transformers.Qwen2Config().save_pretrained(tmp_path)
    byte_tokenizer().backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    files, saved = saved_again(tmp_path, tmp_path / "out")
    for tokenizer in (files.tokenizer, saved):
        (prompt,) = prompts([{"prompt": "Q"}], tokenizer)
        assert tokenizer.decode(prompt.token_ids) == "[user]Q>"


@pytest.mark.slow
@pytest.mark.parametrize("beside_tokenizer_json", [True, False])
def test_a_mistral_folder_has_its_template(tmp_path, beside_tokenizer_json):
    if not (package := importlib.util.find_spec("mistral_common")):
        pytest.skip("needs mistral-common")
    transformers.MistralConfig().save_pretrained(tmp_path)
    shutil.copy(Path(package.origin).parent / "data/tekken_240911.json", tmp_path / "tekken.json")
    if beside_tokenizer_json:
        byte_tokenizer(TEMPLATE).save_pretrained(tmp_path)
    files, saved = saved_again(tmp_path, tmp_path / "out")
    expected = "[user]Q>" if beside_tokenizer_json else "<s>[INST]Q[/INST]"
    messages = [{"role": "user", "content": "Q"}]
    for tokenizer in (files.tokenizer, saved):
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert tokenizer.decode(ids) == expected


def test_generation_stops_at_the_end_of_a_turn_in_training_and_after(run_settings):
    responses = []

    def keep(completions, completion_ids, **_):
        responses.extend(completion_ids)
        return [float(len(ids)) for ids in completion_ids]

    settings = {"reward": keep, "steps": 1, "rollout.max_tokens": 60, "rollout.samples": 8}
    result = tiny.train(run_settings | settings)
    assert any(ids[-1] == tiny.END_OF_TURN for ids in responses)
    assert not any(tiny.END_OF_TURN in ids[:-1] for ids in responses)
    saved = transformers.GenerationConfig.from_pretrained(result.model)
    assert saved.eos_token_id == [tiny.EOS, tiny.END_OF_TURN]
