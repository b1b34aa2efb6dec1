"""Times OpenVINO GenAI in the baselines' virtual environment.

Reads one JSON request per line on stdin, and writes that round's metrics as one JSON line.
"""

import json
import sys
from time import perf_counter
from typing import Any

import openvino_genai as genai


def load_pipeline(
    model_directory: str,
    draft_directory: str | None,
    use_paged_attention: bool,
    properties: dict[str, Any],
) -> genai.LLMPipeline:
    if draft_directory:
        properties["draft_model"] = genai.draft_model(draft_directory, "CPU")
    if use_paged_attention:
        scheduler_config = genai.SchedulerConfig()
        scheduler_config.enable_prefix_caching = True  # for the chat template's system message
        scheduler_config.cache_size = 1  # GB; a dynamically sized cache is copied when it grows
        properties["scheduler_config"] = scheduler_config
    else:
        properties["ATTENTION_BACKEND"] = "SDPA"
    return genai.LLMPipeline(model_directory, "CPU", **properties)


def run_round(
    pipeline: genai.LLMPipeline,
    prompts: list[str],
    chat: bool,
    batch_size: int,
    generation_config: dict[str, Any],
) -> dict[str, float]:
    tokenizer = pipeline.get_tokenizer()
    if chat:
        conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = [
            tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            for messages in conversations
        ]
    config = genai.GenerationConfig(ignore_eos=True, apply_chat_template=False, **generation_config)
    batches = [prompts[start : start + batch_size] for start in range(0, len(prompts), batch_size)]
    start_time = perf_counter()
    # Generate token ids, not text, so that they can be counted: with a draft model, the pipeline's
    # own metrics undercount the tokens of a batch.
    outputs = [pipeline.generate(tokenizer.encode(batch), config).tokens for batch in batches]
    for batch in outputs:
        tokenizer.decode(batch)
    return {
        "seconds": perf_counter() - start_time,
        "num_output_tokens": sum(len(token_ids) for batch in outputs for token_ids in batch),
        "num_prompt_tokens": sum(tokenizer.encode(prompt).input_ids.size for prompt in prompts),
    }


if __name__ == "__main__":
    pipeline = load_pipeline(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        print(json.dumps(run_round(pipeline, **json.loads(line))), flush=True)
