"""vLLM's own config parsing, kernel choice, model building and weight loading, with no GPU.

It runs no forward pass. Run it in vLLM's environment, with the unzipped wheel on the path:

    python vllm_loader.py RESULTS.json FOLDER...
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

# An RTX 4090 or an L4: the oldest cards with FP8.
CAPABILITY = (8, 9)
# Every byte of a weight, until something is loaded into it.
_UNLOADED = 0x5A
_COMPILED = ["_C_stable_libtorch", "_moe_C_stable_libtorch"]
_COMPILED += [f"vllm_flash_attn._vllm_fa{version}_C" for version in (2, 3)]


def pretend_a_card() -> None:
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
    os.environ.update(VLLM_LOGGING_LEVEL="CRITICAL", VLLM_CACHE_ROOT=tempfile.mkdtemp())
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    sys.modules.update({f"vllm.{name}": MagicMock() for name in _COMPILED})
    import torch
    import vllm
    import vllm.platforms

    vllm._C_stable_libtorch = sys.modules["vllm._C_stable_libtorch"]
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class Card(CudaPlatformBase):
        get_device_capability = classmethod(lambda _, device_id=0: DeviceCapability(*CAPABILITY))
        get_device_name = classmethod(lambda _, device_id=0: "pretend")
        get_device_total_memory = classmethod(lambda _, device_id=0: 24 * 2**30)
        num_compute_units = classmethod(lambda _, device_id=0: 128)
        device_count = classmethod(lambda _: 1)
        is_pin_memory_available = classmethod(lambda _: False)
        use_custom_op_collectives = classmethod(lambda _: False)

    class MissingKernels(type(torch.ops._C)):  # type: ignore[misc]
        """They are never called. Only the code that registers their fakes must not see them."""

        def __getattr__(self, name: str) -> Any:
            caller = sys._getframe(1).f_code
            registers = caller.co_name == "<module>" and caller.co_filename.endswith("_ops.py")
            if name.startswith("__") or "/vllm/" not in caller.co_filename or registers:
                raise AttributeError(name)
            return MagicMock(name=name)

    vllm.platforms._current_platform = Card()
    torch.ops._C.__class__ = torch.ops._moe_C.__class__ = MissingKernels
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.attention import Attention, MMEncoderAttention
    from vllm.model_executor.models import registry

    for layer in (Attention, MMEncoderAttention):
        layer.__init__ = lambda self, *args, **kwargs: torch.nn.Module.__init__(self)
    registry._run_in_subprocess = lambda function: function()
    alone = MagicMock(world_size=1, rank=0, rank_in_group=0, local_rank=0)
    alone.is_first_rank = alone.is_last_rank = True
    alone.device_group.size.return_value, alone.device_group.rank.return_value = 1, 0
    for group in ("_TP", "_PP", "_DP", "_EP", "_PCP", "_DCP"):
        setattr(parallel_state, group, alone)
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.Stream = MagicMock  # type: ignore[misc]


def load(folder: str) -> None:
    """Raises if vLLM refuses the folder, or leaves one of its weights unloaded."""
    import torch
    from vllm import config
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    options = {"skip_tokenizer_init": True, "max_model_len": 128, "enforce_eager": True}
    settings = config.VllmConfig(
        model_config=config.ModelConfig(model=folder, **options),
        device_config=config.DeviceConfig("cuda"),
        load_config=config.LoadConfig(use_tqdm_on_load=False),
    )
    dtype = settings.model_config.dtype
    with config.set_current_vllm_config(settings), set_default_torch_dtype(dtype):
        model = initialize_model(settings)
        octets = {
            name: weight.data.view(-1).view(torch.uint8).fill_(_UNLOADED)
            for name, weight in model.named_parameters()
            if weight.numel() and weight.is_contiguous()
        }
        loader = DefaultModelLoader(settings.load_config)
        loaded = model.load_weights(loader.get_all_weights(settings.model_config, model))
    # Some of its models do not list all that they load. The experts' biases are its own, and
    # so are their input scales where only weights are quantized.
    for name, weight in octets.items():
        is_loaded = name in loaded or name.endswith(("w13_bias", "w2_bias", "_input_global_scale"))
        if not is_loaded and (weight == _UNLOADED).all():
            raise ValueError(f"{name} is not loaded")


def outcome(folder: str) -> str:
    try:
        load(folder)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    return "ok"


if __name__ == "__main__":
    pretend_a_card()
    results, *folders = sys.argv[1:]
    Path(results).write_text(json.dumps({folder: outcome(folder) for folder in folders}))
