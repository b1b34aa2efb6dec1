"""The GPU backend matches transformers. Without a GPU, Triton interprets its kernels."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from accelerate import dispatch_model
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForCausalLM

from counterpoint.backends.cuda.self_test import (
    compute_test_logits,
    load_cuda_model,
    select_validated_backend,
)
from counterpoint.backends.load_config import select_gpu_dtype
from counterpoint.backends.reference import create_reference_model
from counterpoint.engine.build import load_engine
from counterpoint.engine.config import EngineConfig, ModelSource
from counterpoint.engine.protocol import EXPERT
from counterpoint.errors import StartupError
from counterpoint.models.attention import ATTN_IMPLEMENTATION
from counterpoint.models.batch import SequenceInput
from counterpoint.models.causal_lm import CausalLM
from counterpoint.models.loader import Checkpoint
from tests.devices import DEVICE, requires_gpu, requires_interpreter
from tests.engine.engine_helpers import create_engine, create_random_requests, run_to_completion
from tests.tiny import VARIANTS, VOCAB_SIZE, create_tiny_model

pytest.importorskip("triton")

from counterpoint.backends.cuda.causal_lm import create_cuda_model
from counterpoint.backends.cuda.fusion import compile_layers, create_fused_decoder


def reload_model(hf_model, directory, device=DEVICE, dtype=torch.float32):
    """Save `hf_model` to `directory`, and load it as the server does."""
    hf_model.save_pretrained(directory)
    return Checkpoint.from_name(str(directory), {}).load(dtype, torch.device(device))


@contextmanager
def mock_kernels():
    with (
        mock.patch("counterpoint.backends.cuda.layers.kernels"),
        mock.patch("counterpoint.backends.cuda.attention.kernels") as attention_kernels,
    ):
        yield attention_kernels


@pytest.mark.parametrize(
    "variant", ["gpt2", "opt", "neox", "llama", "qwen3", "gemma2", "gemma3", "phi3"]
)
@torch.inference_mode()
def test_prefill_draft_tree_and_padded_decode_match_transformers(variant, tmp_path):
    hf_model, rng = create_tiny_model(variant), random.Random(0)
    model = create_cuda_model(reload_model(hf_model, tmp_path), graph_sizes=[1, 4])
    kv_cache, block_ids = model.create_kv_cache(26, 5), rng.sample(range(26), 26)
    [pool] = kv_cache.pools.values()
    pool.fill_(torch.nan)
    model.capture_graphs(kv_cache)
    long_prompt, long_table = rng.choices(range(3, VOCAB_SIZE), k=70), block_ids[:20]
    short_prompt, short_table = [5, 6, 7], block_ids[20:]
    batches = [
        [
            SequenceInput(long_prompt, 0, long_table, 1),
            SequenceInput(short_prompt, 0, short_table, 1),
        ],
        [SequenceInput([8, 9, 10], 70, long_table, 3, [[70], [71], [71, 72]], 70)],
        [SequenceInput([11], 3, short_table, 1)],
    ]
    hidden_states = [model.forward(inputs, kv_cache) for inputs in batches]
    tree_sequences = [*long_prompt, 8], [*long_prompt, 9], [*long_prompt, 9, 10]
    expected = [
        hf_model(torch.tensor([token_ids]), use_cache=False).logits[0, -1]
        for token_ids in (long_prompt, short_prompt, *tree_sequences, [*short_prompt, 11])
    ]
    logits = model.compute_logits(torch.cat(hidden_states)).cpu()
    torch.testing.assert_close(logits, torch.stack(expected), atol=1e-4, rtol=0)
    num_written_slots = (~pool[0, 0, :, 0, 0].isnan()).sum()
    assert num_written_slots == 70 + 3 + 3 + 1  # padding rows store no KV


@requires_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("variant", ["gpt2", "llama", "gemma3"])
@torch.inference_mode()
def test_16_bit_models_pass_the_self_test_with_float32_logits(variant, dtype, tmp_path):
    model = load_cuda_model(reload_model(create_tiny_model(variant), tmp_path, dtype=dtype))
    assert model.uses_cuda_backend
    logits = compute_test_logits(model)
    assert (logits != logits.to(dtype)).float().mean() > 0.9


@pytest.mark.parametrize("variant", ["gpt2", "opt", "llama", "phi3"])
def test_fused_layers_share_storage_with_unchanged_original_weights(variant, tmp_path):
    hf_model = reload_model(create_tiny_model(variant), tmp_path, "cpu")
    expected = {name: weight.clone() for name, weight in hf_model.named_parameters()}
    decoder = create_fused_decoder(hf_model)
    torch.testing.assert_close(dict(hf_model.named_parameters()), expected, atol=0, rtol=0)
    storages = {weight.untyped_storage().data_ptr() for weight in hf_model.parameters()}
    layer = next(module for module in decoder.modules() if hasattr(module, "_qkv_proj"))
    for fused in layer._qkv_proj, layer._o_proj, layer._up_proj, layer._down_proj:
        assert fused.linear.weight.untyped_storage().data_ptr() in storages


@pytest.mark.parametrize(
    ("variant", "stored_dtype", "expected"),
    [
        ("gpt2", torch.float32, torch.float16),
        ("gemma2", torch.float32, torch.bfloat16),
        ("llama", torch.float16, torch.float16),
    ],
)
def test_gpu_dtype_is_float16_only_for_a_float16_checkpoint_or_a_float16_safe_model(
    variant, stored_dtype, expected, tmp_path
):
    create_tiny_model(variant).to(stored_dtype).save_pretrained(tmp_path)
    assert select_gpu_dtype(Checkpoint.from_name(str(tmp_path), {}), DEVICE) == expected


@requires_interpreter
@pytest.mark.parametrize("variant", VARIANTS)
def test_captured_forward_pass_never_reads_from_the_device(variant, tmp_path):
    """A tensor on the meta device has no values, so reading one raises."""
    hf_model = reload_model(create_tiny_model(variant), tmp_path).to("meta")
    with mock_kernels():
        model = create_cuda_model(hf_model, graph_sizes=[2])
        kv_cache = model.create_kv_cache(8, 16)
        model.capture_graphs(kv_cache)
        hidden_states = model.forward([SequenceInput([3], 0, [0], 1)], kv_cache)
    assert model.compute_logits(hidden_states).is_meta


@torch.inference_mode()
def test_self_test_rejects_an_inaccurate_or_failing_backend(tmp_path, caplog):
    hf_model = reload_model(create_tiny_model("qwen3", num_hidden_layers=1), tmp_path)
    cuda_model = create_cuda_model(hf_model)
    assert select_validated_backend(hf_model, lambda: cuda_model) is cuda_model
    assert not caplog.text
    inaccurate_model = replace(cuda_model, logit_softcap=1.0)
    for create_model in (lambda: inaccurate_model, mock.Mock(side_effect=OSError)):
        caplog.clear()
        assert not select_validated_backend(hf_model, create_model).uses_cuda_backend
        assert [record.levelname for record in caplog.records] == ["ERROR"]


@requires_interpreter
def test_compiled_layers_match_eager_layers_and_never_recompile_after_the_self_test(tmp_path):
    hf_model, graphs = reload_model(create_tiny_model("neox"), tmp_path), []
    model = create_cuda_model(hf_model, graph_sizes=[1, 4])

    @torch.inference_mode()
    def run_self_test():
        expected = compute_test_logits(create_reference_model(hf_model))
        compile_layers(hf_model, backend=lambda graph, _: graphs.append(graph.code) or graph)
        torch.testing.assert_close(compute_test_logits(create_reference_model(hf_model)), expected)
        compute_test_logits(model)

    @torch.inference_mode()
    def serve_request():
        kv_cache = model.create_kv_cache(8, 16)
        model.capture_graphs(kv_cache)
        model.forward([SequenceInput([3] * 9, 0, [0], 1)], kv_cache)

    torch.compiler.reset()
    with mock_kernels(), ThreadPoolExecutor() as engine_thread:
        run_self_test()
        assert graphs
        graphs.clear()
        engine_thread.submit(serve_request).result()
    assert not graphs


@requires_interpreter
def test_engine_output_is_unchanged_on_non_cpu_code_paths():
    def create_meta_model(hf_model):
        """Return a model that reports a device other than the CPU, but runs on the CPU."""
        reference = create_reference_model(hf_model)

        class MetaDeviceModel(CausalLM):
            def forward(self, inputs, kv_cache):
                return reference.forward(inputs, kv_cache)

        return MetaDeviceModel(**vars(reference) | {"device": torch.device("meta")})

    requests = create_random_requests(random.Random(0), 24, sampled=True)
    expected = run_to_completion(create_engine(kernels=False)[0], requests)
    with mock.patch("counterpoint.backends.load_config.create_reference_model", create_meta_model):
        engine, _ = create_engine(kernels=False)
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        results = run_to_completion(engine, requests)
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]


@requires_interpreter
def test_kv_cache_of_each_layer_is_on_that_layers_device():
    """Fake tensors have no values, but raise if an operation mixes meta:0 and meta:1."""

    def move_tensor(module, name, device, **_):  # accelerate's setter fails on fake parameters
        parent_name, _, key = name.rpartition(".")
        parent = module.get_submodule(parent_name)
        tensors = parent._parameters if key in parent._parameters else parent._buffers
        tensors[key] = torch.empty_like(tensors[key], device=device)

    config = create_tiny_model("llama", num_hidden_layers=3).config
    device_map = {
        **dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "meta:0"),
        **dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], "meta:1"),
    }
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        mock.patch("accelerate.hooks.set_module_tensor_to_device", move_tensor),
        mock_kernels() as kernels,
        torch.inference_mode(),
    ):
        hf_model = AutoModelForCausalLM.from_config(config, attn_implementation=ATTN_IMPLEMENTATION)
        dispatch_model(hf_model, device_map)
        for model in create_reference_model(hf_model), create_cuda_model(hf_model):
            assert compute_test_logits(model).device.index == 1
            kv_cache = model.create_kv_cache(1, 16)
            assert [layer.device.index for layer in kv_cache.layers] == [0, 1, 1]
    # Each layer stores a key and a value for 2 heads of 10 float32 values.
    assert [*model.kv_bytes_by_device.values()] == [160, 320]
    launches = kernels.paged_attention.__getitem__.return_value.call_args_list
    devices = [{arg.device.index for arg in call.args if torch.is_tensor(arg)} for call in launches]
    # Each of the 3 layers launches the kernel twice: for its decode tiles and its prefill tiles.
    assert devices[:6] == [{0}, {0}, {1}, {1}, {1}, {1}]


@pytest.mark.parametrize(
    ("free_bytes", "device_map"),
    [(1e3, "auto"), (1e12, None)],
)
def test_device_map_is_auto_only_if_the_model_exceeds_one_gpu(free_bytes, device_map, tmp_path):
    create_tiny_model("llama").config.save_pretrained(tmp_path)
    with (
        mock.patch("torch.cuda.device_count", return_value=2),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("torch.cuda.mem_get_info", return_value=(free_bytes, free_bytes)),
        mock.patch(
            "counterpoint.engine.build.resolve_device", return_value=torch.device("cuda", 0)
        ),
        mock.patch.object(Checkpoint, "load", autospec=True, side_effect=StopIteration) as load,
        pytest.raises(StopIteration),
    ):
        load_engine(EngineConfig({EXPERT: ModelSource(str(tmp_path))}, VOCAB_SIZE))
    assert load.call_args.args[0].kwargs.get("device_map") == device_map


@requires_interpreter
def test_device_map_with_offloading_is_rejected(tmp_path):
    create_tiny_model("llama").save_pretrained(tmp_path)
    kwargs = {"device_map": {"model": "cpu", "lm_head": "disk"}, "offload_folder": tmp_path}
    with pytest.raises(StartupError, match="its device_map offloads weights"):
        Checkpoint.from_name(str(tmp_path), kwargs).load(torch.float32, torch.device("cpu"))


@requires_interpreter
def test_every_kernel_compiles_for_ampere_hopper_and_blackwell():
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    subprocess.run(
        [sys.executable, "-m", "tests.backends.compile_kernels"], env=environment, check=True
    )
