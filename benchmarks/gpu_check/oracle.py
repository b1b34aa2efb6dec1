"""Verification of a response against plain transformers, by teacher forcing.

Rounding can change which token is selected, so tokens are not compared for equality. A token's
selection error is the smallest change in the logits for which the documented decoding rules could
have selected it.
"""

import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import llguidance
import llguidance.hf
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from benchmarks.gpu_check.client import Json, StreamedRequest
from benchmarks.gpu_check.tokenizer import EOS_TOKEN_ID
from benchmarks.gpu_check.weights import ModelPair, compute_logits

CANDIDATE_COUNT = 512  # a selected token is ranked against this many of the expert's top tokens
# The llguidance options that the server uses, in `counterpoint.text.json_grammar`.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@dataclass
class Errors:
    """Absolute errors in logit units, with one entry for each token or reported value."""

    selection: list[float] = field(default_factory=list)
    logprob: list[float] = field(default_factory=list)


class Reference(NamedTuple):
    """The oracle's values at each generated position. Tensors are [position, vocabulary]."""

    raw_logprobs: Tensor
    adjusted_logprobs: Tensor  # after penalties, logit_bias and masks
    term_logprobs: list[Tensor]  # one per term with a nonzero weight; the amateur term is first
    scores: Tensor  # before the plausibility constraint
    plausibility_margins: Tensor  # negative for implausible tokens
    weight_norm: float  # the factor by which the scores amplify independent logit errors


@dataclass
class Oracle:
    """Recomputes a response's logits with transformers, and measures the response's errors."""

    models: ModelPair
    tokenizer: PreTrainedTokenizerFast

    def encode_text(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def compute_logits(self, role: str, prompt: list[int], output: list[int]) -> Tensor:
        """Return the logits that predict each token of `output`."""
        model = self.models[role]
        token_ids = torch.tensor([prompt + output[:-1]], device=model.device)
        return compute_logits(model, token_ids, len(output))[0]

    def verify_response(self, body: Json, response: Json) -> Errors:
        """Return the numerical errors. Raise RuntimeError if the response is inconsistent."""
        prompt, errors = self._get_prompt(body), Errors()
        choices, usage = response["choices"], response["usage"]
        _require_equal("usage.prompt_tokens", usage["prompt_tokens"], len(prompt))
        _require_equal("The choice count", len(choices), body.get("n", 1))
        if body.get("echo"):
            logprobs = self.compute_logits("expert", prompt[:1], prompt[1:]).log_softmax(-1)
            errors.logprob += self._compare_logprobs(choices[0], logprobs, prompt[1:], offset=1)
            return errors

        outputs = [self._get_output(body, choice) for choice in choices]
        _require_equal(
            "usage.completion_tokens", usage["completion_tokens"], sum(map(len, outputs))
        )
        for choice, output in zip(choices, outputs, strict=True):
            reference = self._compute_reference(body, prompt, output)
            errors.selection += compute_selection_errors(body, reference, output)
            if "logprobs" in body:
                errors.logprob += self._compare_logprobs(choice, reference.raw_logprobs, output)
            if (body["contrastive"] or {}).get("explain"):
                self._compare_explanations(choice["explain"], reference, errors)
        return errors

    def verify_stream(self, stream: StreamedRequest) -> list[float]:
        """Return the selection errors of a stream with one choice."""
        output = self.encode_text(stream.get_text())
        _require_equal("usage.completion_tokens", stream.count_tokens(), len(output))
        reference = self._compute_reference(stream.body, stream.body["prompt"], output)
        return compute_selection_errors(stream.body, reference, output)

    @cached_property
    def _grammar_tokenizer(self) -> llguidance.LLTokenizer:
        return llguidance.hf.from_tokenizer(self.tokenizer)

    def _get_prompt(self, body: Json) -> list[int]:
        if "messages" not in body:
            return list(body["prompt"])
        text = self.tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, tokenize=False
        )
        return self.encode_text(str(text))

    def _get_output(self, body: Json, choice: Json) -> list[int]:
        text = choice["message"]["content"] if "messages" in body else choice["text"]
        output = self.encode_text(text)
        if choice["finish_reason"] == "stop":
            return [*output, EOS_TOKEN_ID]
        _require_equal(f"The token count of {text!r}", len(output), body["max_tokens"])
        return output

    def _compute_reference(self, body: Json, prompt: list[int], output: list[int]) -> Reference:
        contrast = body["contrastive"] or {"alpha": 0, "amateur_weight": 0}
        raw_logits = self.compute_logits("expert", prompt, output)
        adjusted_logprobs = apply_penalties(
            body, raw_logits, prompt, output
        ) - raw_logits.logsumexp(-1, keepdim=True)
        if "response_format" in body:
            self._apply_grammar(
                body["response_format"]["json_schema"]["schema"], adjusted_logprobs, output
            )

        amateur_term = {
            "model": "amateur",
            "weight": -contrast["amateur_weight"],
            "prompt": prompt[-1:] if contrast.get("amateur_context") == "last_token" else prompt,
            "temperature": contrast.get("amateur_temperature", 1),
        }
        weights = [contrast.get("base_weight", 1)]
        scores, term_logprobs = weights[0] * adjusted_logprobs, []
        for term in amateur_term, *contrast.get("terms", []):
            if term["weight"]:
                temperature = term.get("temperature", 1)
                logits = self.compute_logits(term["model"], term.get("prompt", prompt), output)
                term_logprobs.append((logits / temperature).log_softmax(-1))
                scores += term["weight"] * term_logprobs[-1]
                weights.append(term["weight"] / temperature)
        threshold = adjusted_logprobs.amax(-1, keepdim=True) + math.log(
            max(contrast["alpha"], 1e-30)
        )
        return Reference(
            raw_logits.log_softmax(-1),
            adjusted_logprobs,
            term_logprobs,
            scores,
            adjusted_logprobs - threshold,
            math.hypot(*weights),
        )

    def _apply_grammar(self, schema: Json, logprobs: Tensor, output: list[int]) -> None:
        grammar = "start: %json " + json.dumps(schema | {"x-guidance": JSON_OPTIONS})
        matcher = llguidance.LLMatcher(self._grammar_tokenizer, grammar, log_level=0)
        for row, token_id in zip(logprobs, output, strict=True):
            token_mask = torch.frombuffer(
                bytearray(matcher.compute_logit_bias()), dtype=torch.uint8
            )
            row.masked_fill_(token_mask.to(row.device) == 0, -math.inf)
            if not matcher.consume_token(token_id):
                raise RuntimeError(f"The output violates the schema: {matcher.get_error()}")

    def _compare_logprobs(
        self, choice: Json, expected: Tensor, token_ids: list[int], offset: int = 0
    ) -> list[float]:
        served_logprobs = choice["logprobs"]
        errors = []
        for row, token_id, logprob, alternatives in zip(
            expected.cpu(),
            token_ids,
            served_logprobs["token_logprobs"][offset:],
            served_logprobs["top_logprobs"][offset:],
            strict=True,
        ):
            errors.append(abs(row[token_id].item() - logprob))
            # The most probable token is always among the alternatives.
            errors.append(abs(row.max().item() - max(alternatives.values())))
            for text, value in alternatives.items():
                [alternative_id] = self.encode_text(text)
                errors.append(abs(row[alternative_id].item() - value))
        return errors

    def _compare_explanations(
        self, entries: list[Json], reference: Reference, errors: Errors
    ) -> None:
        _require_equal("The length of explain", len(entries), len(reference.scores))
        for position, entry in enumerate(entries):
            # The server reports `entry["plausible"]` plausible tokens. In descending order, that
            # many margins must be non-negative, and the next one must be negative.
            margins = reference.plausibility_margins[position].topk(entry["plausible"] + 1).values
            errors.selection.append(max(0, -margins[-2].item(), margins[-1].item()))
            for candidate in entry["candidates"]:
                [token_id] = self.encode_text(candidate["token"])
                for key, expected, scale in (
                    ("expert", reference.adjusted_logprobs, 1),
                    ("amateur", reference.term_logprobs[0], 1),
                    ("score", reference.scores, reference.weight_norm),
                ):
                    difference = expected[position, token_id].item() - candidate[key]
                    errors.logprob.append(abs(difference) / scale)


def apply_penalties(body: Json, logits: Tensor, prompt: list[int], output: list[int]) -> Tensor:
    """Return `logits` after the penalties, `logit_bias` and `min_tokens` of `body`."""
    output_counts = torch.zeros_like(logits)
    for position, token_id in enumerate(output):
        output_counts[position + 1 :, token_id] += 1
    is_seen = output_counts > 0
    is_seen[:, prompt] = True
    penalty = body.get("repetition_penalty", 1)
    logits = torch.where(
        is_seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits
    )
    logits -= body.get("frequency_penalty", 0) * output_counts
    logits -= body.get("presence_penalty", 0) * (output_counts > 0)
    for key, bias in body.get("logit_bias", {}).items():
        logits[:, int(key)] += bias
    logits[: body.get("min_tokens", 0), EOS_TOKEN_ID] = -math.inf
    return logits


def compute_selection_errors(body: Json, reference: Reference, output: list[int]) -> list[float]:
    """Return, for each token, the smallest tolerance at which it passes alpha, top-k and top-p."""
    temperature = body["temperature"] or 1
    # A beam's token is among the best `num_beams` continuations of its prefix.
    top_k = body.get("top_k", math.inf) if body["temperature"] else body.get("num_beams", 1)
    top_p = body.get("top_p", 1)

    all_margins, all_scores = reference.plausibility_margins, reference.scores
    served_ids = torch.tensor(output, device=all_scores.device)[:, None]
    served_margins = all_margins.gather(1, served_ids)[:, 0]
    margins, candidate_ids = all_margins.topk(CANDIDATE_COUNT)
    score_differences = all_scores.gather(1, candidate_ids) - all_scores.gather(1, served_ids)
    score_differences = score_differences.double()

    # Tensors below are [tolerance, position, candidate]. The tolerances are 0, then a geometric
    # sequence from 0.001 to 100.
    tolerances = torch.cat([torch.zeros(1), torch.logspace(-3, 2, 150)])
    tolerances = tolerances.to(margins.device)[:, None, None]
    score_tolerances = tolerances * reference.weight_norm
    is_ranked_higher = (margins > tolerances) & (score_differences > score_tolerances)
    is_other_plausible = (margins >= -tolerances) & ~is_ranked_higher
    is_selectable = (served_margins >= -tolerances[:, 0]) & (is_ranked_higher.sum(-1) < top_k)
    if top_p < 1:
        higher_ranked_mass = (
            ((score_differences - score_tolerances) / temperature).exp().where(is_ranked_higher, 0)
        )
        other_mass = (score_differences / temperature).exp().where(is_other_plausible, 0)
        is_selectable &= higher_ranked_mass.sum(-1) <= top_p * (
            higher_ranked_mass + other_mass
        ).sum(-1)
    return tolerances[:, 0].where(is_selectable, tolerances.max()).amin(0).tolist()


def _require_equal(name: str, actual: int, expected: int) -> None:
    if actual != expected:
        raise RuntimeError(f"{name} is {actual}, expected {expected}.")
