"""AdamW on fp32 master weights, whatever the dtype that the model computes in."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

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
    def __init__(
        self,
        named: Mapping[str, Tensor],
        masters: Mapping[torch.nn.Parameter, Tensor],
        adam: Adam,
        whole_norm: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`masters` maps each trained parameter to its fp32 value. For shards, `whole_norm` takes the norm of each."""
        self._whole_norm = whole_norm
        name_of = {parameter: name for name, parameter in named.items()}
        self._names = [name_of[parameter] for parameter in masters]
        self._copies = {each: master for each, master in masters.items() if each.dtype != master.dtype}
        self._masters = [self._copies.get(parameter, parameter) for parameter in masters]
        self._max_grad_norm = adam.max_grad_norm
        self._adamw = torch.optim.AdamW(self._masters, betas=adam.betas, weight_decay=adam.weight_decay, fused=True)
        for parameter in self._copies:
            parameter.register_post_accumulate_grad_hook(self._move_gradient)

    def _move_gradient(self, parameter: torch.nn.Parameter) -> None:
        """Gradients add up in fp32."""
        master, gradient = self._copies[parameter], parameter.grad
        assert gradient is not None
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
        parameter.grad = None

    @torch.no_grad()
    def step(self, learning_rate: float) -> float:
        for master in self._masters:
            if master.grad is None:  # skipping an episode must equal giving it a gradient of zero
                master.grad = torch.zeros_like(master)
        gradients = [master.grad for master in self._masters if master.grad is not None]
        if self._whole_norm:
            norm = self._whole_norm(torch.stack(list(map(torch.linalg.vector_norm, gradients))))
        else:
            norm = torch.nn.utils.get_total_norm(gradients)
        if math.isfinite(norm):
            if self._max_grad_norm and norm > self._max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(self._masters, self._max_grad_norm, norm)
            self._adamw.param_groups[0]["lr"] = learning_rate
            self._adamw.step()
            for parameter, master in self._copies.items():
                parameter.copy_(master)
        self._adamw.zero_grad()
        return float(norm)

    @property
    def steps(self) -> int:
        return int(self._adamw.state.get(self._masters[0], {}).get("step", 0))

    def moment(self, master: Tensor, name: str) -> Tensor:
        return self._adamw.state[master][name]  # type: ignore[no-any-return]

    def save(self, file: Path) -> None:
        state = self._adamw.state_dict()["state"]
        save_file({f"{self._names[index]}/{key}": state[index][key] for index in state for key in state[index]}, file)

    def load(self, folder: Path, own: Callable[[str, Tensor], Tensor] = lambda name, whole: whole) -> None:
        index_of = {name: index for index, name in enumerate(self._names)}
        state = {  # in copies, since the files will be pruned
            index_of[name]: {key: (own(name, value) if value.ndim else value).clone() for key, value in values.items()}
            for name, values in read_state(folder).items()
        }
        self._adamw.load_state_dict({"state": state, "param_groups": self._adamw.state_dict()["param_groups"]})
