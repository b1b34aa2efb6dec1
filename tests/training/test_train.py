"""Tests for `counterpoint train`, on a tiny expert and a small corpus."""

import json
import random
import re
from itertools import islice

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from counterpoint.entrypoints.cli.main import main
from counterpoint.text.tokenizer import Tokenizer
from counterpoint.training.corpus import Corpus
from counterpoint.training.trainer import Trainer
from tests.api.harness import COMPLETIONS_PATH, Oracle, run_server, save_model
from tests.text.samples import SMOL, create_llama_tokenizer, get_hf_tokenizer
from tests.tiny import MAX_MODEL_LEN

SEQUENCE_LENGTH = 16
MODEL_SIZE_FLAGS = "--layers 1 --width 32 --heads 2"


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    input_directory = tmp_path_factory.mktemp("training")
    save_model(input_directory / "expert", create_llama_tokenizer(), "gpt2", seed=0)
    sentences = random.Random(0).choices(["the cat sat.", "a dog ran.", "one bird sang."], k=300)
    (input_directory / "text.txt").write_text(" ".join(sentences))
    return input_directory


@pytest.fixture
def run_training(input_directory):
    def run_training(
        output_directory, flags=MODEL_SIZE_FLAGS, input_path=input_directory / "text.txt"
    ):
        path_arguments = (
            str(input_path),
            f"--expert={input_directory / 'expert'}",
            f"--output={output_directory}",
        )
        training_flags = f"--cpu --steps 12 --check-every 4 --row-tokens {SEQUENCE_LENGTH} {flags}"
        return main(["train", *path_arguments, *training_flags.split()])

    return run_training


def interrupt_at_step(monkeypatch, interrupted_step):
    """Raise KeyboardInterrupt once, at `interrupted_step`. Return the list of started steps."""
    started_steps, run_step = [], Trainer._run_step

    def run_step_or_interrupt(self, step, batch):
        started_steps.append(step)
        if step == interrupted_step and started_steps.count(step) == 1:
            raise KeyboardInterrupt
        return run_step(self, step, batch)

    monkeypatch.setattr(Trainer, "_run_step", run_step_or_interrupt)
    return started_steps


def test_a_new_amateur_learns_and_is_served(input_directory, run_training, tmp_path, capsys):
    assert run_training(tmp_path, f"{MODEL_SIZE_FLAGS} --steps 40") == 0
    match = re.search(r"from (\S+) to (\S+),", capsys.readouterr().out)
    initial_perplexity, best_perplexity = map(float, match.groups())
    assert best_perplexity < initial_perplexity / 2

    expert, amateur = map(
        AutoModelForCausalLM.from_pretrained, (input_directory / "expert", tmp_path)
    )
    tokenizer = Tokenizer.load(str(tmp_path), {})
    corpus = Corpus.from_files([input_directory / "text.txt"], tokenizer, SEQUENCE_LENGTH, 0)
    sequences = torch.tensor(corpus.validation).long()
    logprobs = amateur(sequences).logits[:, :-1].log_softmax(-1).gather(2, sequences[:, 1:, None])
    assert (-logprobs.mean()).exp().item() == pytest.approx(best_perplexity, abs=0.06)

    prompt = tokenizer.encode("the cat sat. " * 3)
    expected = Oracle(tokenizer.pretrained, expert, amateur).generate_token_ids(
        prompt, 2 * SEQUENCE_LENGTH
    )
    flags = "--expert", input_directory / "expert", "--amateur", tmp_path, "--kv-cache-tokens", 512
    with run_server(*flags) as server:
        body = {
            "prompt": prompt,
            "max_tokens": 2 * SEQUENCE_LENGTH,
            "temperature": 0,
            "ignore_eos": True,
        }
        response = server.http.post(COMPLETIONS_PATH, json=body | {"logprobs": 0}).json()
    expected_token_texts = [tokenizer.vocabulary.get_token_text(token) for token in expected]
    assert response["choices"][0]["logprobs"]["tokens"] == expected_token_texts
    assert amateur.config.max_position_embeddings == MAX_MODEL_LEN


@pytest.mark.parametrize("fine_tuning", [False, True])  # fine-tuning GPT-2 also uses dropout
def test_a_resumed_run_equals_an_uninterrupted_run(
    input_directory, run_training, tmp_path, monkeypatch, fine_tuning
):
    flags = f"--from {input_directory / 'expert'}" if fine_tuning else MODEL_SIZE_FLAGS
    assert run_training(tmp_path / "uninterrupted", flags) == 0
    started_steps = interrupt_at_step(monkeypatch, 6)
    assert run_training(tmp_path / "resumed", flags) == 130
    assert run_training(tmp_path / "resumed", flags) == 0
    assert started_steps == [*range(7), *range(4, 12)]
    expected = load_file(tmp_path / "uninterrupted" / "model.safetensors")
    actual = load_file(tmp_path / "resumed" / "model.safetensors")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_the_weights_with_the_lowest_perplexity_are_saved(run_training, tmp_path, monkeypatch):
    perplexities, weight_snapshots = iter([100.0, 30.0, 20.0, 40.0]), []

    def get_next_perplexity(self):
        weight_snapshots.append(self._model.lm_head.weight.detach().clone())
        return next(perplexities)

    monkeypatch.setattr(Trainer, "_compute_validation_perplexity", get_next_perplexity)
    assert run_training(tmp_path) == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight.equal(weight_snapshots[2])


def test_replacing_a_run_or_model_requires_overwrite(run_training, tmp_path, monkeypatch, capsys):
    interrupt_at_step(monkeypatch, 6)
    assert run_training(tmp_path) == 130
    assert run_training(tmp_path, f"{MODEL_SIZE_FLAGS} --seed 1") == 1
    assert "unfinished run" in capsys.readouterr().err
    assert run_training(tmp_path) == 0

    weights = (tmp_path / "model.safetensors").read_bytes()
    assert run_training(tmp_path, f"{MODEL_SIZE_FLAGS} --seed 1") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "model.safetensors").read_bytes() == weights
    assert run_training(tmp_path, f"{MODEL_SIZE_FLAGS} --seed 1 --overwrite") == 0
    assert (tmp_path / "model.safetensors").read_bytes() != weights


@pytest.mark.parametrize(
    ("flags", "content", "expected_message"),
    [
        ("", '{"text": "a"}\n{"body": "b"}', 'line 2: expected a string in "text"'),
        ("", '{"text": "a"}', "add more text"),
        ("--width 30", "", "multiple of twice --heads"),
        ("--from any --layers 2", "", "--layers sets the size of a new model"),
        ("--learning-rate nan", "", "--learning-rate"),
        (
            f"{MODEL_SIZE_FLAGS} --learning-rate 1e9",
            json.dumps({"text": "a cat sat. " * 99}),
            "diverged",
        ),
    ],
)
def test_invalid_input_is_rejected(
    run_training, tmp_path, capsys, flags, content, expected_message
):
    (tmp_path / "data.jsonl").write_text(content)
    assert run_training(tmp_path / "model", flags, tmp_path / "data.jsonl") == 1
    assert expected_message in capsys.readouterr().err


def test_an_epoch_contains_each_training_sequence_once(input_directory):
    corpus = Corpus.from_files(
        [input_directory / "text.txt"], Tokenizer(create_llama_tokenizer()), SEQUENCE_LENGTH, seed=0
    )
    num_sequences = len(corpus.training)
    sequences = torch.cat(
        list(islice(corpus.iterate_batches(7, start_step=0), num_sequences))
    ).tolist()
    assert (
        sorted(sequences[:num_sequences])
        == sorted(sequences[-num_sequences:])
        == sorted(corpus.training.tolist())
    )
    assert sequences[:num_sequences] != sequences[-num_sequences:]
    assert next(corpus.iterate_batches(7, start_step=num_sequences - 1)).tolist() == sequences[-7:]


def test_messages_are_rendered_with_the_expert_chat_template(tmp_path):
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    (tmp_path / "chats.jsonl").write_text(2 * (json.dumps({"messages": messages}) + "\n"))
    token_ids = get_hf_tokenizer(SMOL).apply_chat_template(messages)["input_ids"]
    corpus = Corpus.from_files(
        [tmp_path / "chats.jsonl"], Tokenizer.load(SMOL, {}), len(token_ids), seed=0
    )
    assert corpus.training.tolist() == corpus.validation.tolist() == [token_ids]


def negate_stored_weight(path):
    content = path.read_bytes()
    weight = torch.load(path)["weights"]["lm_head.weight"]
    path.write_bytes(content.replace(weight.numpy().tobytes(), (-weight).numpy().tobytes()))


@pytest.mark.parametrize(
    "corrupt_file",
    [
        pytest.param(lambda path: path.write_bytes(b""), id="empty"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:9000]), id="truncated"),
        pytest.param(negate_stored_weight, id="bad-checksum"),
        pytest.param(lambda path: torch.save({"epoch": 3}, path), id="other-program"),
    ],
)
def test_a_corrupt_state_file_is_reported_by_path_and_can_be_overwritten(
    run_training, tmp_path, monkeypatch, capsys, corrupt_file
):
    started_steps = interrupt_at_step(monkeypatch, 4)
    assert run_training(tmp_path) == 130
    state_path = tmp_path / "training-state.pt"
    corrupt_file(state_path)
    corrupt_content = state_path.read_bytes()

    assert run_training(tmp_path) == 1
    assert f"Cannot resume from {state_path}" in capsys.readouterr().err
    assert state_path.read_bytes() == corrupt_content

    assert run_training(tmp_path, f"{MODEL_SIZE_FLAGS} --overwrite") == 0
    assert started_steps == [*range(5), *range(12)]
