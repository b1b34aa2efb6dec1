"""Prompt files are validated, and partitioned so that no server receives a prompt twice."""

from itertools import chain

import pytest

from benchmarks.workloads import STORY, WORKLOADS, BenchmarkError, partition_prompts, read_prompts


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_default_runs_never_repeat_a_prompt_prefix(workload):
    sent_prompts = []
    for source in "held-out", "tuning":
        partitions = partition_prompts(
            read_prompts(source, workload), [1, 16], num_rounds=3, min_requests=2
        )
        for partition in partitions.values():
            sent_prompts += chain(partition.warmup, *partition.rounds)
    prefixes = {tuple(prompt.split()[:8]) for prompt in sent_prompts}
    # Each source supplies 2 warmup prompts, 3 rounds of 2 prompts and 3 rounds of 16.
    assert len(prefixes) == len(sent_prompts) == 2 * (2 + 6 + 48)


def test_round_size_is_a_multiple_of_the_client_count():
    partitions = partition_prompts(
        [str(n) for n in range(20)], [1, 2], num_rounds=2, min_requests=3
    )
    assert [len(prompts) for prompts in (*partitions[1].rounds, *partitions[2].rounds)] == [
        3,
        3,
        4,
        4,
    ]


def test_too_few_prompts_error_reports_required_and_available_counts():
    with pytest.raises(BenchmarkError, match="needs 9 distinct prompts and has 2"):
        partition_prompts(["a", "b"], [4], num_rounds=2, min_requests=1)


def test_empty_lines_and_duplicate_prompts_are_skipped(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "a", "id": 1}\n\n{"prompt": "b"}\n{"prompt": "a"}\n')
    assert read_prompts(str(path), STORY) == ["a", "b"]


@pytest.mark.parametrize("line", [b"{", b"[]", b'"a"', b"{}", b'{"prompt": 1}', b"\xff"])
def test_invalid_line_error_reports_the_line_number(tmp_path, line):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(b'{"prompt": "a"}\n\n' + line)
    with pytest.raises(BenchmarkError, match="line 3"):
        read_prompts(str(path), STORY)
