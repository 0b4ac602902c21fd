"""AdamW on fp32 master weights, whatever the dtype that the model computes in."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq")
"""The names of Adam's two moments, in torch and in a checkpoint."""


def read_state(folder: Path) -> dict[str, dict[str, Tensor]]:
    """Return a checkpoint's optimizer state: for each parameter's name, its `step` and its moments.

    The files are memory-mapped, so a rank reads only the part that it takes.
    """
    state = defaultdict[str, dict[str, Tensor]](dict)
    for file in folder.glob("optimizer*.safetensors"):
        for path, value in load_file(file).items():
            name, _, key = path.rpartition("/")
            state[name][key] = value
    return dict(state)


@dataclass(frozen=True)
class Adam:
    """The hyperparameters of AdamW and of gradient clipping. The learning rate comes with each step."""

    max_grad_norm: float | None = 1.0
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)


class Optimizer:
    """AdamW with gradient clipping, which skips an update whose gradient is not finite.

    Its state (the master weights and the moments) can wait in main memory: always if it `offloads`, and otherwise from
    a call of `offload` until the next update.
    """

    def __init__(
        self,
        named: Mapping[str, Tensor],
        masters: Mapping[torch.nn.Parameter, Tensor],
        adam: Adam,
        global_norm: Callable[[Tensor], Tensor] | None = None,
        offloads: bool = False,
    ) -> None:
        """`masters` maps each trained parameter to its fp32 value.

        If the parameters are shards, `global_norm` turns their gradients' norms into that of the whole gradient.
        """
        self._global_norm = global_norm
        self._offloads = offloads
        self._max_grad_norm = adam.max_grad_norm
        name_of = {parameter: name for name, parameter in named.items()}
        self._names = {parameter: name_of[parameter] for parameter in masters}
        self._masters = {
            parameter: parameter if parameter.dtype == master.dtype else master for parameter, master in masters.items()
        }
        self._fp32_gradients: dict[Tensor, Tensor] = {}
        """The gradients of bf16 parameters, which add up in fp32."""
        self._host_buffers: dict[Tensor, Tensor] = {}
        """For each tensor of the state, its buffer in main memory. It is reused, since new memory is slow to fill."""
        options: dict[str, Any] = {"betas": adam.betas, "weight_decay": adam.weight_decay, "fused": True}
        self._adamw = torch.optim.AdamW(self._masters.values(), **options)
        for parameter, master in self._masters.items():
            if master is not parameter:
                parameter.register_post_accumulate_grad_hook(self._add_gradient)

    def _add_gradient(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        parameter.grad = None
        assert gradient is not None
        if parameter in self._fp32_gradients:
            self._fp32_gradients[parameter].add_(gradient)
        else:
            self._fp32_gradients[parameter] = gradient.float()

    @property
    def has_gradients(self) -> bool:
        return bool(self._fp32_gradients) or any(parameter.grad is not None for parameter in self._masters)

    def zero_grad(self) -> None:
        self._fp32_gradients.clear()
        for parameter, master in self._masters.items():
            parameter.grad = master.grad = None

    @torch.no_grad()
    def step(self, learning_rate: float) -> float:
        """Clip, apply and clear the gradient, and return its norm before clipping."""
        gradients = {}
        for parameter in self._masters:
            gradient = self._fp32_gradients.get(parameter, parameter.grad)
            # Skipping an episode must equal giving it a gradient of zero.
            gradients[parameter] = torch.zeros_like(parameter, dtype=torch.float32) if gradient is None else gradient
        self.zero_grad()
        if self._global_norm:
            norm = self._global_norm(torch.stack(list(map(torch.linalg.vector_norm, gradients.values()))))
        else:
            norm = torch.nn.utils.get_total_norm(gradients.values())
        if math.isfinite(norm):
            if self._max_grad_norm and norm > self._max_grad_norm:
                torch._foreach_mul_(list(gradients.values()), float(self._max_grad_norm / (norm + 1e-6)))
            self._adamw.param_groups[0]["lr"] = learning_rate
            if self._offloads:  # only one parameter's state is on the device at a time
                for parameter, gradient in gradients.items():
                    self._update({parameter: gradient})
            else:
                self._update(gradients)
        return float(norm)

    def _update(self, gradients: Mapping[torch.nn.Parameter, Tensor]) -> None:
        """Update just these parameters, on their device. AdamW skips the others, since they have no gradient."""
        for parameter, gradient in gradients.items():
            for tensor in self._state_of(parameter):
                tensor.data = tensor.data.to(parameter.device)
            self._masters[parameter].grad = gradient
        self._adamw.step()
        for parameter in gradients:
            master = self._masters[parameter]
            master.grad = None
            if master is not parameter:
                parameter.copy_(master)
        if self._offloads:
            self.offload(gradients)

    @torch.no_grad()
    def offload(self, parameters: Iterable[torch.nn.Parameter] | None = None) -> None:
        """Move the state of these parameters, or of all, to main memory."""
        for parameter in self._masters if parameters is None else parameters:
            for tensor in self._state_of(parameter):
                if tensor not in self._host_buffers:
                    self._host_buffers[tensor] = torch.empty_like(tensor, device="cpu")
                tensor.data = self._host_buffers[tensor].copy_(tensor)

    def _state_of(self, parameter: torch.nn.Parameter) -> list[Tensor]:
        master = self._masters[parameter]
        state = list(self._adamw.state.get(master, {}).values())
        return state if master is parameter else [*state, master]

    @property
    def steps(self) -> int:
        """How many updates have been applied."""
        any_master = next(iter(self._masters.values()))
        return int(self._adamw.state.get(any_master, {}).get("step", 0))

    def moment(self, master: Tensor, name: str) -> Tensor:
        """Return one of `MOMENTS` for these master weights. It exists from the first update on."""
        return self._adamw.state[master][name]  # type: ignore[no-any-return]

    def save(self, file: Path) -> None:
        """Write each parameter's step and moments, as `read_state` reads them."""
        if self._host_buffers:  # or writing would make a second copy in main memory
            self.offload()
        tensors = {}
        for parameter, master in self._masters.items():
            for key, value in self._adamw.state.get(master, {}).items():
                tensors[f"{self._names[parameter]}/{key}"] = value
        save_file(tensors, file)

    def load(self, folder: Path, take_shard: Callable[[str, Tensor], Tensor] = lambda name, whole: whole) -> None:
        """Read a checkpoint's state. `take_shard` cuts this rank's part out of the named parameter's whole moment."""
        parameter_of = {name: parameter for parameter, name in self._names.items()}
        for name, saved in read_state(folder).items():
            parameter = parameter_of[name]
            device = "cpu" if self._offloads else parameter.device
            state = {}
            for key, whole in saved.items():
                value = take_shard(name, whole) if whole.ndim else whole
                state[key] = value.to(device, torch.float32, copy=True).contiguous()  # the files will be pruned
            self._adamw.state[self._masters[parameter]] = state
