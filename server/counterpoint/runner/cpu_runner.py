"""The synchronous model runner, which makes every sampling decision on the host.

On a CPU, this lets it postpone the amateur's forward pass until its logits are needed, compute them
only for plausible tokens, and run several draft rounds in a step. It is also the fallback for what
the GPU runner does not support: several devices, or a model on the reference backend.
"""

from collections.abc import Mapping

from llguidance import LLMatcher

from counterpoint.engine.protocol import AMATEUR, EXPERT
from counterpoint.execution.forward_context import ForwardContext, ModelSet
from counterpoint.models.causal_lm import CausalLM
from counterpoint.runner.interface import WaitForOutput
from counterpoint.runner.request_store import RequestStore
from counterpoint.runner.synchronous_step import run_synchronous_step
from counterpoint.runner.warmup import warm_up_model
from counterpoint.scheduling.output import ModelRunnerOutput, RunnerCapabilities, SchedulerOutput
from counterpoint.spec_decode.decoder import MAX_BATCH_SIZE, SpeculativeDecoder, Verifier

_MAX_DEFERRED_TOKENS = 16  # the limit on the uncomputed tokens of a deferred term's sequence
# The limit on one request's draft nodes in a step, over all rounds, including rejected nodes.
_MAX_DRAFT_SLOTS = 512


class CpuModelRunner:
    def __init__(
        self,
        models: ModelSet,
        prefill_capabilities: RunnerCapabilities,
        speculative_decoder: SpeculativeDecoder | None,
    ) -> None:
        self.models = models
        self._defers_terms = models.states[EXPERT].model.is_on_host
        self._speculative_decoder = speculative_decoder
        self._requests = RequestStore(models.eos_token_ids)
        self._output = ModelRunnerOutput()
        self.capabilities = prefill_capabilities._replace(
            max_deferred_tokens=_MAX_DEFERRED_TOKENS if self._defers_terms else 1,
            max_draft_batch_size=MAX_BATCH_SIZE if speculative_decoder else 0,
            max_draft_slots=_MAX_DRAFT_SLOTS,
            has_tree_drafts=True,
        )

    def add_grammar(self, request_id: int, matcher: LLMatcher) -> None:
        self._requests.add_grammar(request_id, matcher)

    def execute_model(self, scheduled: SchedulerOutput) -> None:
        """Run the whole step, because drafting interleaves forward passes and sampling."""
        self._requests.update_requests(scheduled)
        self.models.copy_kv_slots(scheduled.kv_copies)
        context = ForwardContext(self.models, not self._defers_terms, scheduled.prefills)
        self._output = run_synchronous_step(
            context, self._requests.states, scheduled.decodes, self._speculative_decoder
        )

    def sample_tokens(self) -> WaitForOutput:
        output = self._output
        return lambda: output

    def check_device(self) -> None:
        self.models.check_devices()


def warm_up_speculative_decoder(
    models: Mapping[str, CausalLM],
    quantized_draft_model: CausalLM | None,
    block_size: int,
    speculate: bool,
) -> SpeculativeDecoder | None:
    """Warm up every model. With `speculate`, return a decoder that has their latencies."""
    latencies = {name: warm_up_model(m, block_size, speculate) for name, m in models.items()}
    if not (expert_latency := latencies[EXPERT]):
        return None
    quantized_verifier = None
    if quantized_draft_model and (
        latency := warm_up_model(quantized_draft_model, block_size, True)
    ):
        quantized_verifier = Verifier(latency, quantized_draft_model)
    return SpeculativeDecoder(expert_latency, latencies.get(AMATEUR), quantized_verifier)
