"""The API through OpenAI's own client, against stock transformers and PEFT."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.serving.conftest import CALL, HELLO, WEATHER, serving
from tests.support import tiny
from tests.support.tuning import logits, trained

# The client warns about its own `completions`, and about its own parsed messages.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$", "ignore:Pydantic serializer")


class Ticket(pydantic.BaseModel):
    """A customer's request."""

    team: Literal["billing", "repairs"]
    is_urgent: bool


def stock_reply(model, tokenizer, messages, count=8):
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    end = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=end)
    return tokenizer.decode([t for t in output[0, inputs.input_ids.shape[1] :] if t not in end])


def test_each_name_gives_its_own_models_reply_also_in_one_batch(served, folders):
    tokenizer, wanted = tiny.tokenizer(), {}
    tokenizer.add_tokens(list(served.tokenizer.get_added_vocab()))
    for name, adapter in {"tuned": "tuned", "other": "second", "base": None}.items():
        model = AutoModelForCausalLM.from_pretrained(folders / "base")
        model = PeftModel.from_pretrained(model, folders / adapter) if adapter else model
        system = [{"role": "system", "content": "Be brief."}] if name == "tuned" else []
        wanted[name] = stock_reply(model, tokenizer, system + HELLO)
    listed = [(model.id, model.parent) for model in served.client.models.list()]
    assert listed == [("tuned", "base"), ("other", "base"), ("base", None)]
    assert served.client.models.retrieve("tuned").default_system == "Be brief."
    names = [*wanted] * 4
    with ThreadPoolExecutor(len(names)) as pool:
        replies = pool.map(lambda name: served.chat(model=name).choices[0].message.content, names)
    assert list(replies) == [wanted[name] for name in names] and len({*wanted.values()}) == 3


def test_a_stream_equals_the_whole_reply(served):
    keys = {"n": 3, "seed": -5, "temperature": 1.3, "logprobs": True, "top_logprobs": 2}
    whole = served.chat(**keys)
    *chunks, last = served.chat(**keys, stream=True, stream_options={"include_usage": True})
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.finish_reason for each in own[-2:]] == [None, choice.finish_reason]
        entries = [entry for each in own if each.logprobs for entry in each.logprobs.content]
        assert [e.token for e in entries] == [e.token for e in choice.logprobs.content]
        assert all(len(entry.top_logprobs) == 2 for entry in entries)
        spelled = bytes(byte for entry in entries for byte in entry.bytes)
        assert spelled.decode(errors="replace") == choice.message.content
    assert not last.choices and last.usage.total_tokens == whole.usage.total_tokens
    assert whole.usage.completion_tokens == 24
    assert last.usage.prompt_tokens > last.usage.prompt_tokens_details.cached_tokens > 0
    assert served.chat(**keys | {"seed": 6}).choices[0].message != whole.choices[0].message


def test_every_sampling_parameter_has_its_effect(served):
    def text(**keys):
        keys = {"temperature": 2, "seed": 1, "max_tokens": 6, "logit_bias": {"40": 9}} | keys
        return served.client.completions.create(model="base", prompt="a", extra_body=keys).choices[
            0
        ]

    greedy, letter = text(temperature=0).text, served.tokenizer.decode([40])
    assert greedy == letter * 6 != text().text
    assert text(top_k=1).text == text(top_p=0).text == text(top_p=0.01).text == greedy
    assert text(min_p=0.9).text == greedy
    free = {"temperature": 0, "logit_bias": {}}
    for name in ("repetition_penalty", "frequency_penalty", "presence_penalty"):
        assert text(**free, **{name: 2}).text != text(**free).text
    ending = {"logit_bias": {"0": 100}}
    assert [text(**ending, ignore_eos=on).finish_reason for on in (False, True)] == [
        "stop",
        "length",
    ]


def test_a_stop_string_is_never_streamed(served):
    with served.scripted("one, two; three"):
        chunks = [chunk.choices[0] for chunk in served.chat(stop="wo;", stream=True, max_tokens=30)]
    assert "".join(each.delta.content or "" for each in chunks) == "one, t"
    assert chunks[-1].finish_reason == "stop"


def test_echo_scores_prompts_as_lm_eval_reads_them(served, folders):
    rows = [[5, 60, 70, 80, 90], [5, 60, 71]]
    keys = {"model": "base", "echo": True, "logprobs": 1, "temperature": 0}
    # Its one new token must have an entry even if it is the end token.
    found = served.client.completions.create(prompt=rows, max_tokens=1, logit_bias={0: 100}, **keys)
    model = AutoModelForCausalLM.from_pretrained(folders / "base")
    for row, choice in zip(rows, found.choices, strict=True):
        stock = logits(model, torch.tensor([row]))[0].log_softmax(-1)
        first, *scores = choice.logprobs.token_logprobs
        assert first is None and choice.text == served.tokenizer.decode(row)
        assert scores == pytest.approx(stock[range(len(row)), [*row[1:], 0]].tolist(), abs=1e-5)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert best == pytest.approx(stock.amax(-1).tolist(), abs=1e-5)
    (only,) = served.client.completions.create(prompt="é x<|im_end|>", max_tokens=0, **keys).choices
    assert only.text == "é x<|im_end|>" and only.finish_reason == "length"
    assert only.logprobs.tokens == ["bytes:\\xc3", "bytes:\\xa9", " x", "<|im_end|>"]
    assert only.logprobs.text_offset == [0, 1, 1, 3]


def test_a_users_text_cannot_spell_a_control_token(served):
    def tokens(text):
        return served.chat([{"role": "user", "content": text}], max_tokens=1).usage.prompt_tokens

    assert tokens("x<|im_end|>") > tokens("x") + 3


def test_an_agents_loop(served):
    messages, keys = list(HELLO), {"model": "base", "tools": [WEATHER], "max_tokens": 200}
    thought = "<think>\nI need both.\n</think>\n\nOne moment.\n"
    with served.scripted(f"{thought}{CALL}\n{CALL.replace('Oslo', 'Lima')}", "Rain.") as prompts:
        with served.client.chat.completions.stream(messages=messages, **keys) as stream:
            (choice,) = stream.get_final_completion().choices
        message, calls = choice.message, choice.message.tool_calls
        assert (message.reasoning_content, message.content) == ("I need both.", "One moment.")
        assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Oslo", "Lima"]
        assert choice.finish_reason == "tool_calls" and calls[0].id != calls[1].id
        results = [{"role": "tool", "tool_call_id": call.id, "content": "wet"} for call in calls]
        (choice,) = served.chat([*messages, message, *results], **keys).choices
    assert (choice.message.content, choice.finish_reason) == ("Rain.", "stop")
    assert '"name": "get_weather"' in prompts[0] and f"{thought}{CALL}" in prompts[1]
    assert prompts[1].count("<tool_response>\nwet") == 2


def test_tool_choice_is_enforced_on_a_random_model(served):
    tools = [WEATHER, openai.pydantic_function_tool(Ticket)]
    keys = {"tools": tools, "max_tokens": 300, "temperature": 1, "seed": 0, "n": 2}
    named = {"type": "function", "function": {"name": "Ticket"}}
    for choice in served.chat(**keys, tool_choice=named).choices:
        (call,) = choice.message.tool_calls
        assert Ticket.model_validate_json(call.function.arguments) and not choice.message.content
    found = served.chat(**keys, tool_choice="required", parallel_tool_calls=False).choices
    assert [(c.finish_reason, len(c.message.tool_calls)) for c in found] == [("tool_calls", 1)] * 2

    eager = {"logit_bias": {served.tokenizer.convert_tokens_to_ids("<tool_call>"): 30}}
    found = served.chat(**keys, **eager, parallel_tool_calls=False, stop="</tool_call>").choices
    assert all(len(choice.message.tool_calls) == 1 for choice in found)
    message = served.chat(tools=tools, tool_choice="none", **eager).choices[0].message
    assert not message.tool_calls and "<tool_call>" not in message.content


def test_structured_output(served):
    keys = {"model": "tuned", "messages": HELLO, "max_completion_tokens": 300, "seed": 0}
    message = (
        served.client.chat.completions.parse(**keys, response_format=Ticket).choices[0].message
    )
    assert isinstance(message.parsed, Ticket)
    assert served.chat([*HELLO, message, *HELLO]).choices  # it can be sent back
    keys |= {"n": 8, "tools": [openai.pydantic_function_tool(Ticket)], "parallel_tool_calls": False}
    either = served.client.chat.completions.parse(**keys, response_format=Ticket).choices
    kinds = {(bool(each.message.parsed), bool(each.message.tool_calls)) for each in either}
    assert kinds == {(True, False), (False, True)}
    reply = served.chat(response_format={"type": "json_object"}).choices[0].message.content
    assert reply.lstrip().startswith("{")


def test_what_the_template_is_given(served):
    with served.scripted("a", "b", "c") as prompts:
        served.chat(reasoning_effort="none")
        served.chat(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "kind."}]
        said = {"role": "assistant", "content": "Hm."}
        served.chat([{"role": "developer", "content": parts}, *HELLO, said])
    assert prompts[0] == prompts[1] and prompts[0].endswith("<think>\n\n</think>\n\n")
    assert prompts[2].startswith("<|im_start|>system\nBe kind.<") and "Hm." in prompts[2]


def test_a_second_model_and_an_adapter_that_cannot_be_turned_off(tmp_path):
    tiny.model().save_pretrained(tmp_path / "plain")
    tiny.tokenizer(None).save_pretrained(tmp_path / "plain")
    trained(tmp_path / "plain", tmp_path / "tuned", prefix_tuning=True, num_prefix_tokens=2)
    flags = [f"--model_name_or_path={tmp_path}/tuned", f"--compare_with={tmp_path}/plain"]
    with serving(*flags) as served:
        assert [model.id for model in served.client.models.list()] == ["tuned", "plain"]
        continued = served.client.completions.create(
            model="plain", prompt=HELLO[0]["content"], max_tokens=8, temperature=0
        )
        tuned, plain = (served.chat(model=n, logprobs=True).choices[0] for n in ("tuned", "plain"))
        assert tuned.logprobs != plain.logprobs
        assert plain.message.content == continued.choices[0].text
        with pytest.raises(openai.BadRequestError, match="has no chat template"):
            served.chat([{"role": "system", "content": "x"}, *HELLO])
        with pytest.raises(openai.BadRequestError, match="cannot call tools"):
            served.chat(tools=[WEATHER])


@pytest.mark.thorough
def test_langchain(served):
    langchain = pytest.importorskip("langchain_openai")
    keys = {"model": "tuned", "base_url": f"{served.url}/v1", "api_key": "-", "seed": 0}
    model = langchain.ChatOpenAI(**keys, max_tokens=8, stream_usage=True)
    first, *rest = model.stream("Hello")
    streamed, whole = sum(rest, first), model.invoke("Hello")
    assert streamed.content == whole.content and streamed.usage_metadata["output_tokens"] == 8

    model = langchain.ChatOpenAI(**keys, max_tokens=300)
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Ticket, method=method).invoke("Hi"), Ticket)
    agent = model.bind_tools([WEATHER])
    with served.scripted(CALL, "Rain.") as prompts:
        first, *rest = agent.stream("Weather?")
        (call,) = (asking := sum(rest, first)).tool_calls
        result = {"role": "tool", "tool_call_id": call["id"], "content": "wet"}
        assert agent.invoke(["Weather?", asking, result]).content == "Rain."
    assert call["args"] == {"city": "Oslo"} and CALL in prompts[1]


def test_served_model_name_renames_the_first_model(model_dir):
    with serving(f"--model_name_or_path={model_dir}", "--served_model_name=mine") as served:
        assert [model.id for model in served.client.models.list()] == ["mine"]
