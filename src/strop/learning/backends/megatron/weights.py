"""Which parts of transformers' tensors a rank's Megatron parameters are. One table serves both ways."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megatron.core import parallel_state
from torch import Tensor

View = Callable[[Tensor], Tensor]

_WHOLE = {
    "decoder.final_layernorm.weight": "model.norm.weight",
    "input_layernorm.weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "mlp.router.weight": "mlp.gate.weight",
}
_BY_COLUMNS = {
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
}


@dataclass(frozen=True)
class Link:
    """Two views with the same elements in the same order."""

    name: str
    """transformers'."""
    of_whole: View = lambda whole: whole
    of_own: View = lambda own: own

    def take(self, whole: Tensor, own: Tensor) -> None:
        (part := self.of_own(own)).copy_(self.of_whole(whole).reshape(part.shape))

    def give(self, own: Tensor, whole: Tensor) -> None:
        (part := self.of_whole(whole)).copy_(self.of_own(own).reshape(part.shape))


def links_of(network: Any, shapes: Mapping[str, Any]) -> dict[str, list[Link]]:
    """By the name of each of Megatron's parameters. `shapes` are those of transformers'."""
    links = {}
    for name, _ in network.named_parameters():
        if in_layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name):
            layer = network.decoder.layers[int(in_layer[1])]
            links[name] = list(_in_layer(in_layer[2], f"model.layers.{layer.layer_number - 1}.", network.config))
        elif name in _WHOLE:
            links[name] = [Link(_WHOLE[name])]
        elif name.startswith("output_layer.") and "value_head.weight" in shapes:
            links[name] = [Link(name.replace("output_layer", "value_head"))]
        else:
            is_head = name == "output_layer.weight" and "lm_head.weight" in shapes
            theirs = "lm_head.weight" if is_head else "model.embed_tokens.weight"
            links[name] = [_words(theirs, shapes[theirs][0], network.vocab_size)]
    return links


def _words(name: str, rows: int, padded: int) -> Link:
    each = padded // parallel_state.get_tensor_model_parallel_world_size()
    start = each * parallel_state.get_tensor_model_parallel_rank()
    return Link(name, lambda whole: whole[start : start + each], lambda own: own[: rows - start])


def _in_layer(name: str, layer: str, config: Any) -> Iterator[Link]:
    ranks, rank = config.tensor_model_parallel_size, parallel_state.get_tensor_model_parallel_rank()
    if name in _WHOLE:
        yield Link(layer + _WHOLE[name])
    elif name in _BY_COLUMNS:
        yield Link(layer + _BY_COLUMNS[name], lambda whole: whole.chunk(ranks, 1)[rank])
    elif name == "mlp.linear_fc1.weight":
        for half, part in enumerate(("gate", "up")):
            yield Link(f"{layer}mlp.{part}_proj.weight", _chunk(ranks, rank), _chunk(2, half))
    elif name.startswith("self_attention.linear_qkv."):
        for place, part in enumerate("qkv"):
            theirs = f"{layer}self_attn.{part}_proj.{name.rpartition('.')[2]}"
            yield Link(theirs, _chunk(ranks, rank), _of_each_group(config, place))
    elif expert := re.fullmatch(r"mlp\.experts\.local_experts\.(\d+)\.linear_fc([12])\.weight", name):
        here = config.num_moe_experts // config.expert_model_parallel_size
        number = here * parallel_state.get_expert_model_parallel_rank() + int(expert[1])
        ranks, rank = config.expert_tensor_parallel_size, parallel_state.get_expert_tensor_parallel_rank()
        if expert[2] == "1":
            gate_and_up: View = lambda whole: whole[number].unflatten(0, (2, ranks, -1))[:, rank]  # noqa: E731
            yield Link(f"{layer}mlp.experts.gate_up_proj", gate_and_up)
        else:
            yield Link(f"{layer}mlp.experts.down_proj", lambda whole: whole[number].chunk(ranks, 1)[rank])
    else:
        raise KeyError(f"transformers' model has nothing for Megatron's {name}")


def _chunk(count: int, number: int) -> View:
    return lambda tensor: tensor.chunk(count)[number]


def _of_each_group(config: Any, place: int) -> View:
    """For each key head in turn, Megatron has its queries, its key and its value."""
    sizes = [config.kv_channels * heads for heads in (config.num_attention_heads // config.num_query_groups, 1, 1)]
    return lambda own: own.unflatten(0, (-1, sum(sizes))).split(sizes, 1)[place]
