"""Triton kernels that penalize, score and sample, with one program for each row of logits.

They compute what `sampling/` defines, without sorting the vocabulary. Each row's parameters are in
two tables, `int_params` and `float_params`, whose last `num_terms` columns describe the terms:
`int_params` has the address of each term's logits (0 for none), and `float_params` has its weight.
`token_ids` and `lengths` are the tensors of `TokenHistory`.

A candidate's distance is `(best score - its score) / temperature`. Top-k, top-p and min-p each keep
the candidates up to some distance. `max_bits` is such a limit, as the bit pattern of a float32.
"""

import triton
import triton.language as tl

from counterpoint.runner.gpu.history_kernels import load_lengths
from counterpoint.sampling import config, penalties, sampler

SLOT, DRAFT_OFFSET, RNG_KEY, TOP_K, NUM_INT_PARAMS = map(tl.constexpr, range(5))
(
    LOG_ALPHA, BASE_WEIGHT, TEMPERATURE, TOP_P, LOG_MIN_P,
    REPETITION_PENALTY, PRESENCE_PENALTY, FREQUENCY_PENALTY, NUM_FLOAT_PARAMS,
) = map(tl.constexpr, range(9))  # fmt: skip

FAILED_TOKEN_ID = tl.constexpr(sampler.FAILED_TOKEN_ID)
GREEDY_TEMPERATURE_EPS = tl.constexpr(config.GREEDY_TEMPERATURE_EPS)
MAX_LOGIT = tl.constexpr(penalties.MAX_LOGIT)
INF = tl.constexpr(float("inf"))
INF_BITS = tl.constexpr(0x7F800000)
# A draft considers only tokens with at least 1% of the draft model's top probability.
MIN_DRAFT_LOG_ALPHA = tl.constexpr(-4.6)  # log(0.01)


@triton.jit(do_not_specialize=["num_terms", "history_stride"])
def apply_penalties(
    logits, token_counts, int_params, float_params, num_terms, token_ids, history_stride, lengths,
    STRIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Penalize the tokens in each row's history. `token_counts` must be `zeros_like(logits)`."""
    row = tl.program_id(0).to(tl.int64)
    int_params += row * (NUM_INT_PARAMS + num_terms)
    float_params += row * (NUM_FLOAT_PARAMS + num_terms)
    repetition_penalty = tl.load(float_params + REPETITION_PENALTY)
    presence_penalty = tl.load(float_params + PRESENCE_PENALTY)
    frequency_penalty = tl.load(float_params + FREQUENCY_PENALTY)
    if (repetition_penalty == 1) & (presence_penalty == 0) & (frequency_penalty == 0):
        return
    slot = tl.load(int_params + SLOT)
    num_tokens, num_prompt_tokens, _ = load_lengths(lengths, slot)
    first_index = tl.where(repetition_penalty == 1, num_prompt_tokens, 0)
    end = num_tokens + tl.load(int_params + DRAFT_OFFSET)
    history, counts = token_ids + slot * history_stride, token_counts + row * STRIDE

    # Bit 0 marks a prompt token, and the higher bits count occurrences in the output.
    for start in range(first_index, end, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        tokens = tl.load(history + indices, indices < end, 0)
        is_output = (indices >= num_prompt_tokens) & (indices < end)
        tl.atomic_or(counts + tokens, 1, indices < num_prompt_tokens, sem="relaxed")
        tl.atomic_add(counts + tokens, 2, is_output, sem="relaxed")
    tl.debug_barrier()
    for start in range(first_index, end, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        tokens = tl.load(history + indices, indices < end, 0)
        # Exactly one occurrence of each token receives its count, and applies the penalties.
        count = tl.atomic_xchg(counts + tokens, 0, indices < end, sem="relaxed")
        is_first = (indices < end) & (count != 0)
        x = tl.load(logits + row * STRIDE + tokens, is_first, 0.0)
        scaled = tl.where(x > 0, x / repetition_penalty, x * repetition_penalty)
        scaled = tl.clamp(scaled, -MAX_LOGIT, MAX_LOGIT, tl.PropagateNan.ALL)
        x = tl.where(repetition_penalty == 1, x, scaled)
        x -= tl.where(count > 1, presence_penalty + (count >> 1) * frequency_penalty, 0.0)
        tl.store(logits + row * STRIDE + tokens, x, is_first)


@triton.jit
def _replace_nan(x):
    """Map NaN, which `tl.max` would skip, to +inf, so that the row samples FAILED_TOKEN_ID."""
    return tl.where(x == x, x, INF)


@triton.jit
def _find_max(values, count, BLOCK: tl.constexpr):
    maxima = tl.full([BLOCK], -INF, tl.float32)
    for start in range(0, count, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        maxima = tl.maximum(maxima, _replace_nan(tl.load(values + indices, indices < count, -INF)))
    return tl.max(maxima, 0)


@triton.jit
def _score_plausible_tokens(
    logits, threshold, int_params, float_params, num_terms, candidate_ids, scores,
    VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Store the plausible tokens and their scores, in token order, and return their count."""
    base_weight, count = tl.load(float_params + BASE_WEIGHT), 0
    for start in range(0, VOCAB_SIZE, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        x = tl.load(logits + tokens, tokens < VOCAB_SIZE, -INF)
        is_plausible = (x >= threshold) & (x > -INF)
        block_count = tl.sum(is_plausible.to(tl.int32), 0)
        if block_count > 0:
            block_scores = base_weight * x
            for term in range(num_terms):
                address = tl.load(int_params + NUM_INT_PARAMS + term)
                if address != 0:
                    term_logits = address.to(tl.pointer_type(tl.float32)) + tokens
                    weight = tl.load(float_params + NUM_FLOAT_PARAMS + term)
                    block_scores += weight * tl.load(term_logits, is_plausible, 0.0)
            indices = count + tl.cumsum(is_plausible.to(tl.int32), 0) - 1
            tl.store(candidate_ids + indices, tokens, is_plausible)
            tl.store(scores + indices, _replace_nan(block_scores), is_plausible)
            count += block_count
    return count


@triton.jit
def _find_argmax(values, count, BLOCK: tl.constexpr):
    """Return the maximum and its first index."""
    max_value, max_index = -INF, 0
    for start in range(0, count, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        block = tl.load(values + indices, indices < count, -INF)
        block_max, index = tl.max(block, 0, return_indices=True)
        max_index = tl.where(block_max > max_value, start + index, max_index)
        max_value = tl.maximum(max_value, block_max)
    return max_value, max_index


@triton.jit
def _bitcast_to_int(distance):
    """Return the bit pattern as an int32. For non-negative floats, this preserves the order."""
    return distance.to(tl.int32, bitcast=True)


@triton.jit
def _sum_within_distance(distances, num_candidates, max_bits, BLOCK: tl.constexpr):
    """Return the count and unnormalized probability of the candidates within `max_bits`."""
    counts, probabilities = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, num_candidates, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        distance = tl.load(distances + indices, indices < num_candidates, INF)
        is_within = (indices < num_candidates) & (_bitcast_to_int(distance) <= max_bits)
        counts += is_within.to(tl.int32)
        probabilities += tl.where(is_within, tl.exp(-distance), 0.0)
    return tl.sum(counts, 0), tl.sum(probabilities, 0)


@triton.jit
def _find_top_k_bits(distances, num_candidates, top_k, BLOCK: tl.constexpr):
    """Bisect for a distance that admits `top_k` candidates, and any ties with the last."""
    low, high = 0, tl.full([], INF_BITS, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        num_within, _ = _sum_within_distance(distances, num_candidates, middle, BLOCK)
        high = tl.where(num_within >= top_k, middle, high)
        low = tl.where(num_within < top_k, middle + 1, tl.where(num_within == top_k, middle, low))
    return high


@triton.jit
def _compute_gumbel_noise(tokens, position, rng_key):
    """Return the same noise as `sampling.sampler.add_gumbel_noise`, from the same hash."""
    bits = (tokens.to(tl.uint64) + (position.to(tl.uint64) << 32)) * 0x9E3779B97F4A7C15
    bits += rng_key.to(tl.uint64, bitcast=True)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    uniform = ((bits >> 16).to(tl.float32) + 0.5) * (2.0**-48 * (1 - 2.0**-23))
    # `exponential` is -log1p(-uniform): the division cancels the rounding error of `complement`.
    complement = 1 - uniform
    exponential = -tl.log(complement) * (uniform / (1 - complement))
    return -tl.log(tl.where(complement == 1, uniform, exponential))


@triton.jit
def _sample_within_distance(
    distances, candidate_ids, num_candidates, max_bits, position, rng_key, BLOCK: tl.constexpr
):
    """Return the index of the Gumbel-max sample among the candidates within `max_bits`."""
    maxima, argmaxima = tl.full([BLOCK], -INF, tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, num_candidates, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        distance = tl.load(distances + indices, indices < num_candidates, INF)
        tokens = tl.load(candidate_ids + indices, indices < num_candidates, 0)
        perturbed = _compute_gumbel_noise(tokens, position, rng_key) - distance
        is_better = (_bitcast_to_int(distance) <= max_bits) & (perturbed > maxima)
        maxima = tl.where(is_better, perturbed, maxima)
        argmaxima = tl.where(is_better, indices, argmaxima)
    return tl.min(tl.where(maxima == tl.max(maxima, 0), argmaxima, num_candidates), 0)


@triton.jit
def _sample_candidate(
    scores,
    candidate_ids,
    num_candidates,
    best_score,
    position,
    int_params,
    float_params,
    BLOCK: tl.constexpr,
):
    """Apply temperature, top-k, top-p and min-p, and return the sampled candidate's index."""
    # The distances overwrite the scores.
    distances, temperature = scores, tl.load(float_params + TEMPERATURE)
    for start in range(0, num_candidates, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        block = tl.load(scores + indices, indices < num_candidates, 0.0)
        tl.store(
            distances + indices,
            tl.abs((best_score - block) / temperature),
            indices < num_candidates,
        )
    tl.debug_barrier()

    top_k, top_p = tl.load(int_params + TOP_K), tl.load(float_params + TOP_P)
    max_bits = tl.full([], INF_BITS, tl.int32)
    if (top_k > 0) & (top_k < num_candidates):
        max_bits = _find_top_k_bits(distances, num_candidates, top_k, BLOCK)
    total_probability = 0.0
    if top_p < 1:
        _, total_probability = _sum_within_distance(distances, num_candidates, max_bits, BLOCK)
    max_bits = tl.minimum(max_bits, _bitcast_to_int(tl.abs(tl.load(float_params + LOG_MIN_P))))

    # Top-p by rejection sampling: accept the sample if the more likely candidates sum to less than
    # top_p. Otherwise exclude it and all less likely candidates, and resample with the same noise.
    rng_key = tl.load(int_params + RNG_KEY)
    index, is_rejected = 0, 1
    while is_rejected != 0:
        index = _sample_within_distance(
            distances, candidate_ids, num_candidates, max_bits, position, rng_key, BLOCK
        )
        is_rejected = 0
        if top_p < 1:
            max_bits = _bitcast_to_int(tl.load(distances + index)) - 1
            _, probability = _sum_within_distance(distances, num_candidates, max_bits, BLOCK)
            is_rejected = ((max_bits >= 0) & (probability >= top_p * total_probability)).to(
                tl.int32
            )
    return index


@triton.jit(do_not_specialize=["num_terms", "history_stride"])
def sample_tokens(
    logits, candidate_ids, scores, results, int_params, float_params, num_terms,
    token_ids, history_stride, lengths,
    STRIDE: tl.constexpr, VOCAB_SIZE: tl.constexpr, IS_DRAFT: tl.constexpr,
    SCAN_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Sample one token for each row. `candidate_ids` and `scores` are scratch space.

    `results` is [3, rows]: the token ids, the plausible token counts, and `is_override`, which is 1
    if the best score is not that of the expert's top-1 token. With IS_DRAFT, the token is stored in
    the request's history instead.
    """
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    candidate_ids += row * VOCAB_SIZE
    scores += row * VOCAB_SIZE
    int_params += row * (NUM_INT_PARAMS + num_terms)
    float_params += row * (NUM_FLOAT_PARAMS + num_terms)
    slot, draft_offset = tl.load(int_params + SLOT), tl.load(int_params + DRAFT_OFFSET)
    num_tokens, num_prompt_tokens, _ = load_lengths(lengths, slot)
    is_greedy = tl.load(float_params + TEMPERATURE) < GREEDY_TEMPERATURE_EPS

    log_alpha = tl.load(float_params + LOG_ALPHA)
    if IS_DRAFT:
        log_alpha = tl.where(is_greedy, 0.0, MIN_DRAFT_LOG_ALPHA)
    max_logit = _find_max(logits, VOCAB_SIZE, SCAN_BLOCK)
    num_candidates = _score_plausible_tokens(
        logits, max_logit + log_alpha, int_params, float_params, num_terms,
        candidate_ids, scores, VOCAB_SIZE, SCAN_BLOCK,
    )  # fmt: skip
    tl.debug_barrier()
    best_score, index = _find_argmax(scores, num_candidates, BLOCK)

    token_id, is_override = tl.full([], FAILED_TOKEN_ID, tl.int32), 0
    if (best_score > -INF) & (best_score < INF):
        is_override = (tl.load(logits + tl.load(candidate_ids + index)) < max_logit).to(tl.int32)
        if not is_greedy:
            position = num_tokens - num_prompt_tokens + draft_offset
            index = _sample_candidate(
                scores,
                candidate_ids,
                num_candidates,
                best_score,
                position,
                int_params,
                float_params,
                BLOCK,
            )
        token_id = tl.load(candidate_ids + index)

    if IS_DRAFT:
        tl.store(
            token_ids + slot * history_stride + num_tokens + draft_offset, tl.maximum(token_id, 0)
        )
    else:
        tl.store(results + row, token_id)
        tl.store(results + tl.num_programs(0) + row, num_candidates)
        tl.store(results + 2 * tl.num_programs(0) + row, is_override)
