"""On the real model pairs, `--weights int8` selects nearly the same tokens as float32."""

import gc

import pytest
from transformers import AutoTokenizer

from benchmarks.workloads import NEW_TOKENS, WORKLOADS, read_prompts
from counterpoint.engine.build import load_engine
from counterpoint.engine.config import EngineConfig, ModelSource
from counterpoint.engine.protocol import AMATEUR, EXPERT
from tests.engine.engine_helpers import create_contrastive_request, run_to_completion

NUM_PROMPTS = 16


def load_workload_engine(workload, tokenizer, **settings):
    names = {EXPERT: workload.expert, AMATEUR: workload.amateur}
    sources = {role: ModelSource(name, device="cpu") for role, name in names.items()}
    gc.collect()  # the previous engine holds gigabytes of memory
    return load_engine(
        EngineConfig(sources, len(tokenizer), speculation="off", kv_cache_tokens=2560, **settings)
    )


def encode_prompt(workload, tokenizer, prompt):
    if not workload.chat:
        return tokenizer.encode(prompt)
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.mark.large
@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_int8_matches_at_least_96_percent_of_teacher_forced_tokens(workload):
    tokenizer = AutoTokenizer.from_pretrained(workload.expert)
    prompts = [
        encode_prompt(workload, tokenizer, prompt)
        for prompt in read_prompts("held-out", workload)[:NUM_PROMPTS]
    ]

    def generate_token_ids(engine, prompts, max_tokens):
        requests = [
            create_contrastive_request(
                i, prompt, max_tokens, workload.amateur_weight, {"ignore_eos": False}
            )
            for i, prompt in enumerate(prompts)
        ]
        return [result.token_ids for result in run_to_completion(engine, requests)]

    reference_outputs = generate_token_ids(
        load_workload_engine(workload, tokenizer), prompts, NEW_TOKENS
    )
    # With block_size=1, the prefix cache leaves only one row to compute for each position.
    int8_engine = load_workload_engine(workload, tokenizer, weights="int8", block_size=1)
    matches = []
    for position in range(NEW_TOKENS):
        unfinished_sequences = [
            (prompt, output_ids)
            for prompt, output_ids in zip(prompts, reference_outputs, strict=True)
            if position < len(output_ids)
        ]
        sampled_ids = generate_token_ids(
            int8_engine,
            [prompt + output_ids[:position] for prompt, output_ids in unfinished_sequences],
            1,
        )
        matches += [
            token_id == output_ids[position]
            for [token_id], (_, output_ids) in zip(sampled_ids, unfinished_sequences, strict=True)
        ]

    print(f"{workload.name}: int8 matched {sum(matches)} of {len(matches)} tokens")
    assert len(matches) > 900
    assert sum(matches) >= 0.96 * len(matches)
