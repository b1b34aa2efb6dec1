"""A reference implementation of contrastive decoding, on transformers models with no KV cache."""

import math

import torch


def compute_next_logits(model, token_ids):
    return model(torch.tensor([token_ids]), use_cache=False).logits[0, -1].double()


def compute_scores(models, request, output_ids, vocab_size, eos_token_ids=frozenset()):
    """Return each token's contrastive score, including penalties, or -inf if it is implausible."""
    config = request.sampling
    raw_logits = compute_next_logits(models["expert"], [*request.prompt, *output_ids])
    logits = raw_logits.clone()
    for token_id in {*request.prompt, *output_ids}:
        if logits[token_id] > 0:
            logits[token_id] /= config.repetition_penalty
        else:
            logits[token_id] *= config.repetition_penalty
    for token_id in set(output_ids):
        count = output_ids.count(token_id)
        logits[token_id] -= config.presence_penalty + count * config.frequency_penalty
    for token_id, bias in config.logit_bias:
        logits[token_id] += bias
    if len(output_ids) < request.min_tokens:
        logits[list(eos_token_ids | request.stop_token_ids)] = -math.inf
    expert_logprobs = (logits - raw_logits.logsumexp(0))[:vocab_size]

    scores = config.base_weight * expert_logprobs
    for term in request.terms:
        term_logits = compute_next_logits(models[term.model], [*term.prompt, *output_ids])
        scores += term.weight * (term_logits / term.temperature).log_softmax(0)[:vocab_size]
    expert_probs = expert_logprobs.exp()
    return scores.masked_fill(expert_probs < config.alpha * expert_probs.max(), -math.inf)


def compute_sampling_probs(scores, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """Return the nonzero sampling probabilities by token id, in descending order."""
    probs = (scores / temperature).softmax(0).tolist()
    ranked_ids = sorted(range(len(probs)), key=lambda token_id: -probs[token_id])[: top_k or None]
    top_k_mass = sum(probs[token_id] for token_id in ranked_ids)
    min_prob = min_p * probs[ranked_ids[0]]
    kept_probs, cumulative_prob = {}, 0.0
    for token_id in ranked_ids:
        prob = probs[token_id]
        if cumulative_prob < top_p * top_k_mass and prob > 0 and prob >= min_prob:
            kept_probs[token_id] = prob
        cumulative_prob += prob
    kept_mass = sum(kept_probs.values())
    return {token_id: prob / kept_mass for token_id, prob in kept_probs.items()}


def generate_greedy(models, request, vocab_size, eos_token_ids=frozenset()):
    stop_token_ids = request.stop_token_ids | (frozenset() if request.ignore_eos else eos_token_ids)
    output_ids = []
    while len(output_ids) < request.max_tokens:
        scores = compute_scores(models, request, output_ids, vocab_size, eos_token_ids)
        output_ids.append(int(scores.argmax()))
        if output_ids[-1] in stop_token_ids:
            break
    return output_ids
