"""One large request causes neither a delay nor a rejection of another client's request."""

from concurrent.futures import ThreadPoolExecutor

from counterpoint.engine.engine import Engine
from tests.api.harness import wait_until


def test_a_short_request_finishes_before_one_that_fills_the_batch_and_the_queue(
    expert_only_server, monkeypatch
):
    def get_texts(prompt, max_tokens):
        choices = expert_only_server.create_completion(prompt, max_tokens, ignore_eos=True).choices
        return [choice.text for choice in choices]

    prompts = ["a", "b", "c", "d"]  # --max-batch plus --max-queue
    expected_texts = [get_texts(prompt, 30)[0] for prompt in prompts]
    expected_short_texts = get_texts("e", 1)
    original_step, step_outputs = Engine.step, []

    def run_step(engine):
        if len(step_outputs) == 1:  # block the second step until the short request is queued
            wait_until(lambda: expert_only_server.get_metrics()["num_requests_waiting"] == 3)
        step_outputs.append(original_step(engine))
        return step_outputs[-1]

    monkeypatch.setattr(Engine, "step", run_step)
    with ThreadPoolExecutor(1) as pool:
        large_response = pool.submit(get_texts, prompts, 30)
        wait_until(lambda: step_outputs)
        assert get_texts("e", 1) == expected_short_texts
        assert large_response.result() == expected_texts
    finished_ids = [
        output.request_id
        for step in step_outputs
        for output in step.outputs
        if output.finish_reason
    ]
    assert finished_ids[0] == max(finished_ids)  # the short request has the highest id
