"""Engines that use the GPU runner, on tiny models."""

from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from counterpoint.backends.cuda import layout
from counterpoint.backends.cuda.causal_lm import CudaKVCache
from counterpoint.backends.reference import ReferenceKVCache, create_reference_model
from counterpoint.models.batch import SequenceInput
from counterpoint.runner.gpu.profiling import StepProfiler
from counterpoint.runner.gpu_runner import GpuModelRunner
from counterpoint.spec_decode.draft_length import StepLatencies
from tests.devices import DEVICE, IS_INTERPRETED
from tests.engine.engine_helpers import create_engine

# Latencies under which drafting always increases throughput.
LOW_DRAFT_LATENCIES = StepLatencies([1, 64, 512], [1.0, 1.0, 1.1], [0.001, 0.001])


class EmulatedKVCache(CudaKVCache):
    """A `CudaKVCache` that runs forward passes on the reference backend.

    It reads the same packed metadata as the Triton kernels, which are slow when interpreted.
    """

    def __init__(self, model, num_blocks, block_size):
        config, devices = model.config, model.layer_devices
        ReferenceKVCache.__init__(self, config, torch.float32, devices, num_blocks, block_size)
        self._model = model

    def run_forward(self, batch, metadata_hook=None):
        num_rows = len(batch.token_ids)
        metadata, *_ = layout.pack_metadata(batch, num_rows, layout.TileSizes(1, 1), False)
        if metadata_hook:
            metadata_hook(torch.from_numpy(metadata))
        # One record of `layout.NUM_FIELDS` integers for each token of the batch.
        records = metadata[: num_rows * layout.NUM_FIELDS].reshape(num_rows, -1)
        hidden_states = torch.zeros((num_rows, self._model.decoder.config.hidden_size))
        # A sequence's prefill chunk is packed after its decode row, but must run before it.
        for seq_index in reversed(range(len(batch.block_tables))):
            row_indices = np.flatnonzero(
                (batch.seq_indices == seq_index) & (records[:, layout.KV_INDEX] >= 0)
            )
            if len(row_indices):
                token_ids, start = (
                    records[row_indices, layout.TOKEN],
                    records[row_indices[0], layout.POSITION],
                )
                seq_input = SequenceInput(
                    token_ids, start, batch.block_tables[seq_index], len(row_indices)
                )
                hidden_states[row_indices] = self._model.forward([seq_input], self)
        return hidden_states


def load_emulated_model(hf_model, enforce_eager):
    model = create_reference_model(hf_model)
    return replace(
        model,
        create_kv_cache=lambda *size: EmulatedKVCache(model, *size),
        uses_cuda_backend=True,
    )


def create_gpu_engine(expert="llama", amateur="gpt2", speculate=False, **settings):
    """Return an engine, and the oracle's models by role.

    The KV caches are filled with NaN, so that reading an unwritten slot corrupts the output.
    """
    settings = {"weights": "fp32", "max_num_seqs": 16, "emulate_gpu": IS_INTERPRETED, **settings}
    settings["speculation"] = "auto" if speculate else "off"
    backend_patch = mock.patch(
        "counterpoint.backends.load_config.load_cuda_model", load_emulated_model
    )
    with mock.patch.object(StepProfiler, "measure_latencies", return_value=LOW_DRAFT_LATENCIES):
        if IS_INTERPRETED:
            with backend_patch:
                engine, models = create_engine(expert, amateur, **settings)
        else:
            engine, models = create_engine(expert, amateur, device=str(DEVICE), **settings)
    assert isinstance(engine.runner, GpuModelRunner)
    with torch.inference_mode():
        for state in engine.runner.models.states.values():
            for pool in state.kv_cache.pools.values():
                pool.fill_(torch.nan)
    return engine, models
