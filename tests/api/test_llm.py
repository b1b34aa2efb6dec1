"""`LLM`, the blocking Python API, compared with the server and the oracle."""

import _thread
import asyncio
import gc
import re
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from tqdm.std import TqdmDefaultWriteLock

from counterpoint import LLM, ContrastiveParams, SamplingParams
from counterpoint.engine.engine import Engine
from counterpoint.errors import EngineError, EngineUnavailableError, RequestError, StartupError
from tests.api.harness import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    MESSAGES,
    PROMPT,
    TIMEOUT_SECONDS,
    assert_error_response,
    wait_until,
)

GREEDY = SamplingParams(temperature=0, max_tokens=4)
LONG_OUTPUT_PARAMS = SamplingParams(max_tokens=100, ignore_eos=True)
REQUEST_FIELDS = [
    {"temperature": 0},
    {"seed": 0, "n": 2, "top_p": 0.9, "max_tokens": 6},
    {"seed": 1, "preset": "code", "stop": ["e"], "contrastive": False},
    {"seed": 2, "contrastive": {"alpha": 0.3, "terms": [{"model": "expert", "weight": 1}]}},
    {"num_beams": 3, "n": 2, "max_tokens": 4},
    {"seed": 3, "regex": r"\d{3}"},
    {
        "seed": 4,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 1}}},
    },
]
PROCESS_STATE_SCRIPT = """
import gc, logging, signal, sys, threading
from counterpoint import LLM, SamplingParams

def get_process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    log_levels = logging.root.level, logging.getLogger("counterpoint").level
    return handlers, log_levels, logging.root.handlers[:], gc.get_threshold(), gc.get_freeze_count()

def generate_after_main_thread():
    threading.main_thread().join()
    [output] = llm.generate(sys.argv[2], SamplingParams(temperature=0, max_tokens=4))
    print(output.outputs[0].token_ids)

assert "torch" not in sys.modules
expected_state = get_process_state()
llm = LLM(expert=sys.argv[1], amateur="none", speculation="off", engine_process=True)
assert get_process_state() == expected_state
threading.Thread(target=generate_after_main_thread).start()
"""
GRAMMAR_SCRIPT = """
import asyncio, sys, threading
from counterpoint import LLM, SamplingParams
from counterpoint.frontend.threads import MAX_INLINE_BYTES, run_by_input_size

def generate_after_main_thread():
    threading.main_thread().join()
    for output in llm.generate(["a", "b"], SamplingParams(regex="ab")):
        print(output.outputs[0].text)
    print(asyncio.run(run_by_input_size(MAX_INLINE_BYTES + 1, lambda: "ab")))

llm = LLM(expert=sys.argv[1], amateur="none", speculation="off", engine_process=False)
threading.Thread(target=generate_after_main_thread).start()
"""


@pytest.fixture(scope="module")
def llm_kwargs(models_directory, oracle):
    models = {"expert": models_directory / "expert", "amateur": models_directory / "amateur"}
    return models | {"kv_cache_tokens": 1024, "speculation": "off"}


@pytest.fixture(scope="module")
def llm(llm_kwargs):
    with LLM(**llm_kwargs, max_batch=3, max_queue=1) as llm:
        yield llm


def get_texts(outputs):
    return [choice.text for output in outputs for choice in output.outputs]


@pytest.mark.parametrize("fields", REQUEST_FIELDS, ids=str)
def test_generate_and_chat_give_the_servers_texts(llm, contrastive_server, fields):
    response = contrastive_server.post(COMPLETIONS_PATH, **{"max_tokens": None} | fields).json()
    [output] = llm.generate(PROMPT, SamplingParams(**fields))
    assert [(choice.text, choice.finish_reason) for choice in output.outputs] == [
        (choice["text"], choice["finish_reason"]) for choice in response["choices"]
    ]
    num_tokens = sum(len(choice.token_ids) for choice in output.outputs)
    assert num_tokens == response["usage"]["completion_tokens"]

    fields = {"max_tokens": 8} | fields
    choices = contrastive_server.post(CHAT_PATH, **fields).json()["choices"]
    expected_texts = [choice["message"]["content"] for choice in choices]
    assert get_texts(llm.chat(MESSAGES, SamplingParams(**fields))) == expected_texts


def test_more_prompts_than_the_queue_holds_are_returned_in_order(llm, oracle):
    prompts = [[500 + index] for index in range(9)]
    alphas = [index / 10 for index in range(9)]
    params = [
        SamplingParams(temperature=0, max_tokens=3, n=3, contrastive=ContrastiveParams(alpha=alpha))
        for alpha in alphas
    ]
    outputs = llm.generate(iter(prompts), params)
    for output, prompt, alpha in zip(outputs, prompts, alphas, strict=True):
        expected_ids = oracle.generate_token_ids(prompt, 3, alpha=alpha)
        assert (output.prompt_token_ids, output.finished) == (prompt, True)
        assert [choice.token_ids for choice in output.outputs] == [expected_ids] * 3


def test_a_flat_list_is_one_input_and_an_empty_list_gives_no_outputs(llm, oracle):
    assert get_texts(llm.generate([500, 600], GREEDY)) == [oracle.generate_text([500, 600], 4)]
    assert llm.generate([]) == llm.chat([]) == []
    [output] = llm.chat(MESSAGES, GREEDY)
    assert output.prompt_token_ids == oracle.encode_chat(MESSAGES)
    assert get_texts(llm.chat([MESSAGES] * 2, GREEDY)) == get_texts([output]) * 2


def test_logprobs_and_explanations_equal_the_oracles(llm, oracle):
    contrastive = ContrastiveParams(explain=2)
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=2, contrastive=contrastive)
    [output] = llm.generate(PROMPT, params)
    [choice] = output.outputs
    [token_id], [entry], [explanation] = choice.token_ids, choice.logprobs, choice.explain
    expected = oracle.compute_logprobs(output.prompt_token_ids)[-1]
    assert entry.logprob == pytest.approx(float(expected[token_id]), abs=1e-4)
    assert [top.token_id for top in entry.top_logprobs] == expected.topk(2).indices.tolist()
    assert explanation.candidates[0].token_id == token_id


def test_chat_returns_tool_calls(long_context_server):
    expert = long_context_server.llm.model.name
    tool = {"type": "function", "function": {"name": "clock"}}
    with LLM(expert=expert, amateur="none", kv_cache_tokens=1024, speculation="off") as llm:
        [output] = llm.chat(MESSAGES, SamplingParams(seed=0), tools=[tool], tool_choice=tool)
    [choice] = output.outputs
    assert [(call.name, call.arguments) for call in choice.tool_calls] == [("clock", "{}")]
    assert choice.finish_reason == "tool_calls"


@pytest.mark.parametrize("prompt", [[-1], [10**6], "a\ud83d", [5] * 200, []])
def test_an_invalid_prompt_has_the_servers_error_and_nothing_runs(
    llm, contrastive_server, monkeypatch, prompt
):
    expected = assert_error_response(contrastive_server.post(COMPLETIONS_PATH, prompt=prompt))
    monkeypatch.setattr(Engine, "step", None)  # any step raises
    with pytest.raises(RequestError) as raised:
        llm.generate(["valid", prompt], GREEDY)
    assert (str(raised.value), raised.value.param) == (expected["message"], expected["param"])
    assert "index 1" in raised.value.__notes__[0]


def test_an_invalid_grammar_is_reported_before_any_prompt_runs(llm, monkeypatch):
    monkeypatch.setattr(Engine, "step", None)  # any step raises
    with pytest.raises(RequestError, match="regex cannot be enforced") as raised:
        llm.generate(["a"] * 10, [GREEDY] * 9 + [SamplingParams(regex="(")])
    assert "index 9" in raised.value.__notes__[0]


def test_grammar_validation_does_not_change_the_outputs(llm):
    params = [SamplingParams(seed=0, n=2, regex=regex) for regex in (r"\d{3}", "[a-z]{4}")]
    expected = [text for item in params for text in get_texts(llm.generate("a", item))]
    assert get_texts(llm.generate(["a"] * 4, params * 2)) == expected * 2


def test_a_failure_during_generation_names_the_index(llm, monkeypatch):
    original_add_requests = Engine.add_requests

    def fail_one_prompt(engine, requests, matcher):
        if requests[0].prompt == (501,):
            raise MemoryError
        original_add_requests(engine, requests, matcher)

    monkeypatch.setattr(Engine, "add_requests", fail_one_prompt)
    with pytest.raises(EngineError) as raised:
        llm.generate([[500], [501]], GREEDY)
    assert "index 1" in raised.value.__notes__[0]


def test_an_engine_failure_is_logged_once_for_all_requests(llm_kwargs, monkeypatch, caplog):
    monkeypatch.setattr(Engine, "step", Mock(side_effect=MemoryError))
    with LLM(**llm_kwargs) as llm, pytest.raises(EngineError):
        llm.generate(["a"] * 5, GREEDY)
    assert sum("Abort" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    "prompt",
    [
        {"prompt_token_ids": [500, 600]},
        {"prompt_token_ids": np.array([500, 600])},
        (500, 600),
        np.array([500, 600]),
        [np.int64(500), np.int32(600)],
    ],
    ids=repr,
)
def test_token_ids_may_be_in_a_mapping_tuple_or_array(llm, prompt):
    outputs = llm.generate(prompt, GREEDY) + llm.generate([prompt] * 2, GREEDY)
    assert [output.prompt_token_ids for output in outputs] == [[500, 600]] * 3


def test_a_text_prompt_may_be_in_a_mapping(llm):
    assert [output.prompt for output in llm.generate({"prompt": PROMPT}, GREEDY)] == [PROMPT]


@pytest.mark.parametrize(
    "prompt", [{}, {"text": "a"}, {"prompt": "a", "seed": 1}, {"prompt_token_ids": "a"}, b"a"]
)
def test_other_mappings_and_bytes_are_rejected(llm, prompt):
    with pytest.raises(RequestError, match=r"^prompt"):
        llm.generate(prompt, GREEDY)


def test_sampling_params_accept_numpy_values():
    params = SamplingParams(seed=np.int64(3), stop_token_ids=np.array([5]), top_p=np.float32(0.5))
    assert params == SamplingParams(seed=3, stop_token_ids=[5], top_p=0.5)


def test_invalid_arguments_are_named(llm):
    params = SamplingParams()
    params.temperature = -1
    with pytest.raises(RequestError, match=r"^temperature"):
        llm.generate(PROMPT, params)
    with pytest.raises(RequestError, match="2 items for 1 prompts"):
        llm.generate(PROMPT, [GREEDY, GREEDY])
    with pytest.raises(RequestError, match=r"^tols"):
        llm.chat(MESSAGES, tols=[])
    with pytest.raises(RequestError, match=r"^echo"):
        llm.chat(MESSAGES, SamplingParams(echo=True))
    with pytest.raises(ValueError, match="temprature"):
        SamplingParams(temprature=1)
    with pytest.raises(ValueError, match="amateur_temperature"):
        ContrastiveParams(amateur_temperature=float("inf"))
    with pytest.raises(StartupError, match="exprt"):
        LLM(exprt="a")


def test_sampling_params_accept_tuples_and_integer_token_ids():
    expected = SamplingParams(stop=["a"], logit_bias={"5": 1})
    assert SamplingParams(stop=("a",), logit_bias={5: 1}, seed=None) == expected


def test_reprs_and_the_progress_bar(llm, llm_kwargs, capsys):
    params = SamplingParams(max_tokens=2, logprobs=0, contrastive=ContrastiveParams(alpha=0.2))
    expected = "SamplingParams(contrastive=ContrastiveParams(alpha=0.2), max_tokens=2, logprobs=0)"
    assert repr(params) == str(params) == expected
    assert f"amateur={str(llm_kwargs['amateur'])!r}" in repr(llm)
    [output] = llm.generate(PROMPT, params, use_tqdm=False)
    assert f"text={output.outputs[0].text!r}" in repr(output)
    assert capsys.readouterr().err == ""
    llm.generate(["a", "b"], GREEDY)
    assert re.search(r"2/2 .* 8 tokens", capsys.readouterr().err)


def test_generate_works_in_a_running_event_loop(llm, oracle):
    async def generate():
        return llm.generate(PROMPT, GREEDY)

    assert get_texts(asyncio.run(generate())) == [oracle.generate_text(PROMPT, 4)]


def test_ctrl_c_aborts_the_requests_and_leaves_the_llm_usable(llm, oracle, monkeypatch):
    original_step, steps, interrupted = Engine.step, [], threading.Event()

    def interrupt_first_step(engine):
        if not steps:
            _thread.interrupt_main()
            interrupted.wait(TIMEOUT_SECONDS)
        steps.append(original_step(engine))
        return steps[-1]

    monkeypatch.setattr(Engine, "step", interrupt_first_step)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 20, LONG_OUTPUT_PARAMS)
    interrupted.set()
    assert get_texts(llm.generate(PROMPT, GREEDY)) == [oracle.generate_text(PROMPT, 4)]
    assert len(steps) < LONG_OUTPUT_PARAMS.max_tokens


def test_ctrl_c_while_the_progress_bar_is_drawn_releases_its_lock(llm, monkeypatch):
    monkeypatch.setattr("tqdm.std.tqdm.display", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPT, GREEDY)
    with pytest.raises(RuntimeError, match="un-acquired"):
        TqdmDefaultWriteLock.th_lock.release()


def test_close_fails_a_running_call_and_releases_the_engine_and_threads(llm_kwargs, monkeypatch):
    original_step, engine_references = Engine.step, []

    def record_engine(engine):
        engine_references.append(weakref.ref(engine))
        return original_step(engine)

    monkeypatch.setattr(Engine, "step", record_engine)
    initial_threads = set(threading.enumerate())
    with ThreadPoolExecutor(1) as pool:
        with LLM(**llm_kwargs) as llm:
            call = pool.submit(llm.generate, ["a"] * 500, LONG_OUTPUT_PARAMS)
            wait_until(lambda: engine_references)
        with pytest.raises(EngineUnavailableError, match="closed"):
            call.result()
    assert engine_references[0]() is None
    assert set(threading.enumerate()) <= initial_threads
    with pytest.raises(EngineUnavailableError, match="closed"):
        llm.generate("a")


def test_an_unreferenced_llm_is_closed(llm_kwargs):
    initial_threads = set(threading.enumerate())
    LLM(**llm_kwargs).generate("a", GREEDY)
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)


def test_a_script_needs_no_main_guard_or_close_and_keeps_its_settings(llm_kwargs, oracle, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(PROCESS_STATE_SCRIPT)
    result = subprocess.run(
        [sys.executable, script, llm_kwargs["expert"], PROMPT],
        capture_output=True,
        text=True,
        timeout=5 * TIMEOUT_SECONDS,
    )
    expected_ids = oracle.generate_token_ids(oracle.tokenizer.encode(PROMPT), 4, amateur_weight=0)
    assert (result.returncode, result.stdout) == (0, f"{expected_ids}\n"), result.stderr
    assert "engine process" not in result.stderr


def test_a_grammar_request_runs_after_the_main_thread_has_returned(llm_kwargs):
    result = subprocess.run(
        [sys.executable, "-c", GRAMMAR_SCRIPT, llm_kwargs["expert"]],
        capture_output=True,
        text=True,
        timeout=5 * TIMEOUT_SECONDS,
    )
    assert (result.returncode, result.stdout) == (0, "ab\n" * 3), result.stderr


def test_the_examples_in_the_python_api_docs_run(long_context_server, capsys):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    source = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    source = re.sub(r'(expert|amateur)="[^"]+"', r"\1=MODEL", source)
    exec(source, {"MODEL": long_context_server.llm.model.name})
    assert capsys.readouterr().out
