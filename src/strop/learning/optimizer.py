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


def read_state(folder: Path) -> dict[str, dict[str, Tensor]]:
    """For each parameter, its `step` and its moments. They are mapped, so only what is taken of them is read."""
    state = defaultdict[str, dict[str, Tensor]](dict)
    for file in folder.glob("optimizer*.safetensors"):
        for path, value in load_file(file).items():
            name, _, key = path.rpartition("/")
            state[name][key] = value
    return dict(state)


@dataclass(frozen=True)
class Adam:
    max_grad_norm: float | None = 1.0
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)


class Optimizer:
    """Its state can wait in main memory: for good if it `offloads`, and else from `park` until the next update."""

    def __init__(
        self,
        named: Mapping[str, Tensor],
        masters: Mapping[torch.nn.Parameter, Tensor],
        adam: Adam,
        whole_norm: Callable[[Tensor], Tensor] | None = None,
        offloads: bool = False,
    ) -> None:
        """`masters` maps each trained parameter to its fp32 value. For shards, `whole_norm` takes the norm of each."""
        self._whole_norm, self._offloads, self._max_grad_norm = whole_norm, offloads, adam.max_grad_norm
        name_of = {parameter: name for name, parameter in named.items()}
        self._names = {parameter: name_of[parameter] for parameter in masters}
        self._masters = {each: each if each.dtype == master.dtype else master for each, master in masters.items()}
        self._sums: dict[Tensor, Tensor] = {}
        """The gradients of bf16 parameters, which add up in fp32."""
        self._in_main_memory: dict[Tensor, Tensor] = {}
        """For each tensor of the state, its place there. It is kept, since new memory is slow to fill."""
        options: dict[str, Any] = {"betas": adam.betas, "weight_decay": adam.weight_decay, "fused": True}
        self._adamw = torch.optim.AdamW(self._masters.values(), **options)
        for parameter, master in self._masters.items():
            if master is not parameter:
                parameter.register_post_accumulate_grad_hook(self._add_gradient)

    def _add_gradient(self, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        self._sums[parameter] = self._sums[parameter].add_(gradient) if parameter in self._sums else gradient.float()

    @property
    def has_gradients(self) -> bool:
        return bool(self._sums) or any(parameter.grad is not None for parameter in self._masters)

    def zero_grad(self) -> None:
        self._sums.clear()
        for parameter, master in self._masters.items():
            parameter.grad = master.grad = None

    @torch.no_grad()
    def step(self, learning_rate: float) -> float:
        gradients = {}
        for parameter in self._masters:
            gradient = self._sums.get(parameter, parameter.grad)
            # Skipping an episode must equal giving it a gradient of zero.
            gradients[parameter] = torch.zeros_like(parameter, dtype=torch.float32) if gradient is None else gradient
        self.zero_grad()
        if self._whole_norm:
            norm = self._whole_norm(torch.stack(list(map(torch.linalg.vector_norm, gradients.values()))))
        else:
            norm = torch.nn.utils.get_total_norm(gradients.values())
        if math.isfinite(norm):
            if self._max_grad_norm and norm > self._max_grad_norm:
                torch._foreach_mul_(list(gradients.values()), float(self._max_grad_norm / (norm + 1e-6)))
            self._adamw.param_groups[0]["lr"] = learning_rate
            for parameters in [[each] for each in gradients] if self._offloads else [list(gradients)]:
                self._update({parameter: gradients[parameter] for parameter in parameters})
        return float(norm)

    def _update(self, gradients: Mapping[torch.nn.Parameter, Tensor]) -> None:
        """On the device. AdamW passes over the parameters that have no gradient."""
        for parameter, gradient in gradients.items():
            for tensor in self._state_of(parameter):
                tensor.data = tensor.data.to(parameter.device)
            self._masters[parameter].grad = gradient
        self._adamw.step()
        for parameter in gradients:
            (master := self._masters[parameter]).grad = None
            if master is not parameter:
                parameter.copy_(master)
        if self._offloads:
            self.park(gradients)

    @torch.no_grad()
    def park(self, parameters: Iterable[torch.nn.Parameter] | None = None) -> None:
        """Moves the state of these parameters, or of all, to main memory."""
        for parameter in self._masters if parameters is None else parameters:
            for tensor in self._state_of(parameter):
                if tensor not in self._in_main_memory:
                    self._in_main_memory[tensor] = torch.empty_like(tensor, device="cpu")
                tensor.data = self._in_main_memory[tensor].copy_(tensor)

    def _state_of(self, parameter: torch.nn.Parameter) -> list[Tensor]:
        master = self._masters[parameter]
        return [*self._adamw.state.get(master, {}).values(), *([] if master is parameter else [master])]

    @property
    def steps(self) -> int:
        return int(self._adamw.state.get(next(iter(self._masters.values())), {}).get("step", 0))

    def moment(self, master: Tensor, name: str) -> Tensor:
        return self._adamw.state[master][name]  # type: ignore[no-any-return]

    def save(self, file: Path) -> None:
        if self._in_main_memory:  # or writing would make a second copy there
            self.park()
        states = {self._names[each]: self._adamw.state.get(master, {}) for each, master in self._masters.items()}
        save_file({f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}, file)

    def load(self, folder: Path, own: Callable[[str, Tensor], Tensor] = lambda name, whole: whole) -> None:
        parameter_of = {name: parameter for parameter, name in self._names.items()}
        for name, state in read_state(folder).items():
            parameter = parameter_of[name]
            home = "cpu" if self._offloads else parameter.device
            self._adamw.state[self._masters[parameter]] = {  # in copies, since the files will be pruned
                key: (own(name, value) if value.ndim else value).to(home, torch.float32, copy=True).contiguous()
                for key, value in state.items()
            }
