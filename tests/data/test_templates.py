"""Text that is templated already, reasoning, stop tokens, and the template that a model is saved with."""

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

import burnish
from burnish import InputError
from burnish.cli.check import _marked
from burnish.config.loading import load_config
from burnish.data.conversation import Conversation
from burnish.data.errors import RowError
from burnish.training.job import Job

from support import tiny
from support.chat_templates import SOURCES, TOOLS, call, real, replies_of, shown, template_on, tokenizer_for, turn

Q, A = turn("user", "Why?"), turn("assistant", "So.")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STRIPS_REASONING = (
    "{% for m in messages %}{% if m.role == 'user' %}<|im_start|>Q: {{ m.content }}\n"
    "{% elif m.role == 'assistant' %}<|im_start|>A: {{ m.content.split('</think>')[-1] }}{{ eos_token }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>A: <think>\n{% endif %}"
)
UNASKED, HEADER = "<|im_start|>user\nName a fish.<|im_end|>\n", "<|im_start|>assistant\n"


@pytest.fixture
def model_with(tmp_path):
    return lambda source: tiny.make_model(tmp_path / "model", tokenizer=tokenizer_for(source), vocab_size=288)


def job_of(model, method, rows, **keys):
    return Job(load_config({"model": model, "method": method, "data": rows, **keys}))


def first_record(job):
    return [_marked(sequence, job.template) for sequence in job.data[0]]


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        (UNASKED + HEADER, "{}<|im_end|>\n"),
        (UNASKED + HEADER, "{}"),
        (UNASKED, HEADER + "{}<|im_end|>\n"),
        ("Name a fish.", "{}<|im_end|>"),
    ],
)
def test_templated_text_is_not_templated_again(model_with, capsys, prompt, reply):
    model, row = (
        model_with(CHATML),
        {"prompt": prompt, "chosen": reply.format("Cod."), "rejected": reply.format("Oak.")},
    )
    expected = [f"{UNASKED}{HEADER}[[{text}<|im_end|>]]" for text in ("Cod.", "Oak.")]
    assert first_record(job_of(model, "dpo", [row])) == expected
    assert "already" in capsys.readouterr().err
    assert first_record(job_of(model, "sft", [row])) == expected[:1]
    assert first_record(job_of(model, "reward", [row])) == [text.replace("]]", "\n]]") for text in expected]
    job = job_of(model, "grpo", [{"prompt": prompt, "answer": 1}])
    assert job.template.decode(job.data[0].ids, special=True) == UNASKED + HEADER


@pytest.mark.parametrize("name", ["llama3_1", "gemma3", "deepseekv3", "mistral", "qwen3_5_think", "glm4_7", "gptoss"])
def test_a_prompt_that_transformers_rendered_gives_the_same_ids(name):
    template, messages = real(name), [turn("system", "Be brief."), Q]
    text = template.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    given, plain = (template.prompt_ids(Conversation(turns)) for turns in ([turn("user", text)], messages))
    assert given.tolist() == plain.tolist()


def test_templated_text_keeps_its_one_ending_and_cannot_take_a_system_text():
    template, text = template_on(tokenizer_for(CHATML)), f"{UNASKED}{HEADER}Cod.<|im_end|>"
    assert template.decode(template.raw_sequence(text + "\n").ids, special=True) == text
    with pytest.raises(RowError, match="holds the chat template already, without a system turn"):
        shown(template, [turn("system", "Be brief."), turn("user", UNASKED + HEADER), A])


def test_a_question_about_the_template_is_an_ordinary_one():
    [text] = shown(template_on(tokenizer_for(CHATML)), [turn("user", f"What is {HEADER}"), A])
    assert text == f"<|im_start|>user\nWhat is {HEADER}<|im_end|>\n{HEADER}[[So.<|im_end|>]]"


def test_reasoning_that_the_template_strips_is_trained_and_tells_a_pair_apart(model_with):
    model, replies = model_with(STRIPS_REASONING), [f"<think>\n{text}\n</think>\n\n42." for text in ("Good.", "Bad.")]
    expected = [f"<|im_start|>Q: Why?\n<|im_start|>A: <think>\n[[{text[8:]}</s>]]" for text in replies]
    row = {"prompt": "Why?", "chosen": replies[0], "rejected": replies[1]}
    assert first_record(job_of(model, "sft", [row])) == expected[:1]
    assert first_record(job_of(model, "dpo", [row])) == expected
    good, bad = first_record(job_of(model, "reward", [row]))
    assert "Good." in good and "Bad." in bad


def test_compared_answers_follow_one_prompt_where_thinking_is_off_by_default(model_with, capsys):
    model = model_with(SOURCES["qwen3_5_nothink"])
    row = {"prompt": "Why?", "chosen": "<think>Hm.</think>So.", "rejected": "No."}
    chosen, rejected = (text.split("[[") for text in first_record(job_of(model, "dpo", [row])))
    assert chosen[0] == rejected[0] and chosen[0].endswith("assistant\n<think>\n")
    assert (chosen[1], rejected[1]) == ("Hm.\n</think>\n\nSo.<|im_end|>]]", "\n</think>\n\nNo.<|im_end|>]]")
    assert "template_kwargs.enable_thinking=true" in capsys.readouterr().err
    with pytest.raises(InputError, match="turns thinking off"):
        job_of(model, "dpo", [row], template_kwargs={"enable_thinking": False})


@pytest.mark.parametrize(
    ("name", "prefill", "content", "expected"),
    [
        ("smollm2", "It is", "It is so.", "assistant\nIt is[[ so.<|im_end|>]]"),
        ("qwen3", "<think>\nFirst", "<think>\nFirst this.\n</think>\n\nSo.", "\n<think>\nFirst[[ this.\n</think>"),
        ("gemma3", "It is ", "It is so.", "model\nIt is [[so.<end_of_turn>]]"),
    ],
)
def test_a_prefill_is_part_of_the_prompt_in_training_and_in_sampling(name, prefill, content, expected):
    [text] = shown(real(name), [Q, turn("assistant", content, prefill=prefill)])
    assert expected in text
    assert real(name).prompt_text(Conversation([Q, turn("assistant", prefill, prefill=prefill)])) == text.split("[[")[0]


def test_a_row_that_changes_the_generation_prompt_is_trained_after_its_own():
    empty = "{{ '()' if '/no_think' in messages[0].content else '' }}"
    source = CHATML.replace("assistant\n", "assistant\n" + empty).replace("\n{{ m.c", "\n" + empty + "{{ m.c")
    [text] = shown(template_on(tokenizer_for(source)), [turn("user", "Why? /no_think"), A])
    assert text.endswith("assistant\n()[[So.<|im_end|>]]")


@pytest.mark.parametrize(
    ("content", "messages", "lost"),
    [
        ("m.content[:8]", [turn("user", "Is this too long?"), A], "a user turn"),
        ("m.content[:8]", [Q, turn("assistant", "This is too long.")], "the reply"),
        ("m.content if loop.first or m.role != 'system' else ''", [Q, A, turn("system", "Shout."), Q, A], "a system"),
    ],
)
def test_lost_content_is_refused_with_the_row_and_the_template(llama, tmp_path, content, messages, lost):
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATE.replace("m.content", content))
    with pytest.raises(InputError, match=rf"row 2: the chat template .*t\.jinja does not write {lost}"):
        job_of(llama, "sft", [{"messages": [Q, A]}, {"messages": messages}], chat_template=str(tmp_path / "t.jinja"))


def test_a_chat_past_max_length_counts_what_is_cut_without_rendering_its_prompts():
    chat = Conversation([Q, A] * 30)
    whole, short = real("qwen3").dialogue(chat), real("qwen3").dialogue(chat, max_length=100)
    assert len(short) < 10 < len(whole)
    assert sum(sequence.num_trained for sequence in short) == sum(sequence.num_trained for sequence in whole)
    assert replies_of(short[:-1]) == replies_of(whole[: len(short) - 1])


@pytest.mark.parametrize("single_word", [False, True])
def test_a_sentencepiece_reply_gains_no_space_and_ends_in_the_stop_token_itself(single_word):
    pieces = ["<pad>", "<s>", "</s>", *"\u2581\nabcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0:<>/", ":b"]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [(":", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    special = {"bos_token": "<s>", "eos_token": AddedToken("</s>", single_word=single_word, special=True)}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=tiny.TEMPLATE, **special)
    [(before, ids)] = replies_of(
        template_on(tokenizer).dialogue(Conversation([turn("user", "q"), turn("assistant", "be")]))
    )
    assert tokenizer.convert_ids_to_tokens(before[-2:] + ids) == ["a", ":", "b", "e", "</s>"]


def test_a_tokenizer_that_was_saved_with_truncation_still_encodes_all():
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(4)
    assert shown(template_on(tokenizer), [Q, A]) == ["<s>u:Why?</s>a:[[So.</s>]]"]


def test_tools_and_a_system_text_are_written_where_a_template_refuses_both():
    messages = [
        turn("system", "Be brief."),
        Q,
        call("1", "2", content="Wait."),
        turn("tool", "3"),
        turn("tool", "4"),
        A,
    ]
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    calls = [f'<tool_call>\n{{"name": "add", "arguments": {{"x": "{x}"}}}}\n</tool_call>' for x in "12"]
    assert shown(real("gemma"), messages, tools) == [
        "<s><start_of_turn>user\nBe brief.\n\nYou can call these functions, by writing a name and arguments as JSON "
        'inside <tool_call> tags:\n{"name": "add", "parameters": {}}\n\nWhy?<end_of_turn>\n'
        f"<start_of_turn>model\n[[Wait.\n{calls[0]}\n{calls[1]}<end_of_turn>]]\n<start_of_turn>user\n"
        "<tool_response>\n3\n</tool_response>\n<tool_response>\n4\n</tool_response><end_of_turn>\n"
        "<start_of_turn>model\n[[So.<end_of_turn>]]"
    ]


def test_a_saved_model_renders_what_it_was_trained_on_and_so_does_its_next_stage(model_with):
    model, messages = model_with("{{ tone }}" + CHATML), [Q, call("1"), turn("tool", "2"), A]
    rows = [{"messages": messages, "tools": TOOLS}]
    keys = {"system_prompt": "Say {{ it }} #} 'plainly'.\n中", "template_kwargs": {"tone": "Kind"}, "max_length": 512}
    [trained] = job_of(model, "sft", rows, **keys).data[0]
    saved = burnish.train(model=model, method="sft", data=rows, output="run", steps=1, batch_size=1, **keys).model

    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    text = tokenizer.apply_chat_template(messages, TOOLS, tokenize=False)
    assert text == tokenizer.decode(trained.ids) + "\n"
    assert text.startswith(f"Kind<|im_start|>system\n{keys['system_prompt']}\n\nYou can call")
    own = tokenizer.apply_chat_template([turn("system", "Mine."), Q], tone="Curt", tokenize=False)
    assert own == "Curt<|im_start|>system\nMine.<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n"
    stops = transformers.GenerationConfig.from_pretrained(saved).eos_token_id
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in stops

    assert job_of("run", "sft", rows).data[0][0].ids.tolist() == trained.ids.tolist()
    assert job_of("run", "sft", [{"messages": [Q, A]}]).template.tokenizer.chat_template == tokenizer.chat_template
    [changed] = first_record(job_of("run", "sft", [{"messages": [Q, A]}], system_prompt="New."))
    assert changed.startswith("Kind<|im_start|>system\nNew.<|im_end|>\n<|im_start|>user")


def test_a_template_that_renders_the_rows_is_saved_as_it_came(model_with):
    assert job_of(model_with(CHATML), "sft", [{"messages": [Q, A]}]).policy.tokenizer.chat_template == CHATML


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("lfm2_2_5_v4", [Q, turn("assistant", "<think>Hm.</think>So.")] * 4),  # keeps only the latest reasoning
        ("nemotron_3_ultra", [Q, call("1", content="Wait.\n"), turn("tool", "2"), A] * 2),  # trims only older turns
    ],
)
def test_each_reply_has_its_own_prompt_where_a_template_rewrites_only_some_turns(name, messages):
    template = real(name)
    prompts = [before for before, _ in replies_of(template.dialogue(Conversation(messages)))]
    ask = template.tokenizer.apply_chat_template
    assert prompts == [ask(messages[:end], add_generation_prompt=True)["input_ids"] for end in (1, 3, 5, 7)]


def test_a_tokenizer_with_a_template_for_tools_uses_and_saves_both():
    sources = {"default": CHATML, "tool_use": SOURCES["qwen2_5"]}
    template = template_on(tokenizer_for(sources), system_prompt="Be brief.")
    assert template.source == sources and template.tokenizer.chat_template.keys() == sources.keys()
    [plain], [with_tools] = shown(template, [Q, A]), shown(template, [Q, A], TOOLS)
    assert "Be brief.<|im_end|>" in plain and "Be brief.\n\n# Tools" in with_tools


def test_the_fingerprint_changes_with_whatever_changes_the_tokens():
    source = "{{ tone }}{{ strftime_now('%Y') }}" + CHATML
    changes = [{}, {"system_prompt": "a"}, {"template_kwargs": {"tone": "a"}}, {"template_date": "2001-01-01"}]
    templates = [template_on(tokenizer_for(source), **keys) for keys in [*changes, {"chat_template": "plain"}, {}]]
    templates.append(template_on(tiny.make_tokenizer(source)))
    assert len({template.fingerprint for template in templates}) == 6
    assert templates[0].fingerprint == templates[5].fingerprint
    assert {template.source for template in templates[:4]} == {source}
