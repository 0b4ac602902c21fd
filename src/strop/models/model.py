"""A transformers model on its device, run over token trees."""

import asyncio
import contextlib
import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from strop.models import experts, layers, rope
from strop.models.attention.blocks import Blocks, Store
from strop.models.attention.hybrid import Hybrid, mixer_of
from strop.models.attention.layout import NAME, Branch, Indices, Layout, States
from strop.models.experts import Routing
from strop.models.fast_paths import cpu_kernels
from strop.models.fast_paths.linear import drop_packed, has_cpu_products, use_cpu_products
from strop.models.fast_paths.switches import ON_CPU, ON_GPU, FastPath, FastPaths
from strop.models.flat import Flat
from strop.models.hardware import device_thread, return_freed_memory, run_on
from strop.models.loading import files, self_check
from strop.models.loading.writing import write_model
from strop.models.lora import adapt
from strop.models.memory.budget import MemoryBudget
from strop.models.memory.cards import Card
from strop.models.memory.footprint import Footprint
from strop.models.settings import ModelSettings
from strop.models.vision import processor
from strop.models.vision.tower import Vision, tower_of

log = logging.getLogger(__name__)

T = TypeVar("T")


def policy_logprobs(logits: Tensor, vocabulary: int, temperature: float | Tensor) -> Tensor:
    """The one definition of the policy: tempered, and without the head's spare rows, which are no tokens."""
    logits = (logits[:, :vocabulary] if logits.shape[1] > vocabulary else logits).float()
    return (logits / temperature if isinstance(temperature, Tensor) or temperature != 1 else logits).log_softmax(-1)


class Model:
    """It stays in evaluation mode, so that no dropout makes the learner differ from the sampler."""

    def __init__(
        self,
        settings: ModelSettings,
        device: torch.device,
        vocabulary: int,
        *,
        trained: Path | None = None,
        learns: bool = False,
        seed: int = 0,
        memory: MemoryBudget | None = None,
        thread: ThreadPoolExecutor | None = None,
        to_shard: bool = False,
    ) -> None:
        """`trained` is a folder written by `save`. `vocabulary` counts the ids that the tokenizer has.

        A model that is `to_shard` is left as its files have it, mapped into main memory.
        """
        card = memory.card if memory else Card.of(device)
        self.device, self.dtype, self.vocabulary = device, card.dtype_for(settings.dtype), vocabulary
        self.footprint = (
            memory.footprint if memory else Footprint.of(files.load_config(settings.path), settings, self.dtype)
        )
        self._memory = memory or MemoryBudget.of(self.footprint, card, learns)
        self.fast = FastPaths()
        self.lend_memory: Callable[[], int] | None = None
        """Set by a learner on the same device. It clears what it can spare until its next update, and says how much."""
        path = str(trained) if trained and not settings.lora else settings.path
        dtype: torch.dtype | None = torch.float32 if learns and not settings.lora else self.dtype
        if to_shard and path == settings.path:  # a checkpoint's master weights are fp32, whatever it says
            dtype = None
        self.settings, self._rope_tokens = settings, (trained and rope.saved_pin(trained)) or settings.rope_tokens
        self.network = files.load_network(path, dtype, self._rope_tokens)
        sees = self.network.config.model_type in files.WITH_VISION
        self.vision = (
            Vision(self.network, processor.Processor(settings.path, settings.vision.processor)) if sees else None
        )
        for part in tower_of(self.network) if sees and settings.vision.frozen else ():
            part.requires_grad_(False)
        self._adapted = adapt(self.network, settings, trained, seed) if settings.lora else None
        self.network.eval()
        self.project: Callable[[Tensor], Tensor] = self.network.get_output_embeddings()
        """The product with the output embeddings."""
        self.masters: dict[torch.nn.Parameter, Tensor] = {}
        """The fp32 value of each trained parameter. In fp32 it is the parameter's own memory."""
        self._scope: Callable[[], Any] = contextlib.nullcontext
        self._thread = thread or device_thread(device)
        self.windows: set[int | None] = set()
        """The sliding windows that its layers use. None is full attention."""
        self.decoder_layers = layers.of_decoder(self.network)
        self.layers = len(self.decoder_layers)
        self.recurrent = {index for index, layer in enumerate(self.decoder_layers) if mixer_of(layer)}
        self.experts: tuple[int, int] | None = None
        """If its routers are replayed: how many experts a layer has, and how many a token gets."""
        self.is_tree, self.fits_cpu_attention, self.fits_kernels, self.keeps_states = False, False, False, True
        self._stock_attention = self.network.config.get_text_config()._attn_implementation
        self.device = torch.device("cpu") if to_shard else device
        if not to_shard:
            self._move(learns)
        self_check.choose_path(self)
        self.device = device
        if settings.kernels == "auto":
            self.fast.on = frozenset(self._fast_paths(to_shard))
        if self.fast.on.intersection(ON_CPU):
            use_cpu_products(self.network, self.fast)
        if "paged_attention" in self.fast and experts.shape_of(self.network.config):
            experts.use_grouped_products(self.network)

    def _move(self, learns: bool) -> None:
        for parameter in self.network.parameters():
            is_trained = parameter.requires_grad_(learns and parameter.requires_grad).requires_grad
            loaded = parameter.data
            parameter.data = loaded.to(self.device, self.dtype, copy=True)  # not a view of a file that may change or go
            if is_trained and self.dtype == torch.float32:
                self.masters[parameter] = parameter.data
            elif is_trained:
                home = "cpu" if self._memory.offloads else self.device
                self.masters[parameter] = loaded.to(home, torch.float32, copy=True)
        self.network.to(self.device)

    def _fast_paths(self, is_sharded: bool) -> list[FastPath]:
        """Those that suit this model on its device. Each is tried before it is used."""
        card, paths = self._memory.card, list[FastPath]()
        if card.is_recent_gpu and self.fits_kernels:
            paths += ON_GPU
        elif card.is_recent_gpu and self.is_tree:
            kind = self.network.config.model_type
            log.info("This %s model shares tokens, but the GPU's own kernels do not cover it.", kind)
        if card.is_cpu and self.dtype == torch.float32 and not is_sharded:
            paths += ["cpu_products"] if has_cpu_products() else []
            paths += ["cpu_kernels"] if cpu_kernels.has_compiler() else []
        return paths

    @property
    def compiles_layers(self) -> bool:
        """Not those with experts: their routers are watched from Python."""
        return "compile" in self.fast and self.footprint.is_dense_text

    @property
    def memory(self) -> MemoryBudget:
        """Its budget, for the paths that are on now."""
        return replace(self._memory, is_fast=self.compiles_layers and "flex_attention" in self.fast)

    def limit_memory(self, most: int) -> None:
        self._memory = replace(self._memory, card=replace(self._memory.card, memory=most))

    async def run(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *args)

    def run_now(self, work: Callable[..., T], *args: Any) -> T:
        return run_on(self._thread, work, *args)

    def named_parameters(self) -> dict[str, Tensor]:
        return dict(self.network.named_parameters())

    def modules(self) -> list[torch.nn.Module]:
        return [self.network]

    def own_names(self) -> list[str]:
        """Of the parameters that its folder holds: with LoRA, only the adapter's."""
        return [name for name, each in self.named_parameters().items() if each.requires_grad or not self._adapted]

    def tensor(self, values: Sequence[int] | Indices | Tensor) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.device)

    def use_tree(self, is_tree: bool) -> None:
        """Switches between our attention and the model's own."""
        self.is_tree, config = is_tree, self.network.config
        config.get_text_config()._attn_implementation = NAME if is_tree else self._stock_attention
        layers.take_over(self.decoder_layers) if is_tree else layers.hand_back(self.decoder_layers)

    def layout(self, branches: Sequence[Branch], store: Store | None = None, states: States | None = None) -> Layout:
        """One that runs on any device."""
        if not self.is_tree:
            return Flat(branches, self.device, states if self.keeps_states else None)
        if self.recurrent:
            return Hybrid(branches, self.device, self.recurrent, store, states)
        in_place = bool(store) and self.fits_cpu_attention and "cpu_kernels" in self.fast
        return Blocks(branches, self.device, store, in_place)

    def hidden(
        self,
        ids: Sequence[int] | Indices | Tensor,
        layout: Layout,
        recompute: bool = False,
        routing: Routing | None = None,
    ) -> Tensor:
        """The last layer's state for each row. With `recompute`, layers keep only their inputs for backward."""
        trunk, ids = files.trunk_of(self.network), self.tensor(ids)
        with self._scope():
            if isinstance(layout, Flat):
                with layers.recomputed(self.decoder_layers if recompute else ()):
                    return layout.hidden(trunk, self.tensor)
            inputs: dict[str, Any] = {"input_ids": ids[None], "position_ids": layout.positions[None]}
            if self.vision:
                assert isinstance(layout, Blocks)
                trunk = self.network.get_decoder()
                inputs = self.vision.inputs(ids, layout.branches, layout.positions, recompute)
            how = {"compiles": self.compiles_layers, "keeps_products": "cpu_products" in self.fast}
            inputs |= {"layout": layout, "recompute": recompute, "routing": routing, **how}
            output = trunk(**inputs, use_cache=False)
        states: Tensor = output.last_hidden_state
        return states[0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.project(hidden)
        own = vars(self.network.config.get_text_config())
        if (
            scale := (own.get("logit_scale") or own.get("lm_head_multiplier") or 1) / (own.get("logits_scaling") or 1)
        ) != 1:
            logits = logits * scale
        return cap * torch.tanh(logits / cap) if (cap := own.get("final_logit_softcapping")) else logits

    def output(self, hidden: Tensor) -> Tensor:
        """Of the head that is trained."""
        return self.logits(hidden)

    def forget_copies(self) -> None:
        """Frees what was derived from the weights for sampling. It must be called once they have changed."""
        drop_packed(self.network)
        if self.vision and not self.settings.vision.frozen:
            self.vision.forget()
        return_freed_memory(self.device)

    def without_adapter(self) -> "Model":
        """The frozen model under the LoRA adapter, on the same tensors."""
        assert self._adapted
        base = copy.copy(self)
        base._scope = self._adapted.disable_adapter
        base.vision = self.vision and Vision(self.network, self.vision.processor)  # the adapter may change features
        return base

    def save(self, folder: Path) -> None:
        """Writes the trained weights in fp32, as a model folder or as an adapter's."""
        named = self.named_parameters()
        masters = ((name, self.masters.get(named[name], named[name])) for name in self.own_names())  # type: ignore[call-overload]
        self.write(folder, ((name, each.detach().to("cpu", torch.float32)) for name, each in masters), torch.float32)

    def export(self, folder: Path, unties: bool) -> None:
        named = self.named_parameters()
        tensors = ((name, named[name].detach().cpu()) for name in self.own_names())
        self.write(folder, tensors, self.dtype, unties)

    def write(
        self, folder: Path, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype, unties: bool = False
    ) -> None:
        """Like `save`, from weights that come one at a time. With `unties`, a tied head is written too."""
        if self._adapted:
            state = {f"base_model.model.{name}": tensor for name, tensor in tensors}
            self._adapted.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        else:
            write_model(self.network, tensors, folder, dtype, unties)
        self._write_beside(folder)

    def _write_beside(self, folder: Path) -> None:
        if self._adapted:
            rope.save_pin(self.network.config, self._rope_tokens, folder)
        elif self.vision:
            processor.copy_files(self.settings.path, folder)
